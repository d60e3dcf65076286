"""One choice of a request: its tokens, how many of them have KV, and when it must stop."""

from array import array
from collections.abc import Callable
from typing import Any, Literal

from ekiden_engine.cache.pool import short_hash
from ekiden_engine.cache.tail import NO_TAIL
from ekiden_engine.grammar import GrammarState
from ekiden_engine.scheduling.held_request import HeldRequest
from ekiden_engine.scheduling.image_tiles import ImageTile, tiles_within
from ekiden_transport.kv.events import BlockStored
from ekiden_transport.protocol.cache_key import BlockHash
from ekiden_transport.protocol.messages import EngineInfo, FinishReason, TokenLogprobs

Milestone = Literal["admitted", "chunk computed", "preempted"]


class Sequence:
    """What the scheduler schedules: one choice of a request, with its tokens and its KV blocks.

    A request's choices share one prompt and one prefill. One of them, the leader, computes it. The others are its
    forks, and have no blocks until it has.
    """

    # Each step reads these many times, and without slots, Python is slower with more than 30 attributes.
    __slots__ = (
        "_block_size", "_later_block_hashes", "block_ids", "choice", "draft_state", "edits_logits", "forks",
        "grammar", "handoff_end", "image_tiles", "is_finished", "is_parked", "is_silent", "kv_ticket",
        "max_len", "num_cached_tokens", "num_computed", "num_planned", "num_scored", "num_spoiled_states",
        "num_steps_kept_out", "num_tokens", "output_token_ids", "penalty_state", "prompt_len",
        "prompt_logprobs", "request", "stop_token_ids", "tail", "tier_state", "urgency", "watcher",
    )  # fmt: skip

    def __init__(self, request: HeldRequest, choice: int, arrival: int, info: EngineInfo) -> None:
        sampling = request.sampling
        self.request = request
        self.choice = choice
        self.urgency = (request.priority, arrival, choice)  # Sorting by this puts the most urgent first.
        self.prompt_len = len(request.prompt_token_ids)
        self.output_token_ids = list(request.output_token_ids)
        self.num_tokens = self.prompt_len + len(self.output_token_ids)
        self.stop_token_ids = request.stop_token_ids
        # Whether its logits are edited in a way that depends on its tokens. A bias does not.
        self.edits_logits = bool(
            sampling.min_tokens
            or request.rules.bad_words
            or sampling.presence_penalty
            or sampling.frequency_penalty
            or sampling.repetition_penalty != 1
        )
        self.max_len = info.max_sequence_len
        if sampling.max_tokens is not None:
            self.max_len = min(self.max_len, self.prompt_len + sampling.max_tokens)

        self.grammar: GrammarState | None = None
        self.image_tiles = request.prompt.image_tiles
        self.draft_state: Any = None  # The drafter's own. It is dropped with the blocks.
        self.penalty_state: Any = None  # The sampler's own.
        self.tier_state: Any = None  # The tiers' own.

        self.num_computed = 0  # How many positions have KV.
        self.num_planned = 0  # The same, with the steps in flight. Drafts do not count.
        self.block_ids = array("i")  # So that a step's tables are joined without a look at each id.
        self.tail = NO_TAIL
        self.num_spoiled_states = 0  # How often a failed step has cost it its recurrent state.
        self.forks: list[Sequence] = []
        self.is_finished = False
        self.num_steps_kept_out = 0  # At the head of the queue, by sequences that are less urgent.
        # A parked sequence takes its turn for blocks, and then waits for their KV, from a handoff or from a tier.
        self.is_parked = False
        self.handoff_end = 0  # The position that the awaited KV reaches.
        self.is_silent = False  # It computes for another engine, so its end is not an output.
        self.watcher: Callable[[Milestone], None] | None = None
        # These are reported with the first output.
        self.kv_ticket: str | None = None
        self.num_cached_tokens: int | None = None
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.num_scored = 0  # How many of those it has computed, with any that were reported early.

        self._block_size = info.block_size
        self._later_block_hashes: list[BlockHash] = []  # Of the blocks after the prompt's full ones.

    def __lt__(self, other: "Sequence") -> bool:
        return self.urgency < other.urgency

    @property
    def num_generated(self) -> int:
        return len(self.output_token_ids)

    @property
    def token_ids(self) -> list[int]:
        """A copy of all its tokens, which may be very many."""
        return self.tokens(0, self.num_tokens)

    @property
    def held_block_ids(self) -> "array[int]":
        """Its main table, and then its tail."""
        return self.block_ids if self.tail is NO_TAIL else self.block_ids + self.tail.block_ids

    @property
    def is_decoding(self) -> bool:
        """Whether its next row is one generated token: its last, or one that a step in flight is about to draw."""
        length = self.num_tokens
        if self.num_planned == length:  # The token is in flight. Forks and leases must first take their shares.
            return not self.forks and self.watcher is None and length + 1 < self.max_len
        return length > self.prompt_len and self.num_planned == length - 1 and not self.is_parked

    @property
    def is_prefilling(self) -> bool:
        """Whether its next row is a chunk: of its prompt, or of what it had generated before it lost its blocks."""
        return self.num_planned < self.num_tokens and not (self.is_decoding or self.is_parked)

    @property
    def unscored_positions(self) -> range:
        """The prompt positions whose logits are still needed, each to score the token after it."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(self.num_scored, self.prompt_len - 1)

    def tokens(self, start: int, end: int) -> list[int]:
        """Its tokens in positions [start, end), or as many of them as it has."""
        prompt_len = self.prompt_len
        if start >= prompt_len:
            return self.output_token_ids[start - prompt_len : end - prompt_len]
        return self.request.prompt.token_ids[start:end].tolist() + self.output_token_ids[: max(0, end - prompt_len)]

    def extend(self, token_ids: list[int]) -> FinishReason | None:
        """Append generated tokens, and return why it must end with the tokens that it now has, if it must."""
        output = self.output_token_ids
        output += token_ids
        self.num_tokens += len(token_ids)
        if output and output[-1] in self.stop_token_ids:
            return "stop"
        return "length" if self.num_tokens >= self.max_len else None

    def awaits_mask(self) -> bool:
        """Whether it must sit this step out, while a slow grammar's mask is computed on another thread."""
        if self.grammar is None or not self.grammar.is_slow:
            return False
        if self.num_planned == self.num_tokens:  # The mask follows a token that is still in flight.
            return True
        return not self.grammar.prepare(self.output_token_ids)

    def image_tiles_within(self, start: int, end: int) -> list[ImageTile]:
        """The tiles that reach into positions [start, end)."""
        return tiles_within(self.image_tiles, start, end) if self.image_tiles else []

    def notify(self, milestone: Milestone) -> None:
        """Tell the handoff that is watching the sequence, if one is."""
        if self.watcher is not None:
            self.watcher(milestone)

    def lead(self, forks: list["Sequence"]) -> None:
        """Become the choice that computes the prompt."""
        self.forks = forks
        if self.request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs = []

    def describe_block(self, index: int) -> BlockStored:
        """The KV event that announces a full block."""
        size = self._block_size
        is_first = index == 0
        labels = list(self.request.prompt.cache_key.labels)
        return BlockStored(
            block_hashes=[short_hash(self.block_hash(index))],
            parent_block_hash=None if is_first else short_hash(self.block_hash(index - 1)),
            token_ids=self.tokens(index * size, (index + 1) * size),
            block_size=size,
            extra_keys=[labels] if is_first and labels else None,
        )

    def block_hash(self, index: int) -> BlockHash:
        """The name of a full block in the prefix cache. It covers every token up to the block's end."""
        prompt, size = self.request.prompt, self._block_size
        if index < len(prompt.block_hashes):
            return prompt.block_hashes[index]
        first, hashes = self.prompt_len // size, self._later_block_hashes
        if index < first:
            first, hashes = 0, prompt.block_hashes
        for each in range(first + len(hashes), index + 1):
            start, end = each * size, (each + 1) * size
            parent = self.block_hash(each - 1) if each else None
            tile_keys = [tile.key for tile in self.image_tiles_within(start, end)]
            hashes.append(prompt.cache_key.block_hash(parent, self.tokens(start, end), tile_keys))
        return hashes[index - first]
