"""An engine that has taken new weights, against one that was started on them."""

import functools
import threading

import pytest
import torch
from msgspec.structs import replace

from ekiden_engine.backends.cpu import target
from ekiden_engine.backends.cpu.memory import WeightArena
from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import load_served, open_backend, open_served_source
from ekiden_engine.models.ranks import Ranks
from ekiden_engine.updates.live_weights import LiveWeights
from ekiden_engine.updates.updater import BrokenWeightsError
from ekiden_transport.errors import InvalidRequestError, OtherWeightsError
from ekiden_transport.protocol.messages import CheckWeights, UpdateWeights
from tests.engine.golden.cases import CASES, GREEDY
from tests.engine.handoff.test_handoff import SUBJECT, Pair
from tests.support.engines import Collector, make_engine, request, run
from tests.support.families import FAMILIES, save_family
from tests.support.gguf_converter import convert
from tests.support.models import edit_json, save_random_model
from tests.support.quantized_files import awq, fp8, gptq, quantize_folder
from tests.support.updates import as_snapshot, call, save_edited, save_version, update, wait_for_job

LLAMA = CASES["llama"].files
QUERY = "model.layers.1.self_attn.q_proj.weight"
live_engine = functools.partial(make_engine, enable_weight_updates=True, kv_tokens=1024)


def assert_follows_updates(first, second, requests=(GREEDY,), **options):
    """There and back, with the prefix cache and the captured steps of the other weights in place each time."""
    engine, fresh = live_engine(first, **options), make_engine(second, kv_tokens=1024, **options)
    before, info = run(engine, *requests), engine.info
    assert update(engine, second).fingerprint == engine.info.fingerprint == fresh.info.fingerprint != info.fingerprint
    assert run(engine, *requests) == run(fresh, *requests) != before
    assert update(engine, first) == info
    assert run(engine, *requests) == before


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    return [save_version(folder / str(seed), LLAMA, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def untouched(versions):
    """An engine that no test may change, and its answer."""
    engine = live_engine(versions[0])
    return engine, run(engine, GREEDY)


KINDS = ("llama-int8-inputs", "qwen3.5-moe", "nemotron-h", "gemma4", "gpt-oss", "deepseek-v3", "bert", "idefics3")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in KINDS else pytest.mark.slow) for name in CASES if CASES[name].files]
)
def test_each_kind_of_model_answers_as_a_fresh_engine_does(tmp_path, name):
    case = CASES[name]
    first, second = (save_version(tmp_path / str(seed), case.files, seed) for seed in range(2))
    assert_follows_updates(first, second, case.requests, **case.options)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_as_transformers_saves_it(tmp_path, name):
    first = save_family(name, tmp_path / "first")

    def train(tensors):
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and not name.endswith("layer_scalar"):
                tensor *= 1 + 0.1 * torch.randn(tensor.shape)

    assert_follows_updates(first, save_edited(first, tmp_path / "second", train))


def save_quantized(folder, seed, settings, writer):
    save_random_model(folder, seed=seed, hidden_size=128, intermediate_size=192, num_attention_heads=4)
    quantize_folder(folder, settings, lambda name: writer if "proj" in name and "k_proj" not in name else None)
    return folder


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


@pytest.mark.parametrize(
    ("settings", "writer"),
    [(GPTQ, gptq), (GPTQ | {"quant_method": "awq"}, awq), ({"quant_method": "fp8"}, fp8)],
    ids=["gptq", "awq", "fp8"],
)
def test_quantized_layers_beside_dense_ones(tmp_path, settings, writer):
    assert_follows_updates(*(save_quantized(tmp_path / str(seed), seed, settings, writer) for seed in range(2)))


def test_a_snapshot_with_no_config_has_the_served_quantization_and_another_format_is_refused(tmp_path):
    first, second = (save_quantized(tmp_path / str(seed), seed, GPTQ, gptq) for seed in range(2))
    wider = save_quantized(tmp_path / "wider", 1, GPTQ | {"bits": 8}, functools.partial(gptq, bits=8))
    engine, expected = live_engine(first), make_engine(second).info.fingerprint
    with pytest.raises(InvalidRequestError, match=r"tensor model\.layers\.0\..* is quantized in another way"):
        update(engine, wider)
    (second / "config.json").unlink()
    assert update(engine, second).fingerprint == expected
    assert make_engine(first, weights_snapshot=str(second)).info.fingerprint == expected


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_float32_folder_is_rounded_to_the_served_types(tmp_path, quantization):
    files = {"config.json": LLAMA["config.json"] | {"tie_word_embeddings": True}}
    first, second = (save_version(tmp_path / str(seed), files, seed) for seed in range(2))

    def widen(tensors):
        tensors.update({name: each.float() * 1.0001 for name, each in tensors.items()})
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    wide = save_edited(second, tmp_path / "wide", widen)
    edit_json(wide / "config.json", dtype="float32", torch_dtype="float32")
    engine, fresh = live_engine(first, quantization=quantization), make_engine(second, quantization=quantization)
    assert update(engine, wide).fingerprint == fresh.info.fingerprint
    assert run(engine, GREEDY) == run(fresh, GREEDY)


