"""Checks of the kernels that choose tokens and report logprobs, over the model's whole vocabulary."""

import torch
from torch import Tensor

from ekiden_engine.backends.cuda.self_test.trial import REFERENCE, Trial, ints
from ekiden_engine.backends.ops import EDIT_PASSES, Sampling
from ekiden_engine.rounding import ceil_div

# (temperature, min_p, top_p, top_k)
_SETTINGS = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 0.05, 1, 0), (2, 0, 0.8, 0), (3, 0, 1, 5), (1.5, 0.01, 0.9, 40)]


def check_sample(trial: Trial, like: Tensor, _: Sampling) -> None:
    """Check that the kernels draw the same tokens as torch.

    Each setting draws once with edits or a mask, and once without. A last choice meets a NaN.
    """
    vocab_size = like.shape[1]
    generator = trial.generator
    settings = [*_SETTINGS, *_SETTINGS, _SETTINGS[1]]
    count = len(settings)
    num_edited = 4  # The choices that have edits.
    num_edits = min(vocab_size // 3, 2500)  # For each of them.
    logits = trial.random(4, vocab_size, spread=2)
    logits[3, vocab_size // 2] = torch.nan
    edited_ids = [torch.randperm(vocab_size, generator=generator)[:num_edits] for _ in range(num_edited)]
    edit_ranges = torch.zeros(count, EDIT_PASSES, 2, dtype=torch.int32)
    for index in range(num_edited):  # Each has its own edits in one pass, and shares the first choice's in the next.
        edit_ranges[index, index % EDIT_PASSES] = ints([index * num_edits, (index + 1) * num_edits])
        edit_ranges[index, (index + 1) % EDIT_PASSES] = ints([0, num_edits])
    sampling = Sampling(
        logit_rows=ints([index % 3 for index in range(count - 1)] + [3]),
        settings=torch.tensor([each[:3] for each in settings], dtype=torch.float32),
        top_k=ints(each[3] for each in settings),
        noise_keys=torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator),
        edit_ranges=edit_ranges,
        edit_token_ids=torch.cat(edited_ids).int(),
        edits=torch.rand(num_edited * num_edits, 3, generator=generator) * 2 + 0.1,
        mask_rows=ints(index % 2 if 1 < index < len(_SETTINGS) else -1 for index in range(count)),
        masks=torch.randint(-(2**31), 2**31, (2, ceil_div(vocab_size, 32)), generator=generator).int(),
    )
    expected = REFERENCE.sample(logits, sampling)
    with trial.trying("copy_masked, apply_edits or choose"):
        drawn = trial.repeat(lambda: trial.ops.sample(trial.to_gpu(logits), trial.to_gpu(sampling)))
        trial.expect(torch.equal(trial.to_host(drawn), expected), "draws other tokens than torch")


def check_score(trial: Trial, like: Tensor, *_: object) -> None:
    vocab_size = like.shape[1]
    # Rounded, so that there are ties.
    arguments = trial.random(3, vocab_size, spread=8).round(), ints([2, 0, 0]), ints([vocab_size - 1, 0, -1])
    for k in (0, min(20, vocab_size)):
        expected = REFERENCE.score(*arguments, k)
        with trial.trying("score"):
            logits, logit_rows, token_ids = map(trial.to_gpu, arguments)
            scores = trial.to_host(trial.ops.score(logits, logit_rows, token_ids, k))
            for ours, theirs in zip(vars(scores).values(), vars(expected).values(), strict=True):
                tolerance = 1e-4 if ours.is_floating_point() else 0
                trial.expect(torch.allclose(ours, theirs, rtol=tolerance, atol=tolerance), "differs from torch")
