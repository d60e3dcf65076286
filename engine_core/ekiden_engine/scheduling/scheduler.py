"""Continuous batching: which sequences hold KV blocks, and which of their positions each step computes.

Every decision follows one order, `Sequence.urgency`. A sequence is only ever preempted for a more urgent one, and no
sequence outgrows the pool, so the most urgent one always advances, once any handoffs have let go of their blocks.
`admission.py` says when a sequence may overtake one that does not fit.

Sequences may be added, removed and unparked between `plan` and `end_step`. A second step may be planned before the
first has ended, if `can_plan_ahead` says so.
"""

import bisect
import itertools
from array import array
from collections import deque
from dataclasses import asdict

from msgspec.structs import replace

from ekiden_engine.cache.pool import BlockPool
from ekiden_engine.scheduling.admission import Admission, count_choices
from ekiden_engine.scheduling.counters import Counters
from ekiden_engine.scheduling.held_request import HeldRequest
from ekiden_engine.scheduling.plan import Row, StepPlan, next_decode_row, next_prefill_row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo, EngineMetrics


class Scheduler:
    """Queues sequences, gives them blocks, and plans each step: decodes first, and prefill chunks in what is left."""

    def __init__(self, info: EngineInfo) -> None:
        self.pool = BlockPool(info.kv_tokens // info.block_size)
        self.running: list[Sequence] = []  # Those that hold blocks. Both lists have the most urgent first.
        self.waiting: list[Sequence] = []
        self.counters = Counters()
        self._info = info
        self._arrivals = itertools.count()
        self._in_flight: deque[StepPlan] = deque()
        self.admission = Admission(info, self.pool, self.running, self.waiting, self._in_flight)
        self._without_row: set[Sequence] = set()  # Those that have had no row since they were admitted.

    def add(self, request: HeldRequest) -> list[Sequence]:
        """Queue a request, and return a sequence for each choice. The first is the leader, and the rest its forks."""
        arrival = next(self._arrivals)
        leader, *forks = (Sequence(request, choice, arrival, self._info) for choice in range(request.sampling.n))
        leader.lead(forks)
        if request.pin_prompt:
            self._check_room_to_pin(leader)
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
        if forks:
            self.pool.share(leader.block_ids, len(forks))
        for fork in forks:
            fork.inherit(leader)
            bisect.insort(self.running, fork)
        return forks

    def admit_parked(self) -> None:
        """Give blocks to the parked sequences at the head of the queue. They need no step, so any time will do."""
        while self.waiting and self.waiting[0].is_parked and self._can_park():
            cached = self.admission.cached_blocks(self.waiting[0])
            if not self.admission.has_room(self.waiting[0], cached):
                return
            self._admit(self.waiting.pop(0), cached)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Record that the KV before `end` is in the sequence's blocks, whichever engine computed it."""
        first = sequence.num_computed // self._info.block_size
        last = end // self._info.block_size
        if first < last and self._info.enable_prefix_caching:
            self._publish(sequence, range(first, last))
        if sequence.request.pin_prompt and self._info.enable_prefix_caching:
            completes_prompt = sequence.num_computed < sequence.prompt_len <= end
            if completes_prompt:
                self.pool.pin(self._prompt_blocks(sequence))
        sequence.num_computed = end
        if sequence.num_planned < end:
            sequence.num_planned = end

    def take_back(self, sequence: Sequence) -> None:
        """After a row whose draw was put off, have the sequence's last position computed again, as a decode."""
        self.advance(sequence, sequence.num_tokens - 1)
        sequence.num_planned = sequence.num_computed

    def withdraw(self, sequence: Sequence) -> None:
        """Take a sequence out of the queues, and release its blocks. `unpark` can put it back."""
        _discard(self.running if sequence.block_ids else self.waiting, sequence)
        self._release_blocks(sequence)

    def unpark(self, sequence: Sequence) -> None:
        """Let a sequence run, now that its handoff is over. It computes whatever KV has not arrived."""
        sequence.is_parked = False
        if not sequence.block_ids:
            self.withdraw(sequence)
            bisect.insort(self.waiting, sequence)

    def unpin_if_stuck(self) -> bool:
        """Drop all pins if the next sequence cannot run beside them, even alone. Return whether they were dropped."""
        if not (self.pool.pinned and self.waiting):
            return False
        head = self.waiting[0]
        in_the_way = self.pool.pinned.difference(self.admission.cached_blocks(head))
        if self.admission.num_blocks(head) + len(in_the_way) <= self.pool.num_blocks:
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
        if self.pool.num_free >= len(self.running):
            return True
        num_needed = sum(each.is_decoding and self._needs_block(each) for each in self.running)
        return self.pool.num_free >= num_needed

    def plan(self) -> StepPlan:
        """Choose the next step's rows. If there are any, the step is in flight until `end_step`."""
        plan = StepPlan()
        self._preempt_for_first_in_queue()
        can_admit = self._plan_decodes(plan)
        if can_admit:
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
        size = self._info.block_size
        count = min(count, sequence.max_len - length - 1)
        while len(sequence.block_ids) * size < length + count and self.pool.num_free > len(self.running):
            sequence.block_ids.append(self.pool.allocate())
        return min(count, len(sequence.block_ids) * size - length)

    def add_drafts(self, plan: StepPlan, drafts: dict[Sequence, list[int]]) -> None:
        """Lengthen these sequences' decode rows into verifications of their drafts."""
        for index, row in enumerate(plan.rows):
            if own := drafts.get(row.sequence):
                plan.rows[index] = replace(row, end=row.end + len(own), drafts=tuple(own))
                plan.num_draft_tokens += len(own)
                self.counters.drafts += 1
                self.counters.draft_tokens += len(own)

    def end_step(self) -> None:
        """Note that the oldest step in flight has stopped writing, and release the blocks that waited for that."""
        self.counters.steps += 1
        for block_ids in self._in_flight.popleft().released:
            self.pool.release(block_ids)

    def _publish(self, sequence: Sequence, indexes: range) -> None:
        for index in indexes:
            is_new = self.pool.publish(sequence.block_ids[index], sequence.block_hash(index))
            if is_new and self.pool.events is not None:
                self.pool.events.append(sequence.describe_block(index))

    def _prompt_blocks(self, sequence: Sequence) -> list[int]:
        return self.pool.match(map(sequence.block_hash, range(sequence.prompt_len // self._info.block_size)))

    def _check_room_to_pin(self, sequence: Sequence) -> None:
        num_others = len(self.pool.pinned.difference(self._prompt_blocks(sequence)))
        if num_others + sequence.prompt_len // self._info.block_size > self.pool.num_blocks // 2:
            raise InvalidRequestError("pinned prompts may take only half of the KV pool", "debug_config")

    def _can_park(self) -> bool:
        """A preemption may have freed a block that is still to be copied, and a link could overwrite it."""
        return not any(plan.block_copies for plan in self._in_flight)

    def _preempt_for_first_in_queue(self) -> None:
        """If only less urgent sequences keep the first waiting one out, use up a step of their grace, or let it in."""
        if not (self.waiting and self.admission.is_kept_out_by_less_urgent(self.waiting[0])):
            return
        head = self.waiting[0]
        if not self.admission.must_preempt_for(head):
            head.num_steps_kept_out += 1
            return
        while not self.admission.has_room(head, self.admission.cached_blocks(head)):
            self._preempt_least_urgent()

    def _needs_block(self, sequence: Sequence) -> bool:
        """Whether its next position lies beyond its blocks, or in one that it shares."""
        index = sequence.num_planned // self._info.block_size
        return index == len(sequence.block_ids) or self.pool.num_holders(sequence.block_ids[index]) > 1

    def _plan_decodes(self, plan: StepPlan) -> bool:
        """Give each decoding sequence its row. Return False if blocks ran out."""
        num_running = len(self.running)
        for sequence in self.running:  # Preemption shortens the list from its end.
            if len(plan.rows) == self._info.max_num_batched_tokens:
                break
            if not sequence.is_decoding or (sequence.grammar and sequence.awaits_mask()):
                continue
            if not self._needs_block(sequence) or self._make_last_block_writable(sequence, plan):
                plan.rows.append(next_decode_row(sequence))
        return len(self.running) == num_running

    def _make_last_block_writable(self, sequence: Sequence, plan: StepPlan) -> bool:
        """Find a block of its own for the sequence's next position. Return False if it was itself preempted."""
        blocks = sequence.block_ids
        index = sequence.num_planned // self._info.block_size
        while self._needs_block(sequence):
            if self.pool.num_free == 0:
                if self._preempt_least_urgent() is sequence:
                    return False
            elif index == len(blocks):
                blocks.append(self.pool.allocate())
            else:  # Choices share the prompt's partial block until they write to it.
                shared = blocks[index]
                blocks[index] = self.pool.allocate()
                plan.block_copies.append((shared, blocks[index]))
                self.pool.release([shared])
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
            if fits(sequence):
                row = next_prefill_row(sequence, budget)
                chunks.append(row)
                plan.rows.append(row)
                budget -= row.end - row.start

        def can_start(sequence: Sequence) -> bool:
            """Give the more urgent prefills their chunks, and say whether the step can still take this sequence."""
            while prefilling and prefilling[0] < sequence:
                add_chunk(prefilling.popleft())
            return self._can_park() if sequence.is_parked else fits(sequence)

        def start(sequence: Sequence, cached: list[int]) -> None:
            self._admit(sequence, cached)
            admitted.append(sequence)
            if not sequence.is_parked:
                add_chunk(sequence)

        admitted: list[Sequence] = []
        blocked = None
        queue = self.waiting if can_admit else []
        for sequence in itertools.takewhile(can_start, queue):
            cached = self.admission.cached_blocks(sequence)
            if self._awaits_prefix(sequence, len(cached), chunks):
                continue
            if not self.admission.has_room(sequence, cached):
                blocked = sequence
                break
            start(sequence, cached)
        if blocked is not None:
            for sequence, cached in self.admission.overtakers(blocked, is_idle=not (plan.rows or prefilling)):
                if not can_start(sequence):
                    break
                if not self._awaits_prefix(sequence, len(cached), chunks):
                    start(sequence, cached)
        for sequence in prefilling:
            add_chunk(sequence)
        for sequence in admitted:
            _discard(self.waiting, sequence)

    def _awaits_prefix(self, sequence: Sequence, index: int, prefills: list[Row]) -> bool:
        """Whether one of these rows will publish the first block that the sequence lacks, and would have to compute."""
        if sequence.is_parked or index >= self.admission.num_reusable_blocks(sequence):
            return False
        return any(
            row.start < (index + 1) * self._info.block_size <= row.end
            and row.sequence.block_hash(index) == sequence.block_hash(index)
            for row in prefills
        )

    def _admit(self, sequence: Sequence, cached: list[int]) -> None:
        """Give the sequence its blocks, and enter it among the running ones."""
        self.pool.share(cached)
        sequence.block_ids = array("i", cached)
        sequence.block_ids.extend(
            self.pool.allocate() for _ in range(self.admission.num_blocks(sequence) - len(cached))
        )
        sequence.num_computed = sequence.num_planned = len(cached) * self._info.block_size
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
        sequence = self.running.pop()
        self._release_blocks(sequence)
        bisect.insort(self.waiting, sequence)
        self.counters.preemptions += 1
        sequence.notify("preempted")
        return sequence

    def _release_blocks(self, sequence: Sequence) -> None:
        if self._in_flight:
            self._in_flight[-1].released.append(sequence.block_ids)
        else:
            self.pool.release(sequence.block_ids)
        sequence.block_ids = array("i")
        self._without_row.discard(sequence)
        sequence.draft_state = None
        sequence.num_computed = sequence.num_planned = 0


def _discard(ordered: list[Sequence], sequence: Sequence) -> None:
    index = bisect.bisect_left(ordered, sequence)
    if index < len(ordered) and ordered[index] is sequence:
        del ordered[index]
