"""One choice of a request: its tokens, how many of them have KV, and when it must stop."""

from array import array
from collections.abc import Callable
from typing import Any, Literal

from ekiden_engine.cache.pool import short_hash
from ekiden_engine.grammar import GrammarState
from ekiden_engine.scheduling.image_tiles import ImageTile, place_image_tiles
from ekiden_transport.kv.events import BlockStored
from ekiden_transport.protocol.cache_key import BlockHash, CacheKey
from ekiden_transport.protocol.messages import EngineInfo, FinishReason, Submit, TokenLogprobs
from ekiden_transport.protocol.validation import stop_token_ids

Milestone = Literal["admitted", "chunk computed", "preempted"]


class Sequence:
    """What the scheduler schedules: one choice of a request, with its tokens and its KV blocks.

    A request's choices share one prefill. One of them, the leader, computes the prompt. The others are its forks, and
    have no tokens or blocks until it has.
    """

    def __init__(self, request: Submit, choice: int, arrival: int, info: EngineInfo) -> None:
        sampling = request.sampling
        self.request = request
        self.choice = choice
        self.urgency = (request.priority, arrival, choice)  # Sorting by this puts the most urgent first.
        self.prompt_len = len(request.prompt_token_ids)
        self.token_ids: list[int] = []  # Empty while this is a fork, so that n does not multiply a waiting prompt.
        self.stop_token_ids = stop_token_ids(sampling, info)
        self.edits_logits = bool(
            sampling.logit_bias
            or sampling.min_tokens
            or sampling.bad_words_token_ids
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self.max_len = info.max_sequence_len
        if sampling.max_tokens is not None:
            self.max_len = min(self.max_len, self.prompt_len + sampling.max_tokens)

        self.grammar: GrammarState | None = None
        self.image_tiles: list[ImageTile] = []
        self.draft_state: Any = None  # The drafter's own. It is dropped with the blocks.

        self.num_computed = 0  # How many positions have KV.
        self.num_planned = 0  # The same, with the steps in flight. Drafts do not count.
        self.block_ids = array("i")  # So that a step's tables are joined without a look at each id.
        self.forks: list[Sequence] = []
        self.is_finished = False
        # For handoffs. A parked sequence takes its turn for blocks, and then waits for their KV instead of running.
        self.is_parked = False
        self.is_silent = False  # It computes for another engine, so its end is not an output.
        self.watcher: Callable[[Milestone], None] | None = None
        # These are reported with the first output.
        self.kv_ticket: str | None = None
        self.num_cached_tokens: int | None = None
        self.prompt_logprobs: list[TokenLogprobs] | None = None

        self._block_size = info.block_size
        self._image_format = info.image_format
        self._cache_key = CacheKey.of(request)
        self._block_hashes: list[BlockHash] = []

    def __lt__(self, other: "Sequence") -> bool:
        return self.urgency < other.urgency

    @property
    def num_generated(self) -> int:
        return max(0, len(self.token_ids) - self.prompt_len)

    @property
    def output_token_ids(self) -> list[int]:
        """A copy of the tokens after the prompt."""
        return self.token_ids[self.prompt_len :]

    @property
    def is_decoding(self) -> bool:
        """Whether its next row is one generated token: its last, or one that a step in flight is about to draw."""
        length = len(self.token_ids)
        if self.num_planned == length:  # The token is in flight.
            return not self.forks and length + 1 < self.max_len
        return length > self.prompt_len and self.num_planned == length - 1

    @property
    def is_prefilling(self) -> bool:
        """Whether its next row is a chunk: of its prompt, or of what it had generated before it lost its blocks."""
        return self.num_planned < len(self.token_ids) and not (self.is_decoding or self.is_parked)

    @property
    def unscored_positions(self) -> range:
        """The prompt positions whose logits are still needed, each to score the token after it."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_len - 1)

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why it must end with the tokens that it has now, if it must."""
        length = len(self.token_ids)
        if length > self.prompt_len and self.token_ids[-1] in self.stop_token_ids:
            return "stop"
        return "length" if length >= self.max_len else None

    def awaits_mask(self) -> bool:
        """Whether it must sit this step out, while a slow grammar's mask is computed on another thread."""
        if self.grammar is None or not self.grammar.is_slow:
            return False
        if self.num_planned == len(self.token_ids):  # The mask follows a token that is still in flight.
            return True
        return not self.grammar.prepare(self.output_token_ids)

    def image_tiles_within(self, start: int, end: int) -> list[ImageTile]:
        """The tiles that reach into positions [start, end)."""
        return [tile for tile in self.image_tiles if start <= tile.positions[-1] and tile.positions[0] < end]

    def notify(self, milestone: Milestone) -> None:
        """Tell the handoff that is watching the sequence, if one is."""
        if self.watcher is not None:
            self.watcher(milestone)

    def lead(self, forks: list["Sequence"]) -> None:
        """Become the choice that computes the prompt."""
        self.token_ids = self.request.token_ids
        self.image_tiles = place_image_tiles(self.request, self._image_format)
        self.forks = forks
        if self.request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []

    def inherit(self, leader: "Sequence") -> None:
        """Start from the tokens and blocks of the leader. The caller accounts for the blocks."""
        self.token_ids = leader.token_ids.copy()
        self.image_tiles = leader.image_tiles
        self.num_computed = self.num_planned = leader.num_computed
        self.block_ids = leader.block_ids[:]
        self._block_hashes = leader._block_hashes.copy()

    def describe_block(self, index: int) -> BlockStored:
        """The KV event that announces a full block."""
        size = self._block_size
        is_first = index == 0
        labels = list(self._cache_key.labels)
        return BlockStored(
            block_hashes=[short_hash(self.block_hash(index))],
            parent_block_hash=None if is_first else short_hash(self.block_hash(index - 1)),
            token_ids=self.token_ids[index * size : (index + 1) * size],
            block_size=size,
            extra_keys=[labels] if is_first and labels else None,
        )

    def block_hash(self, index: int) -> BlockHash:
        """The name of a full block in the prefix cache. It covers every token up to the block's end."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self._block_size
            end = start + self._block_size
            parent = hashes[-1] if hashes else None
            tile_keys = [tile.key for tile in self.image_tiles_within(start, end)] if self.image_tiles else ()
            hashes.append(self._cache_key.block_hash(parent, self.token_ids[start:end], tile_keys))
        return hashes[index]
