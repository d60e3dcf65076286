"""Keeps the tails of sequences: their window tables and their recurrent states.

A prefix is of use only with the tail at its end. Blocks that have left a window stay cached, but are the first to be
evicted. A state is as large as thousands of tokens' KV, so it is copied into the cache only at resume points:

- the prompt's last full block, for the next turn of a chat or the same prompt again;
- where the prompt branches off from an earlier one, or from one that is waiting;
- now and then during a reply.

The windows before those points are not the first to be evicted.
"""

import bisect
from array import array
from collections.abc import Iterable

from msgspec.structs import replace

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.pool import BlockPool, CacheName, block_names
from ekiden_engine.cache.tail import Tail
from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.plan import Row, Snapshot, StepPlan
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo

# A chat template may end a prompt with this many tokens that the next turn drops, such as an empty thought.
_DROPPED_TOKENS = 4
_LEAST_BLOCKS_SAVED = 4  # For a branch to be worth a resume point.
REPLY_BLOCKS_PER_RESUME_POINT = 16
REPLY_BLOCKS_WITH_TIERS = 4  # After a failover, the next engine computes all that follows the last resume point.


class Tails:
    """The part of `CacheManager` for models that have windows or a state."""

    def __init__(self, info: EngineInfo, layout: CacheLayout, pool: BlockPool) -> None:
        self._layout = layout
        self._pool = pool
        self._size = info.block_size
        self._chunk = info.max_num_batched_tokens
        self._is_caching = info.enable_prefix_caching
        self._num_tables = layout.num_window_tables
        self._reply_stride = self._size * (REPLY_BLOCKS_WITH_TIERS if info.kv_tiers else REPLY_BLOCKS_PER_RESUME_POINT)

    def match(self, sequence: Sequence, num_blocks: int) -> tuple[int, Tail]:
        """The most of these leading blocks whose end has a cached tail, and that tail."""
        while num_blocks:
            state_ids = self._find_state(sequence, num_blocks * self._size)
            if state_ids is None:
                num_blocks -= 1
                continue
            places, window_ids = self._layout.window_blocks(num_blocks * self._size), array("i")
            for place in places:
                block_ids = self._pool.match(self._window_names(sequence, place))
                if len(block_ids) < self._num_tables:
                    num_blocks = place  # Every longer prefix has this place in its window.
                    break
                window_ids.extend(block_ids)
            else:
                return num_blocks, Tail(places.start, window_ids, state_ids, is_state_cached=bool(state_ids))
        return 0, Tail()

    def kept_of(self, sequence: Sequence, num_matched: int, matched: Tail) -> "array[int]":
        """The blocks of a matched tail that the sequence would still hold after its prefill."""
        if _awaits_tail(sequence, num_matched):
            return array("i")
        num_left_behind = self._layout.window_blocks(sequence.num_tokens).start - matched.first_window_block
        return matched.window_ids[max(0, num_left_behind) * self._num_tables :]

    def prompt_ends(self, sequence: Sequence) -> set[int]:
        """The resume points at the end of its prompt."""
        ends = (sequence.prompt_len - count for count in (0, 1, _DROPPED_TOKENS))
        return {end - end % self._size for end in ends if end >= self._size}

    def admit(self, sequence: Sequence, matched: Tail, branch: int) -> None:
        """Give the sequence its matched tail, or a blank one if a handoff will bring a later one."""
        pool, layout = self._pool, self._layout
        if _awaits_tail(sequence, sequence.num_computed):
            places = layout.window_blocks(sequence.handoff_end)
            tail = Tail(places.start, pool.allocate_many(len(places) * self._num_tables), is_awaited=True)
        else:
            tail = matched
            pool.share(tail.block_ids)
        if not tail.state_ids:
            tail.state_ids = pool.allocate_many(layout.num_state_blocks)
        sequence.tail = tail
        if self._is_caching:
            tail.resume_points = self.prompt_ends(sequence) | {sequence.num_computed}
            self._note_branch(sequence, branch)

    def note_branches(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        """Add a resume point wherever a waiting sequence leaves the part of this one that is still to come."""
        if not self._is_caching:
            return
        for other in waiting:
            if other is not sequence:
                self._note_branch(sequence, _count_shared_blocks(sequence, other, self._size) * self._size)

    def longest_chunk(self, sequence: Sequence) -> int:
        """How far the sequence's next row may go. A state reaches back only to the start of its last block."""
        start = sequence.num_planned
        if not self._layout.num_state_blocks:
            return self._chunk
        ends = (each + self._size for each in sequence.tail.resume_points if each > start)
        return min(ends, default=start + self._chunk) - start

    def num_lacking(self, sequence: Sequence) -> int:
        """How many blocks `reserve` must take."""
        tail, num_holders = sequence.tail, self._pool.num_holders
        count = len(tail.state_ids) if tail.state_ids and num_holders(tail.state_ids[0]) > 1 else 0
        if self._num_tables:
            count += len(self._shared_window_entries(sequence))
            count += max(0, self._num_places_needed(sequence) * self._num_tables - self._num_entries(tail))
        return count

    def reserve(self, sequence: Sequence, plan: StepPlan) -> None:
        """Make the tail the sequence's own, with windows that reach to the end of its next row."""
        tail, pool = sequence.tail, self._pool
        if self._num_tables:
            for entry in self._shared_window_entries(sequence):
                tail.window_ids[entry] = pool.unshare(tail.window_ids[entry], plan.block_copies)
            self.extend_windows(sequence, self._num_places_needed(sequence))
        if not tail.state_ids:
            return
        is_shared = pool.num_holders(tail.state_ids[0]) > 1
        if is_shared or (tail.is_state_cached and pool.num_free >= len(tail.state_ids)):
            shared, tail.state_ids = tail.state_ids, pool.allocate_many(len(tail.state_ids))
            plan.block_copies += zip(shared, tail.state_ids, strict=True)
            pool.release(shared)
        elif tail.is_state_cached:  # There is no room for both, so the cache loses its snapshot.
            pool.forget(tail.state_ids)
        tail.is_state_cached = False

    def extend_windows(self, sequence: Sequence, num_places: int) -> None:
        tail = sequence.tail
        tail.window_ids += self._pool.allocate_many(num_places * self._num_tables - self._num_entries(tail))

    def plan_snapshots(self, plan: StepPlan) -> None:
        """Have the step copy each state that reaches a resume point, where there is room."""
        num_blocks = self._layout.num_state_blocks
        if not (self._is_caching and num_blocks):
            return
        for index, row in enumerate(plan.rows):
            for position in self._resume_points_within(row):
                is_cached = position <= row.sequence.num_tokens and self._find_state(row.sequence, position)
                if not is_cached and self._pool.num_free >= num_blocks:
                    copy = self._pool.allocate_many(num_blocks)
                    row = plan.rows[index] = replace(row, snapshots=(*row.snapshots, Snapshot(position, copy)))
                    plan.snapshot_copies += zip(row.tail.state_ids, copy, strict=True)
                    plan.released.append(copy)  # If the commit has cached it by then, it stays.

    def advance(self, sequence: Sequence, end: int, snapshots: Iterable[Snapshot]) -> None:
        """Cache the snapshots and the window blocks before `end`, and release those that are out of sight."""
        if sequence.tail.is_awaited:
            return
        for snapshot in snapshots:
            if sequence.num_computed < snapshot.position <= end:
                self._publish_state(sequence, snapshot.position, snapshot.block_ids)
        if self._num_tables:
            self._publish_windows(sequence, range(sequence.num_computed // self._size, end // self._size))
            # One position's more is kept, since a lease ends before the last token.
            self._release_windows(sequence.tail, self._layout.window_blocks(max(0, end - 1)).start)

    def lend(self, sequence: Sequence, end: int) -> tuple["array[int]", int]:
        """The blocks of the tail at `end`, and the earliest position that its state serves.

        `end` is where the sequence stands, with no row in flight, or else the position of its last token.
        """
        tail, places = sequence.tail, self._layout.window_blocks(end)
        first, stop = ((each - tail.first_window_block) * self._num_tables for each in (places.start, places.stop))
        assert first >= 0, "the window has moved on"
        earliest = end if sequence.output_token_ids else end - end % self._size  # See `Row.settled`.
        return tail.window_ids[first:stop] + tail.state_ids, max(earliest, tail.earliest_state)

    def adopt(self, sequence: Sequence, earliest: int) -> None:
        """Take up the tail that a handoff has filled, and cache what of it ends on a full block."""
        tail, num_full = sequence.tail, sequence.num_computed // self._size
        tail.is_awaited, tail.earliest_state = False, earliest
        if self._num_tables:
            self._publish_windows(sequence, range(tail.first_window_block, num_full))
        if self._is_caching and tail.state_ids and num_full and earliest <= num_full * self._size:
            tail.is_state_cached = self._publish_state(sequence, num_full * self._size, tail.state_ids)

    def _note_branch(self, sequence: Sequence, position: int) -> None:
        if position - sequence.num_planned >= _LEAST_BLOCKS_SAVED * self._size:
            sequence.tail.resume_points.add(position)

    def _resume_points_within(self, row: Row) -> list[int]:
        """The resume points that the row passes, and that its state will still serve."""
        if row.is_decode:
            position = row.end - row.end % self._reply_stride
            return [position] if position > row.start else []
        return [each for each in row.tail.resume_points if row.start < each <= row.end <= each + self._size]

    def _num_entries(self, tail: Tail) -> int:
        """The length that `window_ids` would have if it started at place 0."""
        return tail.first_window_block * self._num_tables + len(tail.window_ids)

    def _num_places_needed(self, sequence: Sequence) -> int:
        start = sequence.num_planned
        return ceil_div(max(start + 1, min(sequence.num_tokens, start + self._chunk)), self._size)

    def _shared_window_entries(self, sequence: Sequence) -> range:
        """Where in `window_ids` the blocks of its next position are, if others hold them too."""
        tail = sequence.tail
        first = (sequence.num_planned // self._size - tail.first_window_block) * self._num_tables
        is_shared = first < len(tail.window_ids) and self._pool.num_holders(tail.window_ids[first]) > 1
        return range(first, first + self._num_tables * is_shared)

    def _publish_windows(self, sequence: Sequence, places: range) -> None:
        if not self._is_caching:
            return
        tail = sequence.tail
        for place in places:
            first = (place - tail.first_window_block) * self._num_tables
            for entry, name in enumerate(self._window_names(sequence, place), first):
                self._pool.publish(tail.window_ids[entry], name)

    def _release_windows(self, tail: Tail, first_kept: int) -> None:
        for place in range(tail.first_window_block, first_kept):
            block_ids = tail.window_ids[: self._num_tables]
            del tail.window_ids[: self._num_tables]
            tail.first_window_block = place + 1
            self._pool.release(block_ids)
            if not any(place in self._layout.window_blocks(each) for each in tail.resume_points):
                self._pool.evict_first(block_ids)

    def _publish_state(self, sequence: Sequence, position: int, state_ids: "array[int]") -> bool:
        """Return False if the cache has that snapshot already."""
        if self._find_state(sequence, position):
            return False
        names = list(self._state_names(sequence, position))
        self._pool.forget(self._pool.find_any(names))  # What an eviction has left of an earlier one.
        for block_id, name in zip(state_ids, names, strict=True):
            self._pool.publish(block_id, name)
        earlier = position - self._reply_stride
        if earlier > sequence.prompt_len:  # Only a reply's last resume point is likely to be used.
            self._pool.evict_first(self._find_state(sequence, earlier) or ())
        return True

    def _find_state(self, sequence: Sequence, position: int) -> "array[int] | None":
        """The blocks of the snapshot at a position, if all are cached."""
        if not self._layout.num_state_blocks:
            return array("i")
        block_ids = self._pool.match(self._state_names(sequence, position))
        return array("i", block_ids) if len(block_ids) == self._layout.num_state_blocks else None

    def _state_names(self, sequence: Sequence, position: int) -> Iterable[CacheName]:
        return block_names(sequence.block_hash(position // self._size - 1), "state", self._layout)

    def _window_names(self, sequence: Sequence, place: int) -> Iterable[CacheName]:
        return block_names(sequence.block_hash(place), "window", self._layout)


def _awaits_tail(sequence: Sequence, num_matched: int) -> bool:
    """Whether a handoff will bring the sequence a later tail than that at the end of its matched tokens."""
    return sequence.is_parked and num_matched < sequence.handoff_end


def _count_shared_blocks(sequence: Sequence, other: Sequence, size: int) -> int:
    """How many leading blocks `other` could take from the sequence, or 0 if no more than are planned already."""

    def differ(place: int) -> bool:
        return sequence.block_hash(place) != other.block_hash(place)

    places = range(sequence.num_planned // size, min(sequence.num_tokens, other.num_tokens - 1) // size)
    if not places or differ(places.start):
        return 0
    return places.start + bisect.bisect(places, False, key=differ)
