"""How a verification is laid out for the backend: as one decode row for each of its positions.

The plan has one row for a sequence's last token and its drafts. A backend is fastest on rows of one token, since a step
that has no others replays a recorded CPU program or a CUDA graph. The bits are the same either way.
"""

import itertools

from msgspec.structs import replace

from ekiden_engine.scheduling.plan import Row, RowResult, StepPlan


def split_verifications(plan: StepPlan) -> list[Row]:
    """The plan's rows, with each verification cut into rows of one token."""
    if not plan.num_draft_tokens:
        return plan.rows
    rows = []
    for row in plan.rows:
        if not row.drafts:
            rows.append(row)
            continue
        for count, at in enumerate(range(row.start, row.end)):
            rows.append(replace(row, start=at, end=at + 1, drafts=row.drafts[:count]))
    return rows


def join_verifications(plan: StepPlan, results: list[RowResult]) -> list[RowResult]:
    """A result for each row of the plan, from one for each row of `split_verifications`."""
    if not plan.num_draft_tokens:
        return results
    remaining = iter(results)
    joined = []
    for row in plan.rows:
        first, *after_drafts = itertools.islice(remaining, 1 + len(row.drafts))
        # An error after a draft is not the request's, since that draft may be wrong. The tokens end before it. If the
        # draft was right, the next step meets the error again, after a token of the sequence's own.
        for result in itertools.takewhile(lambda each: each.is_usable, after_drafts):
            first.token_ids += result.token_ids
            first.logprobs += result.logprobs
        joined.append(first)
    return joined
