"""A real receiver, in a Gloo group with this process or with a trainer's own."""

import asyncio
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from ekiden_engine.checkpoint.files import weight_files
from ekiden_engine.updates.new_weights import NewWeights
from ekiden_transport.client.trainer import TrainerLink
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import Snapshot
from ekiden_transport.protocol.trainer_messages import InitInfo, UpdateInfo
from ekiden_transport.snapshots import SnapshotStore
from tests.engine.golden.cases import CASES, GREEDY
from tests.support.engines import make_engine, run
from tests.support.families import save_family
from tests.support.models import edit_json
from tests.support.trainer import GlooEndpoint, packed_buffers
from tests.support.updates import save_edited, save_version, update

pytestmark = pytest.mark.heavy

EMBEDDINGS, NORM = "model.embed_tokens.weight", "model.norm.weight"
BUFFER_BYTES = 5000
STACKING = "qwen3-next", "deepseek-v3", "glm4-moe-lite"
PLAIN_TRAINER = """
import os, sys, torch
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{sys.argv[1]}", rank=0, world_size=2)
for _ in range(2):
    torch.distributed.broadcast(torch.full((72,), 2, dtype=torch.bfloat16), 0)
os._exit(1)
"""


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The first stores a copy of its tied head, as some published models do."""
    folder = tmp_path_factory.mktemp("versions")
    files = {"config.json": CASES["llama"].files["config.json"] | {"tie_word_embeddings": True}}
    first, second = (save_version(folder / str(seed), files, seed) for seed in range(2))

    def add_head(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDINGS].clone()

    return save_edited(first, folder / "with-head", add_head), second


@pytest.fixture
def store():
    store = SnapshotStore()
    yield store
    store.close()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def announce(tensors):
    types = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
    return UpdateInfo(list(tensors), types, [list(each.shape) for each in tensors.values()])


async def join(link):
    info = InitInfo("127.0.0.1", free_port(), packed=True, packed_buffer_size_bytes=BUFFER_BYTES)
    trainer, _ = await asyncio.gather(
        asyncio.to_thread(GlooEndpoint, info.master_address, info.master_port), link.join(info, None)
    )
    return trainer


async def send(link, trainer, tensors, info=None):
    def broadcast():
        for buffer in packed_buffers(tensors.values(), BUFFER_BYTES):
            trainer.broadcast(buffer)

    sending = asyncio.create_task(asyncio.to_thread(broadcast))
    try:
        await link.receive(info or announce(tensors))
    finally:
        await sending


def kept(base):
    """What is in a snapshot's store."""
    return {each.name for each in Path(base.folder).parent.iterdir()} - {"lock"}


def test_updates_and_refusals_in_one_group_and_then_a_trainer_that_hangs(tmp_path, versions, store):
    base, new = store.take_weights(versions[0]), load_file(versions[1] / "model.safetensors")
    engine, fresh = make_engine(versions[0], enable_weight_updates=True), make_engine(versions[1])

    async def train():
        link = TrainerLink(store)
        with pytest.raises(InvalidRequestError, match="no trainer's group"):
            await link.start(base)
        with pytest.raises(InvalidRequestError, match="world_size must be 2"):
            await link.join(InitInfo("127.0.0.1", 1, world_size=3), None)
        trainer = await join(link)

        for tensors, problem in [
            ({"model.nrom.weight": new[NORM]} | new, "no tensor 'model.nrom.weight'"),
            ({NORM: new[NORM][1:]}, r"shape \(71,\), not \(72,\)"),
            ({NORM: new[NORM].long()}, "is torch.int64"),
        ]:
            await link.start(base)
            with pytest.raises(InvalidRequestError, match=problem):
                await send(link, trainer, tensors)
            with pytest.raises(InvalidRequestError, match="no weight update is under way"):
                await send(link, trainer, {NORM: new[NORM]})
            with pytest.raises(InvalidRequestError, match="no weight update is under way"):
                await link.finish(base)
        await link.start(base)
        with pytest.raises(InvalidRequestError, match="no tensor was sent"):
            await link.finish(base)
        await link.start(base)
        await send(link, trainer, {NORM: new[NORM]})
        with pytest.raises(InvalidRequestError, match="another update has changed the weights"):
            await link.finish(Snapshot("other", "other"))  # The tensors that were not sent would go back.
        assert kept(base) == {base.digest}

        await link.start(base)  # In float32, in several calls, and with one tensor twice.
        await send(link, trainer, {NORM: torch.zeros(72)})
        await send(link, trainer, {NORM: torch.ones(72)}, UpdateInfo())
        await send(link, trainer, {name: each.float() for name, each in new.items()})
        whole = await link.finish(base)
        assert update(engine, whole.folder).fingerprint == fresh.info.fingerprint
        assert run(engine, GREEDY) == run(fresh, GREEDY)

        await link.start(whole)
        await send(link, trainer, {NORM: -new[NORM]})
        expected = make_engine(save_edited(versions[1], tmp_path / "one", lambda tensors: tensors[NORM].neg_()))
        assert update(engine, (partial := await link.finish(whole)).folder).fingerprint == expected.info.fingerprint

        receiver = psutil.Process(link._process.pid)
        await link.start(partial)
        link._timeout_s = 0.2
        with pytest.raises(InvalidRequestError, match="nothing has come from the trainer"):
            await link.receive(announce(new))
        assert not receiver.is_running()
        store.release(whole)
        store.release(partial)
        assert kept(base) == {base.digest}

    asyncio.run(train())