def test_a_gguf_model_cannot_be_updated(tmp_path, tiny_folder):
    engine = live_engine(convert(tiny_folder).write(tmp_path / "model.gguf"))
    with pytest.raises(InvalidRequestError, match="GGUF"):
        update(engine, tiny_folder)


def test_a_draft_model_keeps_its_own_weights(tmp_path, tiny_chat_folder):
    second = save_edited(tiny_chat_folder, tmp_path / "second", lambda tensors: tensors[QUERY].neg_())
    assert_follows_updates(tiny_chat_folder, second, speculative=str(tiny_chat_folder), num_speculative_tokens=3)


def test_a_tied_head_may_be_stored_but_must_stay_tied(tmp_path):
    files = {"config.json": LLAMA["config.json"] | {"tie_word_embeddings": True}}
    first, second = (save_version(tmp_path / str(seed), files, seed) for seed in range(2))

    def with_head(name, factor):
        def edit(tensors):
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor

        return save_edited(second, tmp_path / name, edit)

    assert_follows_updates(first, with_head("copy", 1))
    with pytest.raises(InvalidRequestError, match=r"lm_head\.weight differs from the embeddings"):
        update(live_engine(first), own := with_head("own", 2))
    with pytest.raises(InvalidRequestError, match="the served model has one of its own"):
        update(live_engine(own), first)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda tensors: tensors.pop(QUERY), f"no tensor {QUERY}"),
        (lambda tensors: tensors.update({QUERY: tensors[QUERY][1:]}), rf"{QUERY} has shape \(71, 72\)"),
        (lambda tensors: tensors.update({QUERY: torch.full((72, 72), 3.4e38)}), "not finite"),  # Once it is rounded.
        (lambda tensors: tensors.update({QUERY: tensors[QUERY].long()}), f"{QUERY} has the unsupported type"),
        (lambda tensors: tensors[QUERY][3, 3].fill_(torch.inf), f"{QUERY} has a value that is not finite"),
        (lambda tensors: tensors["model.norm.weight"][70].fill_(torch.nan), "norm.weight has a value that is not"),
        (lambda tensors: tensors["model.norm.weight"][70].fill_(torch.inf), "norm.weight has a value that is not"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_name_and_change_nothing(tmp_path, versions, untouched, edit, problem):
    engine, before = untouched
    info = engine.info
    with pytest.raises(InvalidRequestError, match=problem):
        update(engine, save_edited(versions[1], tmp_path / "bad", edit))
    engine.reset()
    assert (engine.info, run(engine, GREEDY)) == (info, before)


def test_another_config_a_damaged_file_and_a_missing_folder_are_refused(tmp_path, versions, untouched):
    engine, _ = untouched
    folder = save_edited(versions[1], tmp_path / "bad", lambda tensors: None)
    edit_json(folder / "config.json", rms_norm_eps=0.1, eos_token_id=7)
    with pytest.raises(InvalidRequestError, match=r"config\.json differs in norm_eps$"):
        update(engine, folder)
    (folder / "config.json").unlink()
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(InvalidRequestError, match=r"cannot read model\.safetensors \(.*not fully covered"):
        update(engine, folder)
    for missing in (tmp_path / "gone", "\0", "x" * 4000):
        with pytest.raises(InvalidRequestError, match="cannot see"):
            update(engine, missing)


def test_float16_values_that_would_need_other_kernels_are_refused_by_the_check(tmp_path, versions, monkeypatch):
    """A load runs no kernel, so any CPU can make one as if it had bfloat16 dot products."""
    monkeypatch.setattr(target, "HAS_BFLOAT16_DOT", True)

    def in_float16(name, factor):
        def edit(tensors):
            tensors.update({name: (1 + each.abs()).half() for name, each in tensors.items()})
            tensors[QUERY] *= factor

        return save_edited(versions[0], tmp_path / name, edit)

    def load(folder, dtype="auto"):
        config = EngineConfig(model="", enable_weight_updates=True, threads=1, dtype=dtype)
        source = open_served_source(config, folder)
        weights = LiveWeights(config, source, open_backend(config), Ranks())
        weights.load(lambda ops: load_served(config, source, ops, Ranks()))
        return weights

    exact, doubled, inexact = in_float16("exact", 1), in_float16("doubled", 2), in_float16("inexact", 1.01)
    weights = load(exact)
    with pytest.raises(InvalidRequestError, match=r"layers\.1\.self_attn.* no longer exact.*--dtype float32"):
        weights.check(inexact)
    assert weights.check(doubled) == weights.refill(doubled)
    with pytest.raises(InvalidRequestError, match="have become exact"):
        load(inexact).check(exact)
    weights = load(exact, "float32")
    assert weights.check(inexact) == weights.refill(inexact)


def test_a_number_that_captured_steps_hold_cannot_change(tmp_path):
    first = save_version(tmp_path / "first", CASES["gemma4"].files, 0)
    second = save_edited(first, tmp_path / "second", lambda tensors: tensors["model.layers.1.layer_scalar"].mul_(2))
    with pytest.raises(InvalidRequestError, match="layer_scalar differs"):
        update(live_engine(first), second)


def test_an_engine_without_the_flag_refuses_and_its_outputs_name_no_weights(versions, untouched):
    engine, outputs = make_engine(versions[0]), []
    for kind in (CheckWeights, UpdateWeights):
        with pytest.raises(InvalidRequestError, match="--enable-weight-updates"):
            call(engine, kind(0, as_snapshot(versions[1])))
    assert (run(engine, GREEDY), engine.info.fingerprint) == (untouched[1], untouched[0].info.fingerprint)
    engine.on_outputs = outputs.append
    engine.add(request("r", [5], max_tokens=1))
    engine.step()
    assert [each.weights for each in outputs[-1].tokens] == [None]


def test_a_check_and_the_same_weights_again_leave_open_requests_alone(versions, untouched):
    engine, before = untouched
    engine.on_outputs = seen = Collector()
    engine.add(GREEDY)
    engine.step()
    assert call(engine, CheckWeights(0, as_snapshot(versions[1]))).weights != engine.info.weights
    assert update(engine, versions[0]) is not None
    while engine.step():
        pass
    assert (seen.answers, seen.failures) == (before, {})


def test_open_requests_fail_and_those_that_come_during_the_refill_wait_for_it(versions, monkeypatch):
    engine, fresh = live_engine(versions[0]), make_engine(versions[1])
    old, outputs, replies, may_refill = engine.info.weights, [], [], threading.Event()
    refill = LiveWeights.refill
    monkeypatch.setattr(LiveWeights, "refill", lambda *arguments: may_refill.wait() and refill(*arguments))
    call(engine, CheckWeights(0, as_snapshot(versions[1])))
    engine.on_outputs = outputs.append
    engine.handle(request("open", [5, 6], ignore_eos=True))
    engine.step()
    engine.updates.add(UpdateWeights(0, as_snapshot(versions[1])), "", replies.append)
    while not engine.updates.is_refilling:
        wait_for_job(engine)
        engine.step()
    engine.handle(replace(GREEDY, request_id="stale", weights=old))
    engine.handle(replace(GREEDY, weights=fresh.info.weights))
    assert (engine.step(), engine.metrics().waiting, replies) == (False, 1, [])
    may_refill.set()
    while not engine.is_empty():
        engine.step()

    seen = Collector()
    for each in outputs:
        seen(each)
    assert {name: type(each.to_error()) for name, each in seen.failures.items()} == dict.fromkeys(
        ["open", "stale"], OtherWeightsError
    )
    assert seen.answers[GREEDY.request_id, 0] == run(fresh, GREEDY)[GREEDY.request_id, 0]
    versions_named = {(token.request_id, token.weights) for each in outputs for token in each.tokens}
    assert versions_named == {("open", old), (GREEDY.request_id, fresh.info.weights)}
    assert [each.info for each in outputs if each.info] == [replies[0].value]


def test_an_engine_whose_refill_fails_halfway_cannot_go_on(tmp_path, versions):
    engine, folder = live_engine(versions[0]), save_edited(versions[1], tmp_path / "new", lambda tensors: None)
    call(engine, CheckWeights(0, as_snapshot(folder)))
    (folder / "model.safetensors").unlink()
    with pytest.raises(BrokenWeightsError):
        update(engine, folder)


def test_an_update_takes_no_new_memory_for_weights(versions):
    engine = live_engine(versions[0])
    arena = engine._runner._ops._weights
    assert isinstance(arena, WeightArena)
    unused = len(arena._rest)
    update(engine, versions[1])
    assert len(arena._rest) == unused


def test_no_kv_crosses_from_one_version_to_another(versions):
    pair = Pair(lambda network, name: live_engine(versions[0], peers=network.peers(name)))
    expected = run(make_engine(versions[1]), SUBJECT)["r", 0]
    exported = pair.export()
    update(pair.decode, versions[1])
    with pytest.raises(InvalidRequestError, match="they differ in weights"):
        pair.decode.add(exported)
    assert pair.prefill.metrics().leases == 1
    update(pair.prefill, versions[1])
    assert (pair.prefill.metrics().leases, pair.held_blocks()) == (0, (0, 0))

    pair.sent.answers.clear()
    pair.send()
    pair.settle()
    assert pair.start() == expected
    assert pair.decode.metrics().handoff_tokens == len(SUBJECT.prompt_token_ids) - 1


def test_a_receiver_whose_sender_is_updated_in_mid_handoff_computes_the_rest_itself(versions):
    pair = Pair(lambda network, name: live_engine(versions[0], peers=network.peers(name), max_num_batched_tokens=16))
    call(pair.prefill, CheckWeights(0, as_snapshot(versions[1])))
    pair.send()
    pair.prefill.step()
    pair.exchange()
    update(pair.prefill, versions[1])
    assert pair.start() == run(make_engine(versions[0]), SUBJECT)["r", 0]
    assert pair.decode.metrics().handoff_fallbacks == 1
