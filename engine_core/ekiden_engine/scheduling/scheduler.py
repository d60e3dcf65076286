"""Continuous batching: which sequences hold KV blocks, and which of their positions each step computes.

Every decision follows one order, `Sequence.urgency`. A sequence is only ever preempted for a more urgent one, and no
sequence outgrows the pool, so the most urgent one always advances, once any handoffs have let go of their blocks.
`admission.py` says when a sequence may overtake one that does not fit.

Sequences may be added, removed and unparked between `plan` and `ending_step`. A second step may be planned before the
first has ended, if `can_plan_ahead` says so.
"""

import bisect
import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict

from msgspec.structs import replace

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.scheduling.admission import Admission, count_choices
from ekiden_engine.scheduling.cache_manager import CacheManager, Match
from ekiden_engine.scheduling.counters import Counters
from ekiden_engine.scheduling.held_request import HeldRequest
from ekiden_engine.scheduling.plan import Row, StepPlan, next_decode_row, next_prefill_row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.scheduling.source import BlockSource, NoSource, Stored
from ekiden_transport.protocol.messages import EngineInfo, EngineMetrics

_WAITING_COMPARED = 16  # How many of the queue are searched for a prefix that a prefill could leave for them.


class Scheduler:
    """Queues sequences, gives them blocks, and plans each step: decodes first, and prefill chunks in what is left."""

    def __init__(self, info: EngineInfo, layout: CacheLayout, num_blocks: int) -> None:
        self.cache = CacheManager(info, layout, num_blocks)
        self.pool = self.cache.pool
        self.running: list[Sequence] = []  # Those that hold blocks. Both lists have the most urgent first.
        self.waiting: list[Sequence] = []
        self.counters = Counters()
        self.source: BlockSource = NoSource()
        self._info = info
        self._arrivals = itertools.count()
        self._in_flight: deque[StepPlan] = deque()
        self.admission = Admission(info, self.cache, self.running, self.waiting, self._in_flight)
        self._without_row: set[Sequence] = set()  # Those that have had no row since they were admitted.

    def add(self, request: HeldRequest) -> list[Sequence]:
        """Queue a request, and return a sequence for each choice. The first is the leader, and the rest its forks."""
        arrival = next(self._arrivals)
        leader, *forks = (Sequence(request, choice, arrival, self._info) for choice in range(request.sampling.n))
        leader.lead(forks)
        if request.pin_prompt:
            self.cache.check_room_to_pin(leader)
        bisect.insort(self.waiting, leader)
        return [leader, *forks]

    def remove(self, sequence: Sequence, leader: Sequence) -> None:
        """Finish a sequence, and release its blocks. If it has forks, the first of them takes over.

        `leader` is the first unfinished choice of its request.
        """
        sequence.is_finished = True
        if sequence.grammar is not None:
            sequence.grammar.close()
        if sequence in leader.forks:
            leader.forks.remove(sequence)
            return
        self.withdraw(sequence)
        if sequence.forks:
            successor, *others = sequence.forks
            successor.lead(others)
            bisect.insort(self.waiting, successor)

    def start_forks(self, leader: Sequence) -> list[Sequence]:
        """Let the forks of a computed prompt run on their own, sharing its blocks, and return them."""
        forks = leader.forks
        leader.forks = []
        self.cache.fork(leader, forks)
        for fork in forks:
            bisect.insort(self.running, fork)
        return forks

    def admit_parked(self) -> None:
        """Give blocks to the parked sequences at the head of the queue. They need no step, so any time will do."""
        while self.waiting and self.waiting[0].is_parked and self.can_park():
            cached = self.cache.match(self.waiting[0])
            if not self.admission.has_room(self.waiting[0], cached):
                return
            self._admit(self.waiting.pop(0), cached)

    def take_back(self, sequence: Sequence) -> None:
        """After a row whose draw was put off, have the sequence's last position computed again, as a decode."""
        self.cache.advance(sequence, sequence.num_tokens - 1)
        sequence.num_planned = sequence.num_computed

    def preempt(self, sequence: Sequence) -> None:
        """Take a running sequence's blocks, and queue it to be computed again."""
        self.withdraw(sequence)
        bisect.insort(self.waiting, sequence)
        self.counters.preemptions += 1
        sequence.notify("preempted")

    def withdraw(self, sequence: Sequence) -> None:
        """Take a sequence out of the queues, and release its blocks. `unpark` can put it back."""
        _discard(self.running if sequence.block_ids else self.waiting, sequence)
        self._release_blocks(sequence)

    def unpark(self, sequence: Sequence) -> None:
        """Let a sequence run, now that its handoff is over. It computes whatever KV has not arrived."""
        sequence.is_parked = False
        if not sequence.block_ids or sequence.tail.is_awaited:  # KV is of no use without the tail at its end.
            self.withdraw(sequence)
            bisect.insort(self.waiting, sequence)

    def unpin_if_stuck(self) -> bool:
        """Drop all pins if the next sequence cannot run beside them, even alone. Return whether they were dropped."""
        if not (self.pool.pinned and self.waiting):
            return False
        head = self.waiting[0]
        cached = self.cache.match(head)
        in_the_way = self.pool.pinned.difference(cached.kept_ids)
        if self.cache.num_blocks(head, cached) + len(in_the_way) <= self.pool.num_blocks:
            return False
        self.pool.unpin_all()
        return True

    def reset(self) -> None:
        """Clear the prefix cache and the counters."""
        self.pool.clear_cache()
        self.counters = Counters()

    def metrics(self) -> EngineMetrics:
        """The engine's metrics, with only the scheduler's own filled in."""
        return EngineMetrics(
            running=count_choices(self.running),
            waiting=count_choices(self.waiting),
            held_blocks=self.pool.num_held,
            pinned_blocks=len(self.pool.pinned),
            total_blocks=self.pool.num_blocks,
            **asdict(self.counters),
        )

    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned while one is in flight.

        It cannot after drafts, since nobody knows yet how many will count. Nor can it if the plan might preempt,
        since a step in flight keeps its blocks.
        """
        if any(plan.num_draft_tokens for plan in self._in_flight):
            return False
        if self.waiting and self.admission.must_preempt_for(self.waiting[0]):
            return False
        if self.cache.tails is None and self.pool.num_free >= len(self.running):
            return True
        growing = (each for each in self.running if each.is_decoding or each.is_prefilling)
        return self.pool.num_free >= sum(map(self.cache.num_lacking, growing))

    def plan(self) -> StepPlan:
        """Choose the next step's rows. If there are any, the step is in flight until `ending_step`."""
        plan = StepPlan()
        self._preempt_for_first_in_queue()
        can_admit = self._plan_decodes(plan)
        if can_admit and not plan.block_copies:
            self.admit_parked()
        self._plan_prefills(plan, can_admit)
        if self._without_row:
            plan.newcomers = [row.sequence for row in plan.rows if row.sequence in self._without_row]
            self._without_row.difference_update(plan.newcomers)
        if plan.rows:
            self._in_flight.append(plan)
        return plan

    def make_room_for_drafts(self, sequence: Sequence, count: int) -> int:
        """Take blocks for up to `count` drafts, and return how many fit. Guesses are not worth a preemption."""
        length = sequence.num_tokens
        count = min(count, sequence.max_len - length - 1)
        return min(count, self.cache.reserve_spare(sequence, length + count, len(self.running)) - length)

    def add_drafts(self, plan: StepPlan, drafts: dict[Sequence, list[int]]) -> None:
        """Lengthen these sequences' decode rows into verifications of their drafts."""
        for index, row in enumerate(plan.rows):
            if own := drafts.get(row.sequence):
                plan.rows[index] = replace(row, end=row.end + len(own), drafts=tuple(own))
                plan.num_draft_tokens += len(own)
                self.counters.drafts += 1
                self.counters.draft_tokens += len(own)

    def add_snapshots(self, plan: StepPlan) -> None:
        """Have a plan whose rows are final leave copies of recurrent states for the prefix cache."""
        if self.cache.tails is not None:
            self.cache.tails.plan_snapshots(plan)

    @contextlib.contextmanager
    def ending_step(self) -> Iterator[None]:
        """Commit the oldest step in flight, which has stopped writing. The blocks that waited for it then go."""
        self.counters.steps += 1
        plan = self._in_flight.popleft()
        yield
        for block_ids in plan.released:
            self.pool.release(block_ids)

    def can_park(self) -> bool:
        """Whether KV may land in blocks that are given out now. One that is still to be copied may be free already."""
        return not any(plan.block_copies for plan in self._in_flight)

    def _preempt_for_first_in_queue(self) -> None:
        """If only less urgent sequences keep the first waiting one out, use up a step of their grace, or let it in."""
        if not (self.waiting and self.admission.is_kept_out_by_less_urgent(self.waiting[0])):
            return
        head = self.waiting[0]
        if not self.admission.must_preempt_for(head):
            head.num_steps_kept_out += 1
            return
        while not self.admission.has_room(head, self.cache.match(head)):
            self.preempt(self.admission.next_to_give_way(head))

    def _plan_decodes(self, plan: StepPlan) -> bool:
        """Give each decoding sequence its row, and each prefill room for its next. Return False if blocks ran out."""
        num_running, has_tails = len(self.running), self.cache.tails is not None
        rows, most_rows = plan.rows, self._info.max_num_batched_tokens
        for sequence in self.running:  # Preemption shortens the list from its end.
            if len(rows) == most_rows:
                break
            if not sequence.is_decoding:
                if has_tails and sequence.is_prefilling:  # Later on in the plan, it could not preempt for room.
                    self._reserve(sequence, plan)
            elif not (sequence.grammar and sequence.awaits_mask()):
                needs_nothing = not has_tails and not self.cache.num_lacking(sequence)  # As for most decodes.
                if needs_nothing or self._reserve(sequence, plan):
                    rows.append(next_decode_row(sequence))
        return len(self.running) == num_running

    def _reserve(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Find blocks for the sequence's next row. Return False if it was itself preempted."""
        while self.cache.num_lacking(sequence) > self.pool.num_free:
            if self._preempt_least_urgent() is sequence:
                return False
        self.cache.reserve(sequence, plan)
        return True

    def _plan_prefills(self, plan: StepPlan, can_admit: bool) -> None:
        """Spend what the decodes have left of the step on running and waiting sequences alike, most urgent first."""
        budget = self._info.max_num_batched_tokens - len(plan.rows)
        chunks = [row for each in self._in_flight for row in each.rows if not row.is_decode]
        prefilling: deque[Sequence] = deque()
        if len(plan.rows) < len(self.running):
            prefilling.extend(each for each in self.running if each.is_prefilling)

        def fits(sequence: Sequence) -> bool:
            smallest_chunk = sequence.num_tokens if self._info.needs_whole_prompts else 1
            return smallest_chunk <= budget

        def add_chunk(sequence: Sequence) -> None:
            nonlocal budget
            if fits(sequence) and self.cache.num_lacking(sequence) <= self.pool.num_free:
                self.cache.reserve(sequence, plan)
                row = self._next_chunk(sequence, budget)
                chunks.append(row)
                plan.rows.append(row)
                budget -= row.end - row.start

        def can_start(sequence: Sequence) -> bool:
            """Give the more urgent prefills their chunks, and say whether the step can still take this sequence."""
            while prefilling and prefilling[0] < sequence:
                add_chunk(prefilling.popleft())
            if sequence.is_parked:
                return self.can_park() and not plan.block_copies
            return fits(sequence)

        def awaits_prefix(sequence: Sequence, cached: Match) -> bool:
            return self.cache.awaits_prefix(sequence, cached, chunks) or self.source.is_bringing(sequence, cached)

        def start(sequence: Sequence, cached: Match) -> bool:
            """Return False if the source has yet to say what it has. Nobody may take the sequence's room meanwhile."""
            stored = self.source.find(sequence, cached)
            if stored is None:
                return False
            self._admit_with_source(sequence, cached, stored)
            admitted.append(sequence)
            if not sequence.is_parked:
                add_chunk(sequence)
            return True

        admitted: list[Sequence] = []
        blocked = None
        queue = self.waiting if can_admit else []
        for sequence in itertools.takewhile(can_start, queue):
            cached = self.cache.match(sequence)
            if awaits_prefix(sequence, cached):
                continue
            if not self.admission.has_room(sequence, cached):
                blocked = sequence
                break
            if not start(sequence, cached):
                break
        if blocked is not None:
            for sequence, cached in self.admission.overtakers(blocked, is_idle=not (plan.rows or prefilling)):
                if not can_start(sequence):
                    break
                if not awaits_prefix(sequence, cached) and not start(sequence, cached):
                    break
        for sequence in prefilling:
            add_chunk(sequence)
        for sequence in admitted:
            _discard(self.waiting, sequence)

    def _next_chunk(self, sequence: Sequence, budget: int) -> Row:
        tails = self.cache.tails
        if tails is not None and not self._info.needs_whole_prompts:
            tails.note_branches(sequence, self.waiting[:_WAITING_COMPARED])
            budget = min(budget, tails.longest_chunk(sequence))
        return next_prefill_row(sequence, budget)

    def _admit_with_source(self, sequence: Sequence, cached: Match, stored: Stored) -> None:
        """Admit a sequence that has room. If the source has KV for it, park it, and have the source fill it."""
        if stored.end:
            sequence.is_parked, sequence.handoff_end = True, stored.end
            as_parked = self.cache.match(sequence)  # It will not share the tail that it has matched.
            if self.admission.has_room(sequence, as_parked):
                self._admit(sequence, as_parked, stored.branch)
                self.source.fill(sequence)
                return
            sequence.is_parked = False
        self._admit(sequence, cached, stored.branch)

    def _admit(self, sequence: Sequence, cached: Match, branch: int = 0) -> None:
        """Give the sequence its blocks, and enter it among the running ones."""
        self.cache.admit(sequence, cached, branch)
        bisect.insort(self.running, sequence)
        self._without_row.add(sequence)
        sequence.num_steps_kept_out = 0
        if sequence.num_generated == 0 and sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
            if self._info.enable_prefix_caching:
                self.counters.prefix_cache_queries += sequence.prompt_len
                self.counters.prefix_cache_hits += sequence.num_computed
        sequence.notify("admitted")

    def _preempt_least_urgent(self) -> Sequence:
        sequence = self.running[-1]
        self.preempt(sequence)
        return sequence

    def _release_blocks(self, sequence: Sequence) -> None:
        self.source.forget(sequence)
        block_ids = self.cache.take_blocks(sequence)
        if self._in_flight:
            self._in_flight[-1].released.append(block_ids)
        else:
            self.pool.release(block_ids)
        self._without_row.discard(sequence)
        sequence.draft_state = None


def _discard(ordered: list[Sequence], sequence: Sequence) -> None:
    index = bisect.bisect_left(ordered, sequence)
    if index < len(ordered) and ordered[index] is sequence:
        del ordered[index]
