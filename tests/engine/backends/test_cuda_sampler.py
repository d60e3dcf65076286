"""The split sampler against the reference and its fallback, and how much work it does."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime import interpreter

from ekiden_engine.backends.cuda import launcher, sampler
from ekiden_engine.backends.cuda.fallbacks import NO_SPLIT_SAMPLER
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_engine.backends.cuda.self_test import sampling as checks
from ekiden_engine.backends.cuda.self_test.ops import SelfTestingOps
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import EDIT_PASSES, Sampling
from tests.support.gpu import only_without_gpu, open_gpu

# (temperature, min_p, top_p, top_k)
MODES = {"greedy": (0, 0, 1, 0), "temperature": (1, 0, 1, 0), "top-p": (1, 0, 0.9, 0), "top-k, top-p": (1, 0, 0.9, 50)}
SHAPES = {
    "flat": lambda noise: noise / 4,
    "peaked": lambda noise: noise * 5,
    "tied": lambda noise: noise.round(),  # With both zeros.
    "equal": lambda noise: torch.full_like(noise, -3),
    "mostly ruled out": lambda noise: noise.masked_fill(noise < noise.quantile(0.98), -torch.inf),
    "falling": lambda noise: noise.sort(descending=True).values * 3,
}

seeds = st.integers(0, 2**32)
vocab_sizes = st.sampled_from([1, 7, 64, 301, 1000])
shapes = st.sampled_from(list(SHAPES))
choices = st.tuples(
    st.sampled_from([0, 1e-5, 0.6, 1, 5]),
    st.sampled_from([0, 0, 0.1, 1]),
    st.sampled_from([1, 0.9, 0.37, 0.013, 1e-50]),
    st.sampled_from([0, 0, 1, 2, 20, 300, 2**31 - 1]),
)


@pytest.fixture(scope="module")
def trial():
    return Trial(CudaOps(open_gpu()), max_tokens=1, num_runs=1)


@pytest.fixture(scope="class")
def small_blocks():
    """Sizes at which a small vocabulary takes several programs, and several turns of each loop."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler, "SIZES", sampler.Sizes(group=8, summary_block=32, read_block=32, race_block=16))
        yield


def describe(rows, seed=0):
    """A choice for each row of settings, all on the first row of logits."""
    count = len(rows)
    return Sampling(
        logit_rows=ints([0] * count),
        settings=torch.tensor([each[:3] for each in rows], dtype=torch.float32),
        top_k=ints(each[3] for each in rows),
        noise_keys=torch.randint(-(2**62), 2**62, (count,), generator=torch.Generator().manual_seed(seed)),
        edit_ranges=torch.zeros(count, EDIT_PASSES, 2, dtype=torch.int32),
        edit_token_ids=ints([]),
        edits=torch.zeros(0, 3),
        mask_rows=ints([-1] * count),
        masks=torch.zeros(0, 1, dtype=torch.int32),
    )


def make_logits(shape, vocab_size, seed=0):
    return SHAPES[shape](torch.randn(1, vocab_size, generator=torch.Generator().manual_seed(seed)))


def draw(trial, logits, sampling):
    return trial.to_host(trial.ops.sample(trial.to_gpu(logits), trial.to_gpu(sampling))).tolist()


def score(trial, logits, token_ids, k):
    arguments = logits, ints([0] * len(token_ids)), ints(token_ids)
    return trial.to_host(trial.ops.score(*map(trial.to_gpu, arguments), k))


@pytest.mark.usefixtures("small_blocks")
class TestAgainstTheReference:
    @settings(max_examples=60, derandomize=True, deadline=None)
    @given(seeds, vocab_sizes, shapes, st.lists(choices, min_size=2, max_size=3))
    def test_tokens(self, trial, seed, vocab_size, shape, rows):
        logits, sampling = make_logits(shape, vocab_size, seed), describe(rows, seed)
        assert draw(trial, logits, sampling) == REFERENCE.sample(logits, sampling).tolist()

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(seeds, vocab_sizes, shapes, st.sampled_from([0, 1, 20]))
    def test_logprobs(self, trial, seed, vocab_size, shape, k):
        logits, token_id, k = make_logits(shape, vocab_size, seed), seed % vocab_size, min(k, vocab_size)
        expected = REFERENCE.score(logits, ints([0]), ints([token_id]), k)
        torch.testing.assert_close(vars(score(trial, logits, [token_id], k)), vars(expected))

    @settings(max_examples=15, derandomize=True, deadline=None)
    @given(seeds, vocab_sizes, shapes, st.lists(choices, min_size=1, max_size=2))
    def test_processed_logits(self, trial, seed, vocab_size, shape, rows):
        logits, sampling = make_logits(shape, vocab_size, seed), describe(rows, seed)
        arguments = logits, sampling, REFERENCE.sample(logits, sampling)
        ours = trial.to_host(trial.ops.processed_logits(*map(trial.to_gpu, arguments)))
        torch.testing.assert_close(ours.softmax(1), REFERENCE.processed_logits(*arguments).softmax(1))

    def test_top_p_finds_a_winner_that_shares_its_group_with_a_token_that_was_cut(self, trial):
        logits, sampling = make_logits("flat", 24), describe([(1, 0, 0.3, 0)] * 12)
        assert draw(trial, logits, sampling) == REFERENCE.sample(logits, sampling).tolist()


