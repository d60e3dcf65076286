"""Whether a waiting sequence fits beside the running ones, and who may go first when it does not.

A sequence that does not fit may be overtaken by less urgent ones that do, but they only borrow the room. Once it would
fit without them, no more are let in, and those that have not ended within `GRACE_STEPS` are preempted for it. So it
blocks nobody while it waits for more urgent ones, and waits only that long for the others.

Room is blocks, a slot for each choice, and one for the sequence's adapter. Running sequences never have more than
`max_loras` adapters between them.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ekiden_engine.scheduling.cache_manager import CacheManager, Match
from ekiden_engine.scheduling.plan import StepPlan
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo

GRACE_STEPS = 64  # Most overtakers end, or other room comes free, and no prefill is wasted.
# A step looks at only so much of a long queue, and the next goes on from there.
_LOOKS_PER_STEP = 64
_CACHED_BLOCKS_PER_LOOK = 32  # To match this many costs as much as another look.
_STEPS_TO_SPARE_FOR = 256


class Admission:
    """Answers the scheduler's questions about room. It reads the scheduler's state, and changes none of it."""

    def __init__(
        self,
        info: EngineInfo,
        cache: CacheManager,
        running: list[Sequence],
        waiting: list[Sequence],
        in_flight: Iterable[StepPlan],
    ) -> None:
        self._info = info
        self._cache = cache
        self._pool = cache.pool
        self._running = running
        self._waiting = waiting
        self._in_flight = in_flight
        self._next_to_look_at: tuple[int, ...] = ()  # An urgency. The empty one comes before all others.

    def has_room(self, sequence: Sequence, cached: Match) -> bool:
        """Whether there are blocks for it, a slot for each of its choices, and one for its adapter."""
        return self._num_lacking_blocks(sequence, cached) <= 0 and self._has_slots(sequence, self._running)

    def is_kept_out_by_less_urgent(self, sequence: Sequence) -> bool:
        """Whether it has no room, but would once the less urgent sequences and the step in flight had let go."""
        place = bisect.bisect(self._running, sequence)
        yielding = [each.held_block_ids for each in self._running[place:]]
        yielding += [block_ids for plan in self._in_flight for block_ids in plan.released]
        if not (yielding and self._has_slots(sequence, self._running[:place])):
            return False
        cached = self._cache.match(sequence)
        num_lacking = self._num_lacking_blocks(sequence, cached)
        if num_lacking <= 0:
            return not self._has_slots(sequence, self._running)
        if num_lacking > sum(map(len, yielding)):
            return False
        # A block comes free only if they are all of its holders. One that the sequence would share is no gain.
        holders = Counter(itertools.chain.from_iterable(yielding))
        unshared = holders.keys() - cached.kept_ids
        return num_lacking <= sum(holders[block_id] == self._pool.num_holders(block_id) for block_id in unshared)

    def must_preempt_for(self, sequence: Sequence) -> bool:
        """Whether less urgent sequences keep it out, and must now give way. Those of a lower priority get no grace."""
        if not self.is_kept_out_by_less_urgent(sequence):
            return False
        return (
            sequence.num_steps_kept_out >= GRACE_STEPS
            or all(each.is_parked for each in self._running)  # There are then no steps to wait for.
            or self.next_to_give_way(sequence).request.priority > sequence.request.priority
        )

    def next_to_give_way(self, sequence: Sequence) -> Sequence:
        """The one to preempt for it. If it lacks a slot for its adapter, that is one with the least urgent adapter."""
        if self._has_adapter_slot(sequence, self._running):
            return self._running[-1]
        # A dict keeps each key where it first came, with its last value.
        last_by_adapter = {each.request.adapter: each for each in self._running if each.request.adapter is not None}
        return next(reversed(last_by_adapter.values()))

    def only_overtakers_can_run(self) -> bool:
        """Whether the engine would be idle but for sequences that are less urgent than the first that waits.

        It is then pins or handoffs that keep that one out.
        """
        first_to_run = next((each for each in self._running if not each.is_parked), None) if self._waiting else None
        if first_to_run is None or first_to_run < self._waiting[0]:
            return False
        head = self._waiting[0]
        return not (self.has_room(head, self._cache.match(head)) or self.is_kept_out_by_less_urgent(head))

    def overtakers(self, blocked: Sequence, is_idle: bool) -> Iterator[tuple[Sequence, Match]]:
        """Yield sequences that wait behind `blocked` and may go first, each with its match.

        The caller may admit each before it takes the next. An idle engine has the time to look at the whole queue.
        """
        num_free_slots = self._info.max_num_seqs - count_choices(self._running)
        if num_free_slots == 0:
            return
        # Once its turn has come, it may be passed only while it awaits an adapter's slot, by those that need none.
        is_due = self.is_kept_out_by_less_urgent(blocked)
        if is_due and self._has_adapter_slot(blocked, self._running):
            return
        start = bisect.bisect(self._waiting, blocked)
        if not is_idle:
            start = bisect.bisect_left(self._waiting, self._next_to_look_at, start, key=lambda each: each.urgency)
        self._next_to_look_at = ()
        num_looks = 0
        for index in range(start, len(self._waiting)):
            sequence = self._waiting[index]
            if num_looks >= _LOOKS_PER_STEP and not is_idle:
                self._next_to_look_at = sequence.urgency
                return
            num_looks += 1
            if len(sequence.forks) >= num_free_slots or (is_due and sequence.request.adapter is not None):
                continue
            cached = self._cache.match(sequence)
            num_looks += cached.num_in_main_table // _CACHED_BLOCKS_PER_LOOK
            has_blocks = self._num_lacking_blocks(sequence, cached) + self._num_blocks_to_spare(sequence) <= 0
            if has_blocks and self._has_slots(sequence, self._running):
                yield sequence, cached

    def _num_blocks_to_spare(self, overtaker: Sequence) -> int:
        """Room for all to grow while it runs. It would be the first to be preempted, and its prefill then wasted."""
        num_steps = min(overtaker.max_len - overtaker.num_tokens, _STEPS_TO_SPARE_FOR)
        return num_steps * (len(self._running) + 1 + len(overtaker.forks)) // self._info.block_size

    def _num_lacking_blocks(self, sequence: Sequence, cached: Match) -> int:
        """Negative if free blocks would be left over."""
        already_held = sum(self._pool.num_holders(block_id) > 0 for block_id in cached.kept_ids)
        return self._cache.num_blocks(sequence, cached) - already_held - self._pool.num_free

    def _has_slots(self, sequence: Sequence, beside: list[Sequence]) -> bool:
        max_num_seqs = self._info.max_num_seqs
        choices_fit = len(beside) < max_num_seqs and count_choices([*beside, sequence]) <= max_num_seqs
        return choices_fit and self._has_adapter_slot(sequence, beside)

    def _has_adapter_slot(self, sequence: Sequence, beside: list[Sequence]) -> bool:
        own = sequence.request.adapter
        return own is None or len({each.request.adapter for each in beside} - {None, own}) < self._info.max_loras


def count_choices(sequences: list[Sequence]) -> int:
    """How many choices these are, with their forks."""
    return len(sequences) + sum(len(sequence.forks) for sequence in sequences if sequence.forks)
