"""One choice of a request: its tokens, how many of them have KV, and when it must stop."""

from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ekiden_engine.cache.pool import BlockHash, chain_hash, root_hash, short_hash
from ekiden_engine.scheduling.image_tiles import Tile, place_tiles
from ekiden_transport.kv.events import BlockStored
from ekiden_transport.protocol.messages import EngineInfo, FinishReason, Submit, TokenLogprobs
from ekiden_transport.protocol.validation import stop_token_ids

if TYPE_CHECKING:
    from ekiden_engine.grammar import GrammarState

Milestone = Literal["admitted", "computed", "preempted"]


class Sequence:
    def __init__(self, request: Submit, choice: int, arrival: int, info: EngineInfo) -> None:
        sampling = request.sampling
        self.request = request
        self.choice = choice
        self.rank = (request.priority, arrival, choice)  # Lower is more urgent.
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
        self.tiles: list[Tile] = []
        self.draft_state: Any = None  # The drafter's own. It is dropped with the blocks.

        self.num_computed = 0
        self.num_planned = 0  # The same, with the steps in flight.
        self.block_ids = array("i")  # So that a step's tables are joined without a look at each id.
        # The request's other choices, until this one has computed the prompt for them all.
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
        self._block_hashes: list[BlockHash] = []

    def __lt__(self, other: "Sequence") -> bool:
        return self.rank < other.rank

    @property
    def num_generated(self) -> int:
        return max(0, len(self.token_ids) - self.prompt_len)

    @property
    def is_decoding(self) -> bool:
        """Whether its next row is one generated token: its last, or one that a step in flight is about to draw."""
        if self.num_planned == (length := len(self.token_ids)):
            return not self.forks and length + 1 < self.max_len
        return self.prompt_len < length == self.num_planned + 1

    @property
    def is_prefilling(self) -> bool:
        return self.num_planned < len(self.token_ids) and not (self.is_decoding or self.is_parked)

    @property
    def unscored_positions(self) -> range:
        """The prompt positions whose logits are still needed, each to score the token after it."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_len - 1)

    @property
    def finish_reason(self) -> FinishReason | None:
        if (length := len(self.token_ids)) > self.prompt_len and self.token_ids[-1] in self.stop_token_ids:
            return "stop"
        return "length" if length >= self.max_len else None

    def awaits_mask(self) -> bool:
        if self.grammar is None or not self.grammar.is_slow:
            return False
        return self.num_planned == len(self.token_ids) or not self.grammar.prepare(self.token_ids[self.prompt_len :])

    def tiles_within(self, start: int, end: int) -> list[Tile]:
        return [tile for tile in self.tiles if start <= tile.positions[-1] and tile.positions[0] < end]

    def notify(self, milestone: Milestone) -> None:
        if self.watcher is not None:
            self.watcher(milestone)

    def lead(self, forks: list["Sequence"]) -> None:
        """Become the choice that computes the prompt."""
        self.token_ids = self.request.token_ids
        self.tiles = place_tiles(self.request, self._image_format)
        self.forks = forks
        if self.request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []

    def inherit(self, other: "Sequence") -> None:
        """Start from the tokens and blocks of another choice. The caller accounts for the blocks."""
        self.token_ids, self.tiles = other.token_ids.copy(), other.tiles
        self.num_computed = self.num_planned = other.num_computed
        self.block_ids = other.block_ids[:]
        self._block_hashes = other._block_hashes.copy()

    def describe_block(self, index: int) -> BlockStored:
        size, salt = self._block_size, self.request.cache_salt
        return BlockStored(
            [short_hash(self.block_hash(index))],
            short_hash(self.block_hash(index - 1)) if index else None,
            self.token_ids[index * size : (index + 1) * size],
            size,
            extra_keys=[[salt]] if salt and not index else None,
        )

    def block_hash(self, index: int) -> BlockHash:
        """The key of a full block: it covers the salt and every token up to the block's end."""
        hashes, size = self._block_hashes, self._block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else root_hash(self.request.cache_salt)
            start, end = len(hashes) * size, (len(hashes) + 1) * size
            images = b"".join(tile.key for tile in self.tiles_within(start, end)) if self.tiles else b""
            hashes.append(chain_hash(parent, self.token_ids[start:end], images))
        return hashes[index]
