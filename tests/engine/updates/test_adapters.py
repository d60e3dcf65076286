"""Which adapters an engine holds, and how they go with handoffs and new weights."""

import functools

import pytest
from msgspec.structs import replace

from ekiden_engine import pool_size
from ekiden_engine.config import EngineConfig
from ekiden_engine.updates import updater
from ekiden_transport.errors import InvalidRequestError, NotFoundError, StartupError
from ekiden_transport.protocol.messages import UnloadAdapter
from tests.engine.golden.cases import CASES
from tests.engine.handoff.test_handoff import SUBJECT, Pair
from tests.support.adapters import save_adapter
from tests.support.engines import Collector, make_engine, run
from tests.support.models import load_in_float32, save_random_model
from tests.support.updates import call, load_adapter, save_version, update

ADAPTED = replace(SUBJECT, adapter="a")
lora_engine = functools.partial(make_engine, enable_lora=True, kv_tokens=1024)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_folder):
    save_adapter(load_in_float32(tiny_folder), folder := tmp_path_factory.mktemp("adapter"))
    return folder


def answer_with(adapter, folder):
    engine = lora_engine(folder)
    load_adapter(engine, adapter, "a")
    return run(engine, ADAPTED)


def test_an_adapter_stays_while_a_client_holds_it_or_an_open_request_uses_it(tiny_folder, adapter):
    engine = lora_engine(tiny_folder)
    with pytest.raises(NotFoundError, match="has not loaded the adapter a"):
        engine.add(ADAPTED)
    for client in ("first", "first", "second"):
        load_adapter(engine, adapter, "a", client)
    call(engine, UnloadAdapter(0, "a"), "first")
    call(engine, UnloadAdapter(0, "a"), "stranger")
    expected = run(engine, ADAPTED)
    assert expected != run(engine, SUBJECT) == run(make_engine(tiny_folder), SUBJECT)

    engine.on_outputs = seen = Collector()
    engine.add(ADAPTED)
    engine.abort_client("second")
    while engine.step():
        pass
    assert seen.answers == expected
    with pytest.raises(NotFoundError):
        engine.add(ADAPTED)
    assert "a" not in engine.updates._model._adapters


def test_what_cannot_be_loaded_or_named_is_refused(tmp_path, tiny_folder, adapter, monkeypatch):
    plain, engine = make_engine(tiny_folder), lora_engine(tiny_folder)
    for refused in (lambda: load_adapter(plain, adapter, "a"), lambda: plain.add(ADAPTED)):
        with pytest.raises(InvalidRequestError, match="--enable-lora"):
            refused()
    for refused in (lambda: load_adapter(engine, adapter, "a/"), lambda: engine.add(replace(SUBJECT, adapter=""))):
        with pytest.raises(InvalidRequestError, match="hexadecimal"):
            refused()
    with pytest.raises(InvalidRequestError, match=r"adapter_config\.json"):
        load_adapter(engine, tmp_path, "b")
    monkeypatch.setattr(updater, "MAX_ADAPTERS", 1)
    load_adapter(engine, adapter, "a")
    with pytest.raises(InvalidRequestError, match="holds 1 adapters"):
        load_adapter(engine, adapter, "b")
    with pytest.raises(StartupError, match="is an encoder"):
        lora_engine(save_version(tmp_path / "bert", CASES["bert"].files, 0))


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_loras", 0), ("max_lora_rank", 513), ("max_logprobs", -1), ("logprobs_mode", "raw_logits")],
)
def test_an_option_out_of_range_is_named_as_its_flag(name, value):
    with pytest.raises(StartupError, match=f"--{name.replace('_', '-')} must be"):
        EngineConfig(model="", **{name: value})


def test_a_handoff_carries_the_adapters_kv_and_no_other(tiny_folder, adapter):
    pair = Pair(lambda network, name: lora_engine(tiny_folder, peers=network.peers(name)))
    for engine in (pair.prefill, pair.decode):
        load_adapter(engine, adapter, "a")
    exported = pair.export()
    with pytest.raises(InvalidRequestError, match="another prompt, adapter"):
        pair.decode.add(replace(exported, adapter="a"))
    pair.prefill.abort_all()
    pair.sent.answers.clear()
    pair.send(ADAPTED)
    pair.settle()
    assert pair.start() == answer_with(adapter, tiny_folder)["r", 0]
    assert pair.decode.metrics().handoff_tokens == len(SUBJECT.prompt_token_ids) - 1


def test_an_adapter_outlives_an_update(tmp_path, tiny_folder, adapter):
    engine, new = lora_engine(tiny_folder, enable_weight_updates=True), save_random_model(tmp_path, seed=1)
    load_adapter(engine, adapter, "a")
    before = run(engine, ADAPTED)
    update(engine, new)
    assert run(engine, ADAPTED) == answer_with(adapter, new) != before


def test_the_slots_come_out_of_the_room_for_kv(tiny_folder, monkeypatch):
    monkeypatch.setattr(pool_size, "memory_for_pools_bytes", lambda _: 32 << 20)
    plain, adapted = make_engine(tiny_folder, kv_tokens=None), lora_engine(tiny_folder, kv_tokens=None, max_loras=64)
    lost_bytes = (plain.info.kv_blocks - adapted.info.kv_blocks) * plain._runner.pool.block_bytes
    assert lost_bytes == pytest.approx(adapted.updates._model.slot_bytes / 2, rel=0.01)  # The default takes half.