def test_a_trainer_on_plain_torch_distributed_that_dies_in_its_second_update(versions, store):
    base, port, ones = store.take_weights(versions[1]), free_port(), torch.ones(72, dtype=torch.bfloat16)

    async def train():
        link = TrainerLink(store)
        trainer = await asyncio.create_subprocess_exec(sys.executable, "-c", PLAIN_TRAINER, str(port))
        await link.join(InitInfo("127.0.0.1", port), None)
        await link.start(base)
        await link.receive(announce({NORM: ones}))
        first = await link.finish(base)
        assert torch.equal(load_file(f"{first.folder}/model-000000.safetensors")[NORM], 2 * ones)

        await link.start(first)
        with pytest.raises(InvalidRequestError, match=r"cannot receive the trainer's tensors: .* no weights have"):
            await link.receive(announce({NORM: ones, "model.layers.0.input_layernorm.weight": ones}))
        with pytest.raises(InvalidRequestError, match="the last one failed"):
            await link.finish(first)
        assert kept(base) == {base.digest, first.digest}
        await trainer.wait()

    asyncio.run(train())


@pytest.mark.parametrize("family", ["glm4-moe", *(pytest.param(each, marks=pytest.mark.slow) for each in STACKING)])
def test_experts_that_transformers_stacks_in_memory_give_what_it_would_save(tmp_path, family):
    first = save_family(family, tmp_path / "first")
    model = transformers.AutoModelForCausalLM.from_pretrained(first).requires_grad_(False)
    (received := tmp_path / "received").mkdir()
    new = NewWeights(received, first)
    for name, tensor in model.named_parameters():
        tensor *= 1 + 0.1 * torch.randn(tensor.shape)
        if name.endswith("experts.gate_up_proj"):
            with pytest.raises(InvalidRequestError, match="experts, and the served model has more"):
                new.add(name, tensor[1:])
        new.add(name, tensor.clone())
    new.finish(lambda: None)
    model.save_pretrained(tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    expected = {name: each.bfloat16() for name, each in saved.items()}  # It keeps some routers in float32.
    assert any(".experts.1.up_proj." in name for name in expected)
    written = load_file(received / "model-000000.safetensors")
    torch.testing.assert_close(written, expected, rtol=0, atol=0)


def test_an_update_replaces_weights_whose_config_names_their_file(versions, store, tmp_path):
    named = shutil.copytree(versions[1], tmp_path / "named")
    (named / "model.safetensors").rename(named / "other.safetensors")
    edit_json(named / "config.json", transformers_weights="other.safetensors")
    new = NewWeights(received := store.new_folder(), Path(store.take_weights(named).folder))
    new.add(NORM, torch.ones(72))
    new.finish(lambda: None)
    (written,) = weight_files(received)
    expected = load_file(named / "other.safetensors") | {NORM: torch.ones(72, dtype=torch.bfloat16)}
    torch.testing.assert_close(load_file(written), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_new_trainer_does_not_wait_for_one_that_hangs(versions, store):
    base, tensors = store.take_weights(versions[1]), {NORM: torch.ones(72)}

    async def train():
        link = TrainerLink(store, timeout_s=3600)
        silent = await join(link)
        await link.start(base)
        waiting = asyncio.create_task(link.receive(announce(tensors)))
        await asyncio.sleep(0)
        trainer = await join(link)
        with pytest.raises(InvalidRequestError, match="no weights have changed"):
            await waiting
        await link.start(base)
        await send(link, trainer, tensors)
        assert await link.finish(base) != base
        await link.close()
        del silent

    asyncio.run(train())
