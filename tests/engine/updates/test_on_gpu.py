"""A refill on the Triton kernels, with graphs and the host one step ahead."""

import pytest

from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.runner import warm_up
from ekiden_transport.errors import OtherWeightsError
from tests.engine.golden.cases import CASES
from tests.support.engines import Collector, make_engine, request, run
from tests.support.gpu import open_gpu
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
