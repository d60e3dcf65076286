"""What the scheduler asks of the runner for one step, and what it gets back."""

from array import array
from dataclasses import dataclass, field

from msgspec import Struct

from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import EkidenError
from ekiden_transport.protocol.messages import TokenLogprobs

_NO_POSITIONS = range(0)


# A step makes several objects for each row. Structs are the cheapest to make and to read.
class Row(Struct, frozen=True):
    """Compute positions [start, end) of a sequence. Prefill chunks and decodes are both rows."""

    sequence: Sequence
    block_ids: "array[int]"  # The step holds these, even if the sequence is aborted meanwhile.
    start: int
    end: int
    is_decode: bool  # Its token may still be in the step before, and so not yet in the sequence.
    scored: range  # Positions that report the logprobs of the prompt token after them.
    choices: tuple[int, ...]  # Each draws a token from the last position: the sequence's own, and its forks'.
    drafts: tuple[int, ...] = ()  # Guesses at the tokens that follow the sequence's own, up to `end`.


@dataclass(slots=True)
class StepPlan:
    rows: list[Row] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target), in order, before the rows.
    has_drafts: bool = False
    released: list["array[int]"] = field(default_factory=list)  # Blocks to let go of once the step has stopped writing.


class RowResult(Struct):
    token_ids: list[int] = []  # One for each choice.
    logprobs: list[TokenLogprobs] = []  # The same, if the request asks for them.
    prompt_logprobs: list[TokenLogprobs] = []  # One for each scored position.
    embedding: bytes | None = None
    error: EkidenError | None = None


def next_decode_row(sequence: Sequence) -> Row:
    end = sequence.num_planned = sequence.num_planned + 1
    choices = _choices(sequence) if sequence.forks else (sequence.choice,)
    return Row(sequence, sequence.block_ids, end - 1, end, True, _NO_POSITIONS, choices)


def next_prefill_row(sequence: Sequence, budget: int) -> Row:
    start, length = sequence.num_planned, len(sequence.token_ids)
    end = min(length, start + budget)
    if len(tiles := sequence.tiles_within(start, end)) > 1:  # A tile costs as much as a chunk, so a row has just one.
        end = tiles[1].positions[0]
    sequence.num_planned = end
    unscored = sequence.unscored_positions
    choices = _choices(sequence) if end == length < sequence.max_len else ()
    scored = range(max(start, unscored.start), min(end, unscored.stop))
    return Row(sequence, sequence.block_ids, start, end, False, scored, choices)


def _choices(sequence: Sequence) -> tuple[int, ...]:
    return sequence.choice, *(fork.choice for fork in sequence.forks)
