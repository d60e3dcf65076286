"""What goes wrong in a step ends only the request that is to blame, and costs the others as little as it can."""

from unittest import mock

import pytest

from ekiden_engine.backends.cpu.ops import CpuOps
from ekiden_engine.grammar import GrammarState
from ekiden_transport.errors import InvalidRequestError
from tests.support.engines import Collector, make_engine, random_tokens, request, run

COMMON = {"max_tokens": 10, "ignore_eos": True, "logprobs": 1}
OTHERS = [request(f"other {seed}", random_tokens(seed, 9), seed=seed, **COMMON) for seed in range(3)]
STRUCTURED = request("structured", random_tokens(9, 9), seed=9, grammar="start: /[ab]{200}/", **COMMON)


def run_with_failures(engine, *requests):
    """The collector of all outputs, and how many forward passes there were beyond one for each step."""
    engine.reset()
    engine.on_outputs = collector = Collector()
    with mock.patch.object(engine._runner, "_forward", wraps=engine._runner._forward) as forward:
        for each in requests:
            engine.add(each)
        while not engine.is_empty():
            engine.step()
    assert engine.metrics().held_blocks == 0
    return collector, forward.call_count - engine.metrics().steps


def break_masks(monkeypatch, is_broken, error):
    compute = GrammarState._compute

    def compute_or_raise(state, output, drafts):
        if is_broken([*output, *drafts]):
            raise error
        mask = compute(state, output, drafts)
        state.is_slow = False  # A slow grammar has no drafts.
        return mask

    monkeypatch.setattr(GrammarState, "_compute", compute_or_raise)


@pytest.fixture(scope="module")
def engine(tiny_chat_folder):
    return make_engine(tiny_chat_folder)


@pytest.fixture(scope="module")
def drafting_engine(tiny_chat_folder):
    """Its drafts are always right, since the model drafts for itself."""
    return make_engine(tiny_chat_folder, speculative=str(tiny_chat_folder), num_speculative_tokens=4)


@pytest.fixture(scope="module")
def expected(engine):
    return run(engine, *OTHERS, STRUCTURED)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("error", "kind"), [(InvalidRequestError("too complex", "grammar"), "invalid"), (KeyError("a bug"), "failed")]
)
def test_a_masks_error_ends_its_request_and_no_forward_pass_is_redone(
    engine, expected, monkeypatch, runs_ahead, error, kind
):
    monkeypatch.setattr(engine._runner, "runs_ahead", runs_ahead)
    monkeypatch.setattr(engine._runner._ops, "runs_ahead", runs_ahead)
    break_masks(monkeypatch, lambda output: len(output) == 3, error)
    collector, num_redone = run_with_failures(engine, *OTHERS, STRUCTURED)
    assert num_redone == 0
    assert {id: failure.kind for id, failure in collector.failures.items()} == {"structured": kind}
    assert collector.answers["structured", 0].logprobs == expected["structured", 0].logprobs[:3]
    assert all(collector.answers[each.request_id, 0] == expected[each.request_id, 0] for each in OTHERS)


def test_a_masks_error_within_a_verification_comes_after_the_same_tokens(drafting_engine, expected, monkeypatch):
    break_masks(monkeypatch, lambda output: len(output) == 3, InvalidRequestError("too complex", "grammar"))
    collector, num_redone = run_with_failures(drafting_engine, STRUCTURED)
    assert (num_redone, list(collector.failures)) == (0, ["structured"])
    assert collector.answers["structured", 0].logprobs == expected["structured", 0].logprobs[:3]
    assert drafting_engine.metrics().accepted_tokens == 1


def test_a_masks_error_after_a_wrong_draft_is_nobodys(drafting_engine, expected, monkeypatch):
    right = expected["structured", 0].token_ids
    wrong = next(token_id for token_id in right if token_id != right[1])
    break_masks(monkeypatch, lambda output: output != right[: len(output)], InvalidRequestError("too complex"))
    drafter = drafting_engine._speculator._drafter
    monkeypatch.setattr(drafter, "draft", lambda lengths: {each: [wrong] for each in lengths})
    collector, _ = run_with_failures(drafting_engine, STRUCTURED)
    assert collector.answers["structured", 0] == expected["structured", 0]
    assert drafting_engine.metrics().accepted_tokens < drafting_engine.metrics().draft_tokens


@pytest.mark.parametrize("operation", ["embed", "sample"])
def test_a_step_that_raises_is_logged_and_run_row_by_row(engine, expected, monkeypatch, caplog, operation):
    """Only the poisoned request has the token 299, or a top_k."""
    ops = engine._runner._ops
    real = getattr(ops, operation)

    def embed(table, batch, scale):
        if 299 in batch.token_ids:
            raise RuntimeError("poison")
        return real(table, batch, scale)

    def sample(logits, sampling):
        if sampling.top_k.any():
            raise RuntimeError("poison")
        return real(logits, sampling)

    monkeypatch.setattr(ops, operation, {"embed": embed, "sample": sample}[operation])
    collector, num_redone = run_with_failures(engine, *OTHERS, request("poisoned", [5, 299], top_k=2))
    assert (num_redone, list(collector.failures)) == (4, ["poisoned"])
    assert dict(collector.answers) == {(each.request_id, 0): expected[each.request_id, 0] for each in OTHERS}
    first = caplog.records[0]
    assert "one by one" in first.message
    assert str(first.exc_info[1]) == "poison"


def test_what_a_pause_raises_is_not_taken_for_a_failed_step(tiny_folder, caplog):
    engine = make_engine(tiny_folder)
    engine.on_pause = mock.Mock(side_effect=OSError("the socket has broken"))
    engine.add(OTHERS[0])
    with pytest.raises(OSError, match="the socket has broken"):
        engine.step()
    assert "one by one" not in caplog.text


def test_a_leader_that_runs_ahead_goes_on_from_its_own_token_when_its_forks_are_aborted(tiny_folder):
    ops = CpuOps(1)
    ops.runs_ahead = True
    engine = make_engine(tiny_folder, ops)
    subject = request("r", random_tokens(0, 9), n=2, seed=1, **COMMON)
    expected = run(engine, subject)
    assert expected["r", 0].token_ids[0] != expected["r", 1].token_ids[0]
    engine.on_outputs = collector = Collector()
    engine.add(subject)
    engine.step()
    engine.abort("r", 1)
    while engine.step():
        pass
    assert collector.answers["r", 0] == expected["r", 0]
