"""Steps with prefills, padded and replayed as graphs."""

import dataclasses
from unittest import mock

import pytest

from ekiden_engine.backends.batch import StepSize
from ekiden_engine.backends.cuda.graph_sizes import mixed_sizes
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.runner import graph_check
from ekiden_engine.runner.captured_steps import CapturedSteps
from tests.support.engines import Collector, answer, make_engine, random_tokens, request
from tests.support.families import FULL, LINEAR, save_family
from tests.support.gpu import open_gpu

SIZE = StepSize(2, 5, 12)
SMALL = {"max_num_seqs": 3, "max_num_batched_tokens": 12, "max_model_len": 32, "kv_tokens": 512}
# The interpreter's time goes with the number of heads.
FEW_HEADS = {
    "qwen3.5": {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "linear_num_value_heads": 2},
    "gemma4-e": {"sliding_window": 5, "num_attention_heads": 2, "num_key_value_heads": 1},
    "gpt-oss": {"num_hidden_layers": 2, "sliding_window": 5, "num_attention_heads": 2, "num_key_value_heads": 1},
    "deepseek-v3": {},
}


class OneGraphOps(CudaOps):
    """It has one size for all that it can, since each takes long in the interpreter."""

    def decode_sizes(self, max_rows):
        return []

    def mixed_sizes(self, max_rows, max_tokens):
        return [] if self.fallbacks else [SIZE]


def serve_arrivals(engine):
    """A prefill alone, and then its decode beside two more, of which one reports its prompt's logprobs."""
    engine.on_outputs = collector = Collector()
    options = {"seed": 1, "logprobs": 1, "ignore_eos": True}
    engine.add(request("first", random_tokens(0, 7), max_tokens=2, **options))
    engine.step()
    engine.add(request("second", random_tokens(1, 6), max_tokens=1, prompt_logprobs=1, **options))
    engine.add(request("third", random_tokens(2, 4), max_tokens=1, **options))
    while engine.step():
        pass
    return collector.answers


@pytest.mark.parametrize(
    "name", ["qwen3.5", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FEW_HEADS)[1:])]
)
def test_mixed_steps_give_the_same_answer_with_and_without_graphs(name, tmp_path, monkeypatch):
    def agree(replayed, launched, is_exact):
        assert launched.isfinite().all()  # NaN would agree with NaN, whatever the graph had read.
        return replayed.equal(launched)

    monkeypatch.setattr(graph_check, "_agree", agree)
    folder = save_family(name, tmp_path, **FEW_HEADS[name])
    graphed = make_engine(folder, OneGraphOps(open_gpu()), **SMALL)
    eager = make_engine(folder, OneGraphOps(open_gpu(), fallbacks=frozenset({"no-graphs"})), **SMALL)
    with mock.patch.object(CapturedSteps, "replay", autospec=True, side_effect=CapturedSteps.replay) as replay:
        answers = serve_arrivals(graphed)
    assert [call.args[1] for call in replay.call_args_list] == [SIZE, SIZE]
    assert answers == serve_arrivals(eager)


@pytest.mark.slow
def test_a_draft_model_catches_up_in_a_graph_and_changes_nothing(tiny_folder):
    options = {"max_tokens": 6, "seed": 1, "logprobs": 1, "ignore_eos": True}
    plain = make_engine(tiny_folder, OneGraphOps(open_gpu(), fallbacks=frozenset({"no-graphs"})), **SMALL)
    speculation = {"speculative": str(tiny_folder), "num_speculative_tokens": 2}
    drafting = make_engine(tiny_folder, OneGraphOps(open_gpu()), **SMALL | speculation)
    with mock.patch.object(CapturedSteps, "replay", autospec=True, side_effect=CapturedSteps.replay) as replay:
        assert answer(drafting, random_tokens(0, 7), **options) == answer(plain, random_tokens(0, 7), **options)
    assert len({call.args[0] for call in replay.call_args_list if call.args[1] == SIZE}) == 2
    assert drafting.metrics().accepted_tokens == drafting.metrics().draft_tokens > 0


@pytest.mark.parametrize("field", ["row_starts", "token_rows"])
def test_a_stale_input_in_a_mixed_graph_gives_up_graphs(field, tiny_folder):
    def capture(self, size):
        batch = self._inputs.buffer.batch(size)
        if size == SIZE:
            batch = dataclasses.replace(batch, **{field: getattr(batch, field).clone()})
        return self._ops.capture(lambda: self._model.forward(batch, self._kv))

    with mock.patch.object(CapturedSteps, "_capture", capture):
        engine = make_engine(tiny_folder, OneGraphOps(open_gpu()), **SMALL)
    assert engine.info.fingerprint["gpu_fallbacks"] == "no-graphs"


def test_there_are_few_sizes_and_little_padding():
    sizes = mixed_sizes(256, 4096)
    assert len(sizes) == 15
    for num_decodes in range(129):
        for num_tokens in range(num_decodes + 2, 320):
            size = next(each for each in sizes if each.holds(num_decodes, num_decodes + 1, num_tokens))
            assert size.num_tokens - num_tokens < 128
    assert mixed_sizes(1, 100) == [StepSize(1, 9, 64)]
