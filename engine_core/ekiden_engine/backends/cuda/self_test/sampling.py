"""Checks of the kernels that choose tokens and report logprobs, over the model's whole vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.fallbacks import NO_SPLIT_SAMPLER
from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import EDIT_PASSES, Sampling
from ekiden_engine.rounding import ceil_div

# (temperature, min_p, top_p, top_k). A low top-p makes the split sampler run its race again, and a high top-k makes it
# read several blocks of groups.
_SETTINGS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0.05, 0.9, 0), (2, 0, 0.2, 0), (3, 0, 1, 300), (1.5, 0.01, 0.6, 40)]
_NAN_ROW = 3


def check_sample(trial: Trial, like: Tensor, _: Sampling) -> None:
    """Check that the kernels draw the same tokens as torch, whatever other choices the step has.

    Each setting draws once with edits or a mask, and once without. A last choice meets a NaN. Those without then draw
    again in a step of their own, for which the logits need not be copied.
    """
    vocab_size = like.shape[1]
    logits = trial.random(_NAN_ROW + 1, vocab_size, spread=2)
    logits[_NAN_ROW, vocab_size // 2] = torch.nan
    sampling = _every_setting(vocab_size, trial.generator)
    unedited = slice(len(_SETTINGS), None)
    expected = REFERENCE.sample(logits, sampling)
    kernels = "summarize_for_choice or choose_from_summaries" if _is_split(trial) else "choose"
    with trial.trying(f"copy_masked, apply_edits, {kernels}", NO_SPLIT_SAMPLER):
        logits, together = trial.to_gpu(logits), trial.to_gpu(sampling)
        drawn = trial.repeat(lambda: trial.ops.sample(logits, together))
        trial.expect(torch.equal(trial.to_host(drawn), expected), "draws other tokens than torch")
        drawn = trial.ops.sample(logits, trial.to_gpu(_without_edits(sampling, unedited)))
        trial.expect(torch.equal(trial.to_host(drawn), expected[unedited]), "draws other tokens in a smaller step")


def check_processed_logits(trial: Trial, like: Tensor, *_: object) -> None:
    """Check the probabilities of each setting against torch's, and that every token that was drawn has one."""
    vocab_size = like.shape[1]
    logits, sampling = trial.random(_NAN_ROW + 1, vocab_size, spread=2), _every_setting(vocab_size, trial.generator)
    drawn = REFERENCE.sample(logits, sampling)
    expected = REFERENCE.processed_logits(logits, sampling, drawn).softmax(1)
    with trial.trying("temper_and_cut"):
        arguments = trial.to_gpu(logits), trial.to_gpu(sampling), trial.to_gpu(drawn)
        ours = trial.to_host(trial.repeat(lambda: trial.ops.processed_logits(*arguments))).softmax(1)
        # Summed over the vocabulary, since the last token that top-p keeps may differ by rounding.
        trial.expect(((ours - expected).abs().sum(1) < 1e-3).all(), "differs from torch")
        trial.expect((ours.gather(1, drawn[:, None].long()) > 0).all(), "rules out a token that was drawn")


def check_score(trial: Trial, like: Tensor, *_: object) -> None:
    """Check logprobs against torch's, and that a choice gets the same bits when alone and with no alternatives."""
    vocab_size = like.shape[1]
    # Rounded, so that there are ties.
    arguments = trial.random(3, vocab_size, spread=8).round(), ints([2, 0, 0]), ints([vocab_size - 1, 0, -1])
    k = min(20, vocab_size)
    expected = REFERENCE.score(*arguments, k)
    with trial.trying("summarize_for_score or score_from_summaries" if _is_split(trial) else "score", NO_SPLIT_SAMPLER):
        logits, logit_rows, token_ids = map(trial.to_gpu, arguments)
        scores = trial.to_host(trial.ops.score(logits, logit_rows, token_ids, k))
        for ours, theirs in zip(vars(scores).values(), vars(expected).values(), strict=True):
            tolerance = 1e-4 if ours.is_floating_point() else 0
            trial.expect(torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance), "differs from torch")
        logit_rows, token_ids = (trial.to_gpu(each[-1:]) for each in arguments[1:])
        alone = trial.repeat(lambda: trial.ops.score(logits, logit_rows, token_ids, 0).logprobs)
        trial.expect_invariant(trial.to_host(alone), scores.logprobs[-1:], "for a choice that is alone")


def _is_split(trial: Trial) -> bool:
    return NO_SPLIT_SAMPLER not in trial.ops.fallbacks


def _every_setting(vocab_size: int, generator: torch.Generator) -> Sampling:
    """Choices with each setting and edits or a mask, then with each setting alone, and then one for the NaN."""
    settings = [*_SETTINGS, *_SETTINGS, _SETTINGS[1]]
    count = len(settings)
    num_edited = 4  # The choices that have edits.
    num_edits = min(vocab_size // 3, 2500)  # For each of them.
    edited_ids = [torch.randperm(vocab_size, generator=generator)[:num_edits] for _ in range(num_edited)]
    edit_ranges = torch.zeros(count, EDIT_PASSES, 2, dtype=torch.int32)
    for index in range(num_edited):  # Each has its own edits in one pass, and shares the first choice's in the next.
        edit_ranges[index, index % EDIT_PASSES] = ints([index * num_edits, (index + 1) * num_edits])
        edit_ranges[index, (index + 1) % EDIT_PASSES] = ints([0, num_edits])
    return Sampling(
        logit_rows=ints([index % _NAN_ROW for index in range(count - 1)] + [_NAN_ROW]),
        settings=torch.tensor([each[:3] for each in settings], dtype=torch.float32),
        top_k=ints(each[3] for each in settings),
        noise_keys=torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator),
        edit_ranges=edit_ranges,
        edit_token_ids=torch.cat(edited_ids).int(),
        edits=torch.rand(num_edited * num_edits, 3, generator=generator) * 2 + 0.1,
        mask_rows=ints(index % 2 if 1 < index < len(_SETTINGS) else -1 for index in range(count)),
        masks=torch.randint(-(2**31), 2**31, (2, ceil_div(vocab_size, 32)), generator=generator).int(),
    )


def _without_edits(sampling: Sampling, choices: slice) -> Sampling:
    """A step of only these choices, which have no edits or masks."""
    by_choice = ("logit_rows", "settings", "top_k", "noise_keys", "edit_ranges", "mask_rows")
    kept = {name: getattr(sampling, name)[choices] for name in by_choice}
    emptied = {name: getattr(sampling, name)[:0] for name in ("edit_token_ids", "edits", "masks")}
    return replace(sampling, **kept, **emptied)
