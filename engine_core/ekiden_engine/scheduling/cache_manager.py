"""Gives sequences their blocks, and finds their prefixes in the cache. It never decides who runs."""

from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.pool import BlockPool
from ekiden_engine.cache.tail import NO_TAIL, Tail
from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.plan import Row, Snapshot, StepPlan
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_engine.scheduling.tails import Tails
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo


class Match(NamedTuple):
    """What the prefix cache has for a sequence."""

    block_ids: list[int]  # Of the main table, as far as there is a tail to go on from.
    num_in_main_table: int  # With those that lack a tail. An earlier prompt branched off after them.
    tail: Tail
    kept_ids: list[int]  # Those of the main table and the tail that the sequence would hold throughout its prefill.


class CacheManager:
    """Owns the pool. It keeps each sequence's main table itself, and has `tails` keep the rest, if there is any."""

    def __init__(self, info: EngineInfo, layout: CacheLayout, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self.layout = layout
        self.tails = Tails(info, layout, self.pool) if layout.has_tail else None
        # Told of the places at which a sequence has come to have full blocks, by computing them or in any other way.
        self.on_cached: Callable[[Sequence, range], None] = lambda sequence, places: None
        self._info = info
        self._size = info.block_size

    def num_blocks(self, sequence: Sequence, match: Match) -> int:
        """How many blocks it needs: those for the tokens that it has now, and none for those that it may generate."""
        start = len(match.block_ids) * self._size
        return self.layout.num_blocks(sequence.num_tokens, self._info.max_num_batched_tokens, start)

    def num_reusable_blocks(self, sequence: Sequence) -> int:
        """How many leading blocks the cache may serve: those before the first position whose logits are needed."""
        if not self._info.enable_prefix_caching:
            return 0
        unscored = sequence.unscored_positions
        first_needed = unscored.start if unscored else sequence.num_tokens - 1
        return first_needed // self._size

    def match(self, sequence: Sequence, num_blocks: int | None = None) -> Match:
        """What the cache serves of the sequence's reusable blocks, or of its first `num_blocks`."""
        if num_blocks is None:
            num_blocks = self.num_reusable_blocks(sequence)
        block_ids = self.pool.match(map(sequence.block_hash, range(num_blocks)))
        if self.tails is None:
            return Match(block_ids, len(block_ids), NO_TAIL, block_ids)
        num_matched, tail = self.tails.match(sequence, len(block_ids))
        matched = block_ids[:num_matched]
        kept_ids = [*matched, *self.tails.kept_of(sequence, num_matched * self._size, tail)]
        return Match(matched, len(block_ids), tail, kept_ids)

    def awaits_prefix(self, sequence: Sequence, match: Match, prefills: list[Row]) -> bool:
        """Whether these rows' sequences are about to cache more of it than it has matched."""
        lacking = range(len(match.block_ids), self.num_reusable_blocks(sequence))
        if sequence.is_parked or not lacking:
            return False
        for row in prefills:
            if self.layout.num_state_blocks:
                coming = [each // self._size - 1 for each in row.tail.resume_points if each > row.start]
            else:
                coming = [lacking.start] if row.start < (lacking.start + 1) * self._size <= row.end else []
            if any(each in lacking and row.sequence.block_hash(each) == sequence.block_hash(each) for each in coming):
                return True
        return False

    def admit(self, sequence: Sequence, match: Match, branch: int = 0) -> None:
        """Start the sequence from its match, with a main table for all of its tokens.

        `branch` is where it leaves the earlier prompts that are known beyond the pool.
        """
        self.pool.share(match.block_ids)
        sequence.num_computed = sequence.num_planned = len(match.block_ids) * self._size
        if self.tails is not None:
            self.tails.admit(sequence, match.tail, max(branch, match.num_in_main_table * self._size))
        sequence.block_ids = array("i", match.block_ids)
        sequence.block_ids += self.pool.allocate_many(ceil_div(sequence.num_tokens, self._size) - len(match.block_ids))
        self.on_cached(sequence, range(len(match.block_ids)))

    def adopt_tail(self, sequence: Sequence, earliest_state: int) -> None:
        """Take up the tail that a parked sequence has been sent, if the model has one."""
        if self.tails is not None:
            self.tails.adopt(sequence, earliest_state)
            self.on_cached(sequence, range(sequence.num_computed // self._size))

    def fork(self, leader: Sequence, forks: list[Sequence]) -> None:
        """Start each fork from the leader's blocks, which they share until they write to them."""
        if forks:
            self.pool.share(leader.held_block_ids, len(forks))
        for fork in forks:
            fork.num_computed = fork.num_planned = leader.num_computed
            fork.block_ids = leader.block_ids[:]
            fork.tail = NO_TAIL if self.tails is None else leader.tail.copy()

    def num_lacking(self, sequence: Sequence) -> int:
        """How many blocks `reserve` must take. A block that is shared lacks too, since it cannot be written."""
        blocks, index = sequence.block_ids, sequence.num_planned // self._size
        count = 1 if index == len(blocks) or self.pool.num_holders(blocks[index]) > 1 else 0
        return count if self.tails is None else count + self.tails.num_lacking(sequence)

    def reserve(self, sequence: Sequence, plan: StepPlan) -> None:
        """Give the sequence blocks of its own for its next row. Any copies that fill them go into the plan."""
        blocks, index = sequence.block_ids, sequence.num_planned // self._size
        if index == len(blocks):
            blocks.append(self.pool.allocate())
        elif self.pool.num_holders(blocks[index]) > 1:  # Choices share the prompt's partial block until now.
            blocks[index] = self.pool.unshare(blocks[index], plan.block_copies)
        if self.tails is not None:
            self.tails.reserve(sequence, plan)

    def reserve_spare(self, sequence: Sequence, length: int, num_to_leave: int) -> int:
        """Lengthen its tables towards `length` positions while other blocks are left, and return how many they hold."""
        per_place = 1 + self.layout.num_window_tables
        while len(sequence.block_ids) * self._size < length and self.pool.num_free >= per_place * (1 + num_to_leave):
            sequence.block_ids.append(self.pool.allocate())
            if self.tails is not None:
                self.tails.extend_windows(sequence, len(sequence.block_ids))
        return len(sequence.block_ids) * self._size

    def advance(self, sequence: Sequence, end: int, snapshots: Iterable[Snapshot] = ()) -> None:
        """Record that the sequence's blocks hold all before `end`: cache what is complete, and free what is behind."""
        start, size = sequence.num_computed, self._size
        if start // size < end // size and self._info.enable_prefix_caching:
            self._publish(sequence, range(start // size, end // size))
        if self.tails is not None:
            self.tails.advance(sequence, end, snapshots)
        if start < sequence.prompt_len <= end and sequence.request.pin_prompt and self._info.enable_prefix_caching:
            self.pool.pin(self._prompt_blocks(sequence))
        sequence.num_computed = end
        if sequence.num_planned < end:
            sequence.num_planned = end
        if start // size < end // size:
            self.on_cached(sequence, range(start // size, end // size))

    def take_blocks(self, sequence: Sequence) -> "array[int]":
        """Leave the sequence with no blocks, and return those that it had, which the caller must release."""
        block_ids = sequence.held_block_ids
        sequence.block_ids, sequence.tail = array("i"), NO_TAIL
        sequence.num_computed = sequence.num_planned = 0
        return block_ids

    def check_room_to_pin(self, sequence: Sequence) -> None:
        num_others = len(self.pool.pinned.difference(self._prompt_blocks(sequence)))
        num_own = sequence.prompt_len // self._size
        if num_others + num_own + self.layout.num_tail_blocks(num_own * self._size) > self.pool.num_blocks // 2:
            raise InvalidRequestError("pinned prompts may take only half of the KV pool", "debug_config")

    def _publish(self, sequence: Sequence, indexes: range) -> None:
        for index in indexes:
            is_new = self.pool.publish(sequence.block_ids[index], sequence.block_hash(index))
            if is_new and self.pool.events is not None:
                self.pool.events.append(sequence.describe_block(index))

    def _prompt_blocks(self, sequence: Sequence) -> list[int]:
        """What is cached of the prompt: its main table, and then the tails at its end, the last first."""
        block_ids = self.match(sequence, sequence.prompt_len // self._size).block_ids
        if self.tails is not None:
            for end in sorted(self.tails.prompt_ends(sequence), reverse=True):
                block_ids += self.match(sequence, end // self._size).tail.block_ids
        return list(dict.fromkeys(block_ids))