@pytest.mark.parametrize(("token_ids", "value"), [(300, torch.nan), (5, torch.inf), (slice(None), -torch.inf)])
def test_logits_with_no_finite_maximum_fail_the_draw_and_can_still_be_scored(trial, token_ids, value):
    logits = make_logits("flat", 301)
    logits[0, token_ids] = value
    assert draw(trial, logits, describe(list(MODES.values()))) == [-1] * len(MODES)
    expected = REFERENCE.score(logits, ints([0]), ints([-1]), 3)
    assert torch.equal(score(trial, logits, [-1], 3).top_token_ids, expected.top_token_ids)


def test_processed_logits_keep_a_drawn_token_that_is_past_their_cut_off(trial):
    arguments = torch.tensor([[3.0, 2, 1, 0]]), describe([(1, 0, 1, 2)]), ints([2])
    processed = trial.to_host(trial.ops.processed_logits(*map(trial.to_gpu, arguments)))
    assert processed.tolist() == [[0, -1, -2, -torch.inf]]
    checks.check_processed_logits(trial, torch.empty(1, 301))


def test_the_fallback_passes_the_self_test(trial):
    plain = Trial(CudaOps(trial.ops.gpu, fallbacks=frozenset({NO_SPLIT_SAMPLER})), max_tokens=1, num_runs=1)
    checks.check_sample(plain, torch.empty(1, 301), None)
    checks.check_score(plain, torch.empty(1, 301))


@pytest.mark.parametrize("kernel", ["summarize_for_choice", "summarize_for_score"])
def test_the_self_test_falls_back_if_a_split_kernel_is_wrong(trial, monkeypatch, kernel):
    ops, launch = SelfTestingOps(trial.ops.gpu), launcher.launch
    ops.num_runs = 1
    logits, sampling = trial.to_gpu(make_logits("flat", 100)), trial.to_gpu(describe([MODES["greedy"]]))

    def launch_wrongly(function, grid, first, *rest, **options):
        launch(function, grid, -first if function.__name__ == kernel else first, *rest, **options)

    monkeypatch.setattr(launcher, "launch", launch_wrongly)
    ops.self_test(lambda: ops.score(logits, sampling.logit_rows, ops.sample(logits, sampling), 1), max_tokens=1)
    assert ops.fallbacks == {NO_SPLIT_SAMPLER}


class Work:
    """Counts the launches, and the passes over `logits` that their loads add up to."""

    def __init__(self, monkeypatch, logits):
        self.num_launches, self.num_passes = 0, 0.0
        launch, load = launcher.launch, interpreter.InterpreterBuilder.create_masked_load

        def count_launch(*arguments, **options):
            self.num_launches += 1
            launch(*arguments, **options)

        def count_load(builder, pointers, mask, *arguments, **options):
            addresses = pointers.data[mask.data.astype(bool)]
            is_logit = (addresses >= logits.data_ptr()) & (addresses < logits.data_ptr() + logits.nbytes)
            self.num_passes += is_logit.sum() / logits.numel()
            return load(builder, pointers, mask, *arguments, **options)

        monkeypatch.setattr(launcher, "launch", count_launch)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", count_load)


@only_without_gpu
@pytest.mark.parametrize(
    ("mode", "shape", "most_passes"),
    [
        ("greedy", "flat", 1.01),
        ("temperature", "flat", 1.01),
        ("top-p", "peaked", 1.1),
        ("top-p", "flat", 2.1),
        ("top-k, top-p", "peaked", 2.5),  # Its groups are a tenth of so small a vocabulary.
        ("top-k, top-p", "flat", 2.5),
    ],
)
def test_a_draw_takes_two_launches_and_few_passes(trial, monkeypatch, mode, shape, most_passes):
    logits, sampling = make_logits(shape, 32000), describe([MODES[mode]])
    work = Work(monkeypatch, logits)
    assert torch.equal(trial.ops.sample(logits, sampling), REFERENCE.sample(logits, sampling))
    assert work.num_launches == 2
    assert 1 < work.num_passes < most_passes


@only_without_gpu
def test_edits_take_two_more_launches(trial, monkeypatch):
    logits, sampling = make_logits("flat", 301), describe([MODES["greedy"]])
    sampling = replace(sampling, edit_token_ids=ints([7]), edits=torch.tensor([[100.0, 1, 0]]))
    sampling.edit_ranges[0, -1, 1] = 1
    work = Work(monkeypatch, logits)
    assert trial.ops.sample(logits, sampling).tolist() == [7]
    assert work.num_launches == 4


@only_without_gpu
def test_logprobs_take_two_launches_and_one_pass(trial, monkeypatch):
    logits = make_logits("flat", 32000)
    work = Work(monkeypatch, logits)
    trial.ops.score(logits, ints([0]), ints([5]), 20)
    assert work.num_launches == 2
    assert 1 < work.num_passes < 1.05
