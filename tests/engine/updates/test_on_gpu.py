"""A refill on the Triton kernels, with graphs and the host one step ahead."""

import pytest

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.runner import warm_up
from ekiden_transport.errors import OtherWeightsError
from gpu_checks.shapes import llama
from tests.engine.golden.cases import CASES
from tests.support.driver import with_simulated_gpus
from tests.support.engines import Collector, make_engine, request, run
from tests.support.gpu import only_without_gpu, open_gpu
from tests.support.processes import serve
from tests.support.updates import save_version, update

SMALL = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64, "kv_tokens": 64}
SUBJECT = request("r", range(3, 9), max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)


@pytest.mark.parametrize(
    ("name", "reproducible"),
    [
        ("llama", True),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("llama-int8-inputs", "qwen3.5-moe")),
        pytest.param("llama", False, marks=pytest.mark.slow),
    ],
)
def test_graphs_that_were_captured_on_the_old_weights_replay_the_new(tmp_path, monkeypatch, name, reproducible):
    monkeypatch.setattr(warm_up, "find_wrong_graph", lambda *_: None)  # It is slow in the interpreter.
    first, second = (save_version(tmp_path / str(seed), CASES[name].files, seed) for seed in range(2))
    options = SMALL | CASES[name].options | {"enable_weight_updates": True}
    engine, fresh = (make_engine(each, CudaOps(open_gpu(), reproducible), **options) for each in (first, second))
    engine.on_outputs = seen = Collector()
    engine.add(request("open", range(3, 9), ignore_eos=True))
    assert update(engine, second).fingerprint == fresh.info.fingerprint
    assert isinstance(seen.failures["open"].to_error(), OtherWeightsError)
    assert run(engine, SUBJECT) == run(fresh, SUBJECT)


@pytest.mark.slow
@only_without_gpu
def test_two_ranks_replay_their_graphs_on_the_new_weights(tmp_path, fake_driver):
    files = {"config.json": llama(64, 96, 1, 2, 2, vocab=64)}
    first, second = (save_version(tmp_path / str(seed), files, seed) for seed in range(2))
    flags = "--tokens-only", "--tensor-parallel-size", 2, "--max-num-seqs", 1, "--max-model-len", 48, "--kv-tokens", 48
    flags += "--max-num-batched-tokens", 4, "--enable-weight-updates"
    body = {"token_ids": list(range(7)), "sampling_params": {"max_tokens": 2, "seed": 1, "logprobs": 1}}
    env = with_simulated_gpus(fake_driver, CHECKS="multiply")
    with serve(first, *flags, env=env) as updated, serve(second, *flags, env=env) as fresh:
        before, expected = (each.ok("/inference/v1/generate", body)["choices"] for each in (updated, fresh))
        updated.ok("/update_weights", {"weight_dir": str(second)})
        assert updated.ok("/inference/v1/generate", body)["choices"] == expected != before
        assert (updated.engines("config")[0]["backend"][:4], updated.total("restarts")) == ("cuda", 0)
