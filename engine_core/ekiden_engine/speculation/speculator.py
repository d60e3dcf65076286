"""Adds drafts to a step's plan, and learns from what becomes of them."""

import time
from collections import Counter

from ekiden_engine.scheduling.plan import Row, StepPlan
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.speculation.draft_lengths import DraftLengthPolicy
from ekiden_engine.speculation.drafters import Drafter, DraftEstimate
from ekiden_transport.protocol.messages import EngineInfo

_REST_STEPS = 8  # After drafts have not been worth it. The host can run ahead meanwhile.
_LIKELY_OUTPUT_TOKENS = 256


class Speculator:
    """With `is_fixed`, every draft is `info.max_draft_len` long, where there is room."""

    def __init__(self, drafter: Drafter, info: EngineInfo, is_fixed: bool) -> None:
        self._drafter = drafter
        self._info = info
        self._is_fixed = is_fixed
        self._economy = DraftLengthPolicy(info.max_draft_len)
        self._num_resting_steps = 0
        self._pending: dict[Sequence, tuple[int, int, list[int]]] = {}  # The kind, place and tokens of each draft.

    @property
    def is_resting(self) -> bool:
        """If not, the step before must be committed before the next is planned, since drafts go on from its tokens."""
        return self._num_resting_steps > 0

    def extend(self, plan: StepPlan, scheduler: Scheduler) -> None:
        if self.is_resting:
            self._num_resting_steps -= 1
            return
        prospects = {
            row.sequence: prospect
            for row in plan.rows
            if _may_draft(row) and (prospect := self._drafter.prospect(row.sequence)) is not None
        }
        num_tokens = sum(row.end - row.start for row in plan.rows)
        room = min(self._info.max_num_batched_tokens - num_tokens, self._info.max_rows - len(plan.rows))
        lengths = {}
        for sequence, wanted in self._choose_lengths(prospects, num_tokens).items():
            if (length := scheduler.make_room_for_drafts(sequence, min(wanted, room))) > 0:
                lengths[sequence], room = length, room - length
        if lengths:
            drafts = {each: _usable(each, tokens) for each, tokens in self._draft(lengths).items()}
            self._pending = {each: (prospects[each].kind, len(each.token_ids), own) for each, own in drafts.items()}
            scheduler.add_drafts(plan, drafts)

    def observe(self, plan: StepPlan, seconds: float) -> None:
        """Call it once the step has been committed."""
        self._economy.steps.add(sum(row.end - row.start for row in plan.rows), seconds)
        if not plan.has_drafts:
            self._economy.earn(seconds)
            return
        for sequence, (kind, place, drafts) in self._pending.items():
            chosen = sequence.token_ids[place:]
            num_accepted = sum(token_id == draft for token_id, draft in zip(chosen, drafts, strict=False))
            self._economy.learn(kind, num_accepted, num_accepted < min(len(drafts), len(chosen)))
        self._pending = {}

    def _choose_lengths(self, prospects: dict[Sequence, DraftEstimate], num_tokens: int) -> dict[Sequence, int]:
        if self._is_fixed or not prospects:
            return dict.fromkeys(prospects, self._info.max_draft_len)
        economy = self._economy
        by_kind, saved_s = economy.best_lengths(num_tokens, Counter(each.kind for each in prospects.values()))
        unread_s = economy.draft_steps.per_token_s()
        lengths = {
            sequence: by_kind[kind]
            for sequence, (kind, num_unread) in prospects.items()
            if kind in by_kind
            and num_unread * unread_s
            <= saved_s * min(_LIKELY_OUTPUT_TOKENS, sequence.max_len - len(sequence.token_ids))
        }
        if lengths:
            return lengths
        cheapest = min(prospects, key=lambda each: prospects[each].num_unread)
        if economy.may_probe(num_tokens, prospects[cheapest].num_unread):
            return {cheapest: 1}
        self._num_resting_steps = min(_REST_STEPS, len(prospects))
        return {}

    def _draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        start_s = time.perf_counter()
        if num_read := self._drafter.catch_up(list(lengths)):
            self._economy.draft_steps.add(num_read, time.perf_counter() - start_s)
            start_s = time.perf_counter()
        drafts = self._drafter.draft(lengths)
        if depth := max(map(len, drafts.values()), default=0):
            self._economy.draft_steps.add(len(drafts), (time.perf_counter() - start_s) / depth)
        return drafts


def _may_draft(row: Row) -> bool:
    grammar = row.sequence.grammar
    return row.is_decode and row.end == len(row.sequence.token_ids) and (grammar is None or grammar.can_look_ahead)


def _usable(sequence: Sequence, drafts: list[int]) -> list[int]:
    """Nothing follows a stop, or a token that the grammar forbids."""
    drafts = drafts[: next((at for at, each in enumerate(drafts) if each in sequence.stop_token_ids), len(drafts))]
    if sequence.grammar is not None:
        return drafts[: sequence.grammar.count_allowed(sequence.token_ids[sequence.prompt_len :], drafts)]
    return drafts
