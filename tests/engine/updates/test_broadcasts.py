import ctypes
import pickle
from unittest import mock

import pytest
import torch
from cupy.cuda import nccl
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed

from ekiden_engine.updates.broadcasts import Announced, read_announcement, receive_packed
from ekiden_engine.updates.trainer_group import NcclGroup, read_unique_id
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.trainer_messages import InitInfo, UpdateInfo
from tests.support.trainer import packed_buffers

SPECS = st.tuples(
    st.sampled_from([torch.bfloat16, torch.float32, torch.uint8]), st.lists(st.integers(0, 9), max_size=3)
)


@given(st.lists(SPECS, max_size=8), st.integers(16, 300))
def test_packed_tensors_come_out_as_they_went_in(specs, buffer_bytes):
    tensors = [torch.randint(100, shape).to(dtype) for dtype, shape in specs]
    buffers = packed_buffers(tensors, buffer_bytes)

    def receive(num_bytes):
        assert len(buffer := next(buffers)) == num_bytes
        return buffer

    announced = [Announced("", each.dtype, tuple(each.shape)) for each in tensors]
    for received, sent in zip(receive_packed(announced, receive, buffer_bytes), tensors, strict=True):
        assert (received.dtype, torch.equal(received, sent)) == (sent.dtype, True)
    assert next(buffers, None) is None


@pytest.mark.parametrize(
    ("info", "problem"),
    [
        (UpdateInfo(["a"], [], [[1]]), "one length"),
        (UpdateInfo(["a"], ["load"], [[1]]), "unknown type 'load'"),
        (UpdateInfo(["a"], ["float32"], [[1 << 20, 1 << 20]]), "more than"),
        (UpdateInfo(packed=True), r"0\.35 or later"),
    ],
)
def test_an_announcement_that_cannot_be_followed_is_refused(info, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        read_announcement(info)


class UniqueId(ctypes.Structure):
    """As vLLM declares it."""

    _fields_ = (("internal", ctypes.c_byte * 128),)


def test_nccls_id_is_read_without_running_its_pickle(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(ValueError, match="no NCCL id"):
        read_unique_id(pickle.dumps(Trap()))
    assert not list(tmp_path.iterdir())


def test_an_nccl_group_meets_its_trainer_and_makes_the_calls_of_vllms_workers(monkeypatch):
    """With no GPU, the store and CuPy's checks of the arguments are real, and the transfers are not."""
    store = distributed.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
    store.set("broadcast_from/0/0", pickle.dumps(UniqueId.from_buffer_copy(unique_id := bytes(range(128)))))
    unopened, communicator = nccl.NcclCommunicator.__new__(nccl.NcclCommunicator), mock.Mock()
    monkeypatch.setattr(nccl, "NcclCommunicator", opener := mock.Mock(return_value=communicator))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: mock.Mock(cuda_stream=0))
    communicator.broadcast.side_effect = lambda _, target, count, *rest: ctypes.memmove(target, b"abc", count)

    group = NcclGroup(InitInfo("127.0.0.1", store.port), torch.device("cpu"))
    assert bytes(group.receive(3, source=0)) == b"abc"
    opener.assert_called_once_with(2, unique_id, 1)
    summed, broadcast, _ = communicator.method_calls
    assert (summed[0], summed.args[2:]) == ("allReduce", (1, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0))
    assert broadcast.args[2:] == (3, nccl.NCCL_UINT8, 0, 0)
    for name, arguments, _ in (summed, broadcast):
        with pytest.raises(nccl.NcclError):
            getattr(unopened, name)(*arguments)
