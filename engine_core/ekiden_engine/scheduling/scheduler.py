"""Continuous batching: `plan` chooses a step's rows, and `commit` turns their results into outputs.

Every decision follows one order, `Sequence.rank`. A sequence is only ever preempted for a more urgent one, and no
sequence outgrows the pool, so the most urgent one always advances, once any handoffs have let go of their blocks.

Sequences may be added, aborted and unparked between `plan` and `commit`. A second step may be planned before the
first is committed, if `can_plan_ahead` says so.
"""

import bisect
import itertools
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import asdict

from msgspec.structs import replace

from ekiden_engine.cache.pool import BlockPool
from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.counters import Counters
from ekiden_engine.scheduling.plan import Row, RowResult, StepPlan, next_decode_row, next_prefill_row
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import (
    EngineInfo,
    EngineMetrics,
    Failure,
    Outputs,
    Submit,
    TokenLogprobs,
    TokenOutput,
)


class Scheduler:
    def __init__(self, info: EngineInfo, on_add: Callable[[str], None], on_end: Callable[[str], None]) -> None:
        """The two callbacks are given a request's id."""
        self.pool = BlockPool(info.kv_tokens // info.block_size)
        self.running: list[Sequence] = []  # Those that hold blocks. Both lists are sorted by rank.
        self.waiting: list[Sequence] = []
        self.requests: dict[str, dict[int, Sequence]] = {}  # The unfinished choices, by request id.
        self._info = info
        self._on_add, self._on_end = on_add, on_end
        self._arrivals = itertools.count()
        self._counters = Counters()
        self._in_flight: deque[StepPlan] = deque()

    def add(self, request: Submit) -> Sequence:
        """Return the choice that will compute the prompt."""
        arrival = next(self._arrivals)
        choices = [Sequence(request, choice, arrival, self._info) for choice in range(request.sampling.n)]
        choices[0].lead(choices[1:])
        if request.pin_prompt:
            self._check_room_to_pin(choices[0])
        self.requests[request.request_id] = dict(enumerate(choices))
        self._on_add(request.request_id)
        bisect.insort(self.waiting, choices[0])
        return choices[0]

    def abort(self, request_id: str, choice: int | None = None) -> list[TokenOutput]:
        """End one choice or all, and return their last outputs."""
        sequences = [each for each in self.requests.get(request_id, {}).values() if choice in (None, each.choice)]
        for sequence in reversed(sequences):  # Forks first, so that none takes over only to be aborted.
            self._finish(sequence)
        return [TokenOutput(request_id, sequence.choice, [], finish_reason="abort") for sequence in sequences]

    def admit_parked(self) -> None:
        """These need no share of a step, so they can be admitted at any time."""
        if any(plan.block_copies for plan in self._in_flight):
            return  # A preemption may have freed a block that is still to be copied, and a link could overwrite it.
        while self.waiting and (head := self.waiting[0]).is_parked:
            if not self._has_room(head, cached := self._cached_blocks(head)):
                return
            self._admit(self.waiting.pop(0), cached)

    def advance(self, sequence: Sequence, end: int) -> None:
        """Record that the KV before `end` is in the sequence's blocks, whichever engine computed it."""
        first, last = sequence.num_computed // self._info.block_size, end // self._info.block_size
        if (first < last or sequence.request.pin_prompt) and self._info.enable_prefix_caching:
            for index in range(first, last):
                is_new = self.pool.publish(sequence.block_ids[index], sequence.block_hash(index))
                if is_new and self.pool.events is not None:
                    self.pool.events.append(sequence.describe_block(index))
            if sequence.request.pin_prompt and sequence.num_computed < sequence.prompt_len <= end:
                self.pool.pin(self._prompt_blocks(sequence))
        sequence.num_computed = end
        if sequence.num_planned < end:
            sequence.num_planned = end

    def withdraw(self, sequence: Sequence) -> None:
        """Take a sequence out of the queues, and release its blocks. `unpark` can put it back."""
        _discard(self.running if sequence.block_ids else self.waiting, sequence)
        self._release_blocks(sequence)

    def unpark(self, sequence: Sequence) -> None:
        sequence.is_parked = False
        if not sequence.block_ids:
            self.withdraw(sequence)
            bisect.insort(self.waiting, sequence)

    def unpin_if_stuck(self) -> bool:
        """Pins give way to a sequence that cannot run beside them, even alone. Return whether they did."""
        if not (self.pool.pinned and self.waiting):
            return False
        in_the_way = self.pool.pinned.difference(self._cached_blocks(self.waiting[0]))
        if is_stuck := self._num_blocks(self.waiting[0]) + len(in_the_way) > self.pool.num_blocks:
            self.pool.unpin_all()
        return is_stuck

    def reset(self) -> None:
        self.pool.clear_cache()
        self._counters = Counters()

    def metrics(self) -> EngineMetrics:
        return EngineMetrics(
            running=_count_choices(self.running),
            waiting=_count_choices(self.waiting),
            held_blocks=self.pool.num_held,
            pinned_blocks=len(self.pool.pinned),
            total_blocks=self.pool.num_blocks,
            **asdict(self._counters),
        )

    def can_plan_ahead(self) -> bool:
        """Not if the plan might preempt, because a step in flight keeps its blocks."""
        if any(plan.has_drafts for plan in self._in_flight):
            return False
        if self.waiting and self._is_blocked_by_lower_priority(self.waiting[0]):
            return False
        num_free = self.pool.num_free
        return num_free >= len(self.running) or num_free >= sum(
            each.is_decoding and self._needs_block(each) for each in self.running
        )

    def plan(self) -> StepPlan:
        plan = StepPlan()
        self._yield_to_higher_priority()
        if can_admit := self._plan_decodes(plan):
            self.admit_parked()
        self._plan_prefills(plan, can_admit)
        if plan.rows:
            self._in_flight.append(plan)
        return plan

    def make_room_for_drafts(self, sequence: Sequence, count: int) -> int:
        """Return for how many there is room. Guesses are not worth a preemption."""
        count, size = min(count, sequence.max_len - len(sequence.token_ids) - 1), self._info.block_size
        blocks = sequence.block_ids
        while len(blocks) * size < len(sequence.token_ids) + count and self.pool.num_free > len(self.running):
            blocks.append(self.pool.allocate())
        return min(count, len(blocks) * size - len(sequence.token_ids))

    def add_drafts(self, plan: StepPlan, drafts: dict[Sequence, list[int]]) -> None:
        """Each drafted token is one more decode row, which counts only if the row before it draws that token."""
        rows = []
        for row in plan.rows:
            rows.append(row)
            for count in range(1, 1 + len(own := drafts.get(row.sequence, []))):
                rows.append(replace(row, start=row.start + count, end=row.end + count, drafts=tuple(own[:count])))
        self._counters.drafts += sum(map(bool, drafts.values()))
        self._counters.draft_tokens += len(rows) - len(plan.rows)
        plan.rows, plan.has_drafts = rows, len(rows) > len(plan.rows)

    def commit(self, plan: StepPlan, results: list[RowResult]) -> Outputs:
        outputs = Outputs()
        self._counters.steps += 1
        for block_ids in self._in_flight.popleft().released:
            self.pool.release(block_ids)
        for row, result in zip(plan.rows, results, strict=True):
            if row.sequence.is_finished:  # It was aborted during the step, or another of its choices failed.
                continue
            if row.drafts:
                if (len(row.sequence.token_ids), row.sequence.token_ids[-1]) != (row.end, row.drafts[-1]):
                    continue  # The model chose otherwise, so the row computed nothing of use.
                self._counters.count_accepted(len(row.drafts) - 1)
            if result.error is None:
                outputs.tokens.extend(self._commit_row(row, result))
            else:
                self.abort(request_id := row.sequence.request.request_id)
                outputs.failures.append(Failure.from_error(request_id, result.error))
        return outputs

    def _prompt_blocks(self, sequence: Sequence) -> list[int]:
        return self.pool.match(map(sequence.block_hash, range(sequence.prompt_len // self._info.block_size)))

    def _check_room_to_pin(self, sequence: Sequence) -> None:
        num_others = len(self.pool.pinned.difference(self._prompt_blocks(sequence)))
        if num_others + sequence.prompt_len // self._info.block_size > self.pool.num_blocks // 2:
            raise InvalidRequestError("pinned prompts may take only half of the KV pool", "debug_config")

    def _yield_to_higher_priority(self) -> None:
        """Preempt for the first waiting sequence, if that lets it in at the cost of lower priorities alone."""
        if not self.waiting:
            return
        head = self.waiting[0]
        while self._is_blocked_by_lower_priority(head):
            kept = [each for each in self.running if each.request.priority <= head.request.priority]
            kept_blocks = {block_id for each in kept for block_id in each.block_ids}
            num_needed = self._num_blocks(head) - len(kept_blocks.intersection(self._cached_blocks(head)))
            if len(kept_blocks) + num_needed > self.pool.num_blocks or not self._has_slots([*kept, head]):
                return
            self._preempt_least_urgent()

    def _is_blocked_by_lower_priority(self, head: Sequence) -> bool:
        is_outranked = bool(self.running) and self.running[-1].request.priority > head.request.priority
        return is_outranked and not self._has_room(head, self._cached_blocks(head))

    def _needs_block(self, sequence: Sequence) -> bool:
        blocks, index = sequence.block_ids, sequence.num_planned // self._info.block_size
        return index == len(blocks) or self.pool.num_holders(blocks[index]) > 1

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
        """Return False if the sequence itself had to be preempted."""
        blocks, index = sequence.block_ids, sequence.num_planned // self._info.block_size
        while self._needs_block(sequence):
            if self.pool.num_free == 0:
                if self._preempt_least_urgent() is sequence:
                    return False
            elif index == len(blocks):
                blocks.append(self.pool.allocate())
            else:  # Choices share the prompt's partial block until they write to it.
                shared, blocks[index] = blocks[index], self.pool.allocate()
                plan.block_copies.append((shared, blocks[index]))
                self.pool.release([shared])
        return True

    def _plan_prefills(self, plan: StepPlan, can_admit: bool) -> None:
        budget = self._info.max_num_batched_tokens - len(plan.rows)
        all_decode = len(plan.rows) == len(self.running)
        unfinished = deque(() if all_decode else (each for each in self.running if each.is_prefilling))
        prefills: list[Row] = []
        ahead = [row for each in self._in_flight for row in each.rows if not row.is_decode]

        def add_row(sequence: Sequence) -> None:
            nonlocal budget
            if budget >= (len(sequence.token_ids) if self._info.needs_whole_prompts else 1):
                prefills.append(row := next_prefill_row(sequence, budget))
                budget -= row.end - row.start

        admitted = []
        for sequence in self.waiting if can_admit else ():
            while unfinished and unfinished[0] < sequence:
                add_row(unfinished.popleft())
            if budget < (len(sequence.token_ids) if self._info.needs_whole_prompts else 1) or sequence.is_parked:
                break
            cached = self._cached_blocks(sequence)
            if self._awaits_prefix(sequence, len(cached), ahead + prefills):
                continue
            if not self._has_room(sequence, cached):
                break  # Nothing overtakes it, or a long prompt could starve.
            self._admit(sequence, cached)
            admitted.append(sequence)
            add_row(sequence)
        for sequence in unfinished:
            add_row(sequence)
        for sequence in admitted:
            _discard(self.waiting, sequence)
        plan.rows += prefills

    def _num_blocks(self, sequence: Sequence) -> int:
        return ceil_div(len(sequence.token_ids), self._info.block_size)

    def _num_reusable_blocks(self, sequence: Sequence) -> int:
        """A position whose logits are needed must be computed, so the cache can serve only what comes before."""
        if not self._info.enable_prefix_caching:
            return 0
        unscored = sequence.unscored_positions
        return (unscored.start if unscored else len(sequence.token_ids) - 1) // self._info.block_size

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        return self.pool.match(map(sequence.block_hash, range(self._num_reusable_blocks(sequence))))

    def _awaits_prefix(self, sequence: Sequence, index: int, prefills: list[Row]) -> bool:
        """Whether one of these rows will publish the first block that the sequence lacks."""
        return index < self._num_reusable_blocks(sequence) and any(
            row.start < (index + 1) * self._info.block_size <= row.end
            and row.sequence.block_hash(index) == sequence.block_hash(index)
            for row in prefills
        )

    def _has_slots(self, sequences: list[Sequence]) -> bool:
        return _count_choices(sequences) <= self._info.max_num_seqs

    def _has_room(self, sequence: Sequence, cached: list[int]) -> bool:
        already_held = sum(self.pool.num_holders(block_id) > 0 for block_id in cached)
        has_blocks = self._num_blocks(sequence) - already_held <= self.pool.num_free
        return has_blocks and self._has_slots([*self.running, sequence])

    def _admit(self, sequence: Sequence, cached: list[int]) -> None:
        """Take blocks for the tokens that the sequence has now, and none for those that it may generate."""
        self.pool.share(cached)
        sequence.block_ids = array("i", cached)
        sequence.block_ids.extend(self.pool.allocate() for _ in range(self._num_blocks(sequence) - len(cached)))
        sequence.num_computed = sequence.num_planned = len(cached) * self._info.block_size
        bisect.insort(self.running, sequence)
        if sequence.num_generated == 0 and sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
            if self._info.enable_prefix_caching:
                self._counters.prefix_cache_queries += sequence.prompt_len
                self._counters.prefix_cache_hits += sequence.num_computed
        sequence.notify("admitted")

    def _preempt_least_urgent(self) -> Sequence:
        sequence = self.running.pop()
        self._release_blocks(sequence)
        bisect.insort(self.waiting, sequence)
        self._counters.preemptions += 1
        sequence.notify("preempted")
        return sequence

    def _release_blocks(self, sequence: Sequence) -> None:
        if self._in_flight:
            self._in_flight[-1].released.append(sequence.block_ids)
        else:
            self.pool.release(sequence.block_ids)
        sequence.block_ids, sequence.draft_state = array("i"), None
        sequence.num_computed = sequence.num_planned = 0

    def _commit_row(self, row: Row, result: RowResult) -> list[TokenOutput]:
        sequence = row.sequence
        if not row.is_decode:
            self._counters.prefill_tokens += row.end - row.start
        self.advance(sequence, row.end)
        sequence.notify("computed")
        if sequence.prompt_logprobs is not None:
            sequence.prompt_logprobs += result.prompt_logprobs
        if row.end < len(sequence.token_ids):
            return []
        if row.is_decode and len(row.choices) == 1:
            return [self._extend(sequence, result.token_ids, result.logprobs, result)]

        choices, sequence.forks = [sequence, *sequence.forks], []
        for fork in choices[1:]:
            fork.inherit(sequence)
            self.pool.share(fork.block_ids)
            bisect.insort(self.running, fork)
        outputs = []
        for each in choices:
            own = slice(index := bisect.bisect_left(row.choices, each.choice), index + 1)  # Empty if max_tokens is 0.
            outputs.append(self._extend(each, result.token_ids[own], result.logprobs[own], result))
        return [] if sequence.is_silent else outputs

    def _extend(
        self, sequence: Sequence, token_ids: list[int], logprobs: list[TokenLogprobs], result: RowResult
    ) -> TokenOutput:
        sequence.token_ids += token_ids
        self._counters.generation_tokens += len(token_ids)
        output = TokenOutput(
            sequence.request.request_id,
            sequence.choice,
            token_ids,
            logprobs or None,
            sequence.finish_reason,
            sequence.prompt_logprobs,
            sequence.num_cached_tokens or 0,
            sequence.kv_ticket,
            result.embedding,
        )
        sequence.prompt_logprobs = sequence.num_cached_tokens = sequence.kv_ticket = None
        if output.finish_reason is not None:
            self._finish(sequence)
        return output

    def _finish(self, sequence: Sequence) -> None:
        choices = self.requests[sequence.request.request_id]
        del choices[sequence.choice]
        sequence.is_finished = True
        if not choices:
            del self.requests[sequence.request.request_id]
            self._on_end(sequence.request.request_id)
        if not sequence.token_ids:
            next(iter(choices.values())).forks.remove(sequence)
            return
        self.withdraw(sequence)
        if sequence.forks:
            sequence.forks[0].lead(sequence.forks[1:])
            bisect.insort(self.waiting, sequence.forks[0])


def _count_choices(sequences: list[Sequence]) -> int:
    return sum(1 + len(sequence.forks) for sequence in sequences)


def _discard(ordered: list[Sequence], sequence: Sequence) -> None:
    index = bisect.bisect_left(ordered, sequence)
    if ordered[index : index + 1] == [sequence]:
        del ordered[index]
