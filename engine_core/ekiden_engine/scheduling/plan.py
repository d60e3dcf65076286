"""What the scheduler asks of the runner for one step, and what it gets back."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from ekiden_engine.cache.layout import CacheLayout
from ekiden_engine.cache.tail import NO_TAIL, Tail
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import EkidenError
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.protocol.messages import TokenLogprobs

NO_POSITIONS = range(0)

# Called now and then during a long step, so that the engine can read its sockets. Requests may come and go meanwhile.
Pause = Callable[[], None]


class Snapshot(NamedTuple):
    """A copy of a row's recurrent state, which is cached if the commit takes its sequence as far as `position`."""

    position: int
    block_ids: "array[int]"


# A step makes several objects for each row. Structs are the cheapest to make and to read.
class Row(Struct, frozen=True, gc=False):
    """Compute positions [start, end) of a sequence, whose tokens are its own and then `drafts`.

    A prefill chunk draws after its last position, if that ends the prompt. A decode draws after each position. It has
    just one, unless it is a verification: the sequence's last token and k drafts, which yield 1 to k + 1 tokens.
    """

    sequence: Sequence
    block_ids: "array[int]"  # The step holds these, even if the sequence is aborted meanwhile.
    start: int
    end: int
    is_decode: bool  # Its token may still be in the step before, and so not yet in the sequence.
    scored: range  # Positions that report the logprobs of the prompt token after them.
    choices: tuple[int, ...]  # Those that draw: the sequence's own, and at the end of a prompt, then its forks'.
    # Guesses at the tokens between the sequence's own and `end`. Once the runner has split a verification into its
    # positions, some of them come before `start`.
    drafts: tuple[int, ...] = ()
    tail: Tail = NO_TAIL
    snapshots: tuple[Snapshot, ...] = ()

    def settled(self, block_size: int) -> int:
        """The position at which the row leaves a recurrent state's matrix. The state then serves any later one.

        It takes in neither a draft nor a token that is in flight, nor the last known one, whose draw may be put off.
        Until a reply starts it stays at the start of a block, so that a copy of it is a snapshot for that prefix.

        So a prompt of 40 tokens leaves it at 32. The decode of position 40 replays 32 to 39, and leaves it at 40.
        """
        last = max(0, min(self.end, self.sequence.num_tokens) - 1)
        return last if self.is_decode and self.sequence.output_token_ids else last - last % block_size

    @property
    def is_void(self) -> bool:
        """Whether it has come to nothing since it was planned. Ask once the step before it has been committed.

        Its sequence may have been aborted, or that step may have ended it, spoiled its state, or put off the token
        that this row needs.
        """
        sequence = self.sequence
        has_lost_blocks = sequence.block_ids is not self.block_ids  # As one that has ended has, too.
        return has_lost_blocks or self.start >= sequence.num_tokens + len(self.drafts)


@dataclass(slots=True)
class StepPlan:
    """The work of one step: at most one row for each sequence, with the decodes first."""

    rows: list[Row] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), in order, before the rows.
    snapshot_copies: list[tuple[int, int]] = field(default_factory=list)  # The same, after the rows.
    num_draft_tokens: int = 0
    newcomers: list[Sequence] = field(default_factory=list)  # Those with their first row since they were given blocks.
    released: list["array[int]"] = field(default_factory=list)  # Blocks to let go of once the step has stopped writing.

    @property
    def num_tokens(self) -> int:
        """How many positions the step computes."""
        return sum([row.end - row.start for row in self.rows])


class RowResult(Struct):
    """What came of one row. If it has an error, that ends the row's request, and the rest means nothing."""

    # One for each choice. For a verification, one for each position, or for those before the first that failed.
    token_ids: list[int] = []
    logprobs: list[TokenLogprobs] = []  # One for each token, if the request asks for them.
    prompt_logprobs: list[TokenLogprobs] = []  # One for each scored position.
    embedding: bytes | None = None
    error: EkidenError | None = None
    is_put_off: bool = False  # The step had no time left for its grammar's mask, so its tokens mean nothing.
    is_spoiled: bool = False  # It was run twice, and its recurrent state cannot go back so far.

    @property
    def is_usable(self) -> bool:
        return self.error is None and not self.is_put_off


class StepRunner(Protocol):
    """Computes plans. A step has three stages, so that the host can work on one step while a GPU runs another."""

    pool: KvPool
    layout: CacheLayout
    runs_ahead: bool  # Whether a step's forward pass starts before the step before it is committed.

    def forward(self, plan: StepPlan, pause: Pause) -> Any:
        """Start the step, and return it. A long one calls `pause` now and then, after the plan's block copies."""

    def sample(self, step: Any) -> None:
        """Start drawing its tokens. Every earlier step has been committed by now."""

    def collect(self, step: Any, pause: Pause) -> list[RowResult]:
        """Wait for the result of each row."""


def no_pause() -> None:
    """The `Pause` of a step that nothing may interrupt."""


def next_decode_row(sequence: Sequence) -> Row:
    """Plan the sequence's next position."""
    start = sequence.num_planned
    sequence.num_planned = end = start + 1
    return Row(sequence, sequence.block_ids, start, end, True, NO_POSITIONS, (sequence.choice,), (), sequence.tail)


def next_prefill_row(sequence: Sequence, budget: int) -> Row:
    """Plan the sequence's next chunk, of at most `budget` tokens."""
    start = sequence.num_planned
    length = sequence.num_tokens
    end = min(length, start + budget)
    tiles = sequence.image_tiles_within(start, end)
    if len(tiles) > 1:  # An image tile costs as much as a chunk, so a row has just one.
        end = tiles[1].positions[0]
    sequence.num_planned = end

    unscored = sequence.unscored_positions
    scored = range(max(start, unscored.start), min(end, unscored.stop))
    choices: tuple[int, ...] = ()
    if end == length and length < sequence.max_len:
        choices = sequence.choice, *(fork.choice for fork in sequence.forks)
    return Row(sequence, sequence.block_ids, start, end, False, scored, choices, (), sequence.tail)
