"""Adds drafts to a step's plan, and learns from what becomes of them."""

import itertools
import time
from collections import Counter
from typing import NamedTuple

from ekiden_engine.scheduling.plan import Row, StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.speculation.draft_lengths import DraftLengthPolicy
from ekiden_engine.speculation.drafters import Drafter, DraftEstimate
from ekiden_transport.protocol.messages import EngineInfo

_REST_STEPS = 8  # After drafts have not been worth it. The host can run ahead meanwhile.
_LIKELY_OUTPUT_TOKENS = 256


class _Draft(NamedTuple):
    """A draft that is being verified."""

    kind: int
    position: int  # Of its first token.
    token_ids: list[int]


class Speculator:
    """Decides which decodes of a step get drafts and how long they are, and has a drafter make them.

    With `is_fixed`, every draft is `info.max_draft_len` long, where there is room.
    """

    def __init__(self, drafter: Drafter, info: EngineInfo, is_fixed: bool) -> None:
        self._drafter = drafter
        self._info = info
        self._is_fixed = is_fixed
        self._policy = DraftLengthPolicy(info.max_draft_len)
        self._num_resting_steps = 0
        self._unverified: dict[Sequence, _Draft] = {}

    @property
    def is_resting(self) -> bool:
        """Whether it will leave the next step alone.

        If not, the step before must be committed first, since drafts go on from its tokens.
        """
        return self._num_resting_steps > 0

    def extend(self, plan: StepPlan, scheduler: Scheduler) -> None:
        """Turn those of the plan's decodes that are worth it into verifications."""
        if self.is_resting:
            self._num_resting_steps -= 1
            return
        estimates = self._estimate(plan)
        num_tokens = plan.num_tokens
        room = min(self._info.max_num_batched_tokens - num_tokens, self._info.max_rows - len(plan.rows))
        lengths = {}
        for sequence, wanted in self._choose_lengths(estimates, num_tokens).items():
            length = scheduler.make_room_for_drafts(sequence, min(wanted, room))
            if length > 0:
                lengths[sequence] = length
                room -= length
        if not lengths:
            return
        drafts = {each: _usable(each, token_ids) for each, token_ids in self._draft(lengths).items()}
        self._unverified = {
            each: _Draft(estimates[each].kind, each.num_tokens, token_ids) for each, token_ids in drafts.items()
        }
        scheduler.add_drafts(plan, drafts)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        """Learn from a step that has been committed: how long it took, and which of its drafts were accepted."""
        self._policy.steps.add(plan.num_tokens, seconds)
        if not plan.num_draft_tokens:
            self._policy.add_probe_time(seconds)
            return
        for sequence, draft in self._unverified.items():
            chosen = sequence.tokens(draft.position, sequence.num_tokens)
            matches = [token_id == guess for token_id, guess in zip(chosen, draft.token_ids, strict=False)]
            self._policy.learn(draft.kind, num_accepted=sum(matches), was_rejected=not all(matches))
        self._unverified = {}

    def _estimate(self, plan: StepPlan) -> dict[Sequence, DraftEstimate]:
        """The sequences of the plan that the drafter has a guess for."""
        estimates = {}
        for row in filter(_may_draft, plan.rows):
            estimate = self._drafter.estimate(row.sequence)
            if estimate is not None:
                estimates[row.sequence] = estimate
        return estimates

    def _choose_lengths(self, estimates: dict[Sequence, DraftEstimate], num_tokens: int) -> dict[Sequence, int]:
        """The draft length that each sequence should have. If none should have any, it may begin to rest."""
        if self._is_fixed or not estimates:
            return dict.fromkeys(estimates, self._info.max_draft_len)
        by_kind, saved_s = self._policy.best_lengths(num_tokens, Counter(each.kind for each in estimates.values()))
        read_token_s = self._policy.draft_steps.per_token_s()
        lengths = {}
        for sequence, (kind, num_unread) in estimates.items():
            if kind not in by_kind:
                continue
            num_to_come = min(_LIKELY_OUTPUT_TOKENS, sequence.max_len - sequence.num_tokens)
            is_worth_catching_up = num_unread * read_token_s <= num_to_come * saved_s
            if is_worth_catching_up:
                lengths[sequence] = by_kind[kind]
        if lengths:
            return lengths
        cheapest = min(estimates, key=lambda each: estimates[each].num_unread)
        if self._policy.may_probe(num_tokens, estimates[cheapest].num_unread):
            return {cheapest: 1}
        self._num_resting_steps = min(_REST_STEPS, len(estimates))
        return {}

    def _draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Have the drafts made, and tell the policy what that cost."""
        start_s = time.perf_counter()
        num_read = self._drafter.catch_up(list(lengths))
        if num_read:
            self._policy.draft_steps.add(num_read, time.perf_counter() - start_s)
            start_s = time.perf_counter()
        drafts = self._drafter.draft(lengths)
        num_steps = max(map(len, drafts.values()), default=0)
        if num_steps:
            self._policy.draft_steps.add(len(drafts), (time.perf_counter() - start_s) / num_steps)
        return drafts


def _may_draft(row: Row) -> bool:
    """Whether the row decodes a token that is already known, under no grammar that forbids guessing."""
    grammar = row.sequence.grammar
    return row.is_decode and row.end == row.sequence.num_tokens and (grammar is None or grammar.can_look_ahead)


def _usable(sequence: Sequence, drafts: list[int]) -> list[int]:
    """The drafts before the first that is a stop token, or that the grammar forbids."""
    drafts = list(itertools.takewhile(lambda token_id: token_id not in sequence.stop_token_ids, drafts))
    if sequence.grammar is not None:
        return drafts[: sequence.grammar.count_allowed(sequence.output_token_ids, drafts)]
    return drafts
