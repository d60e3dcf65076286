"""What the scheduler asks of the runner for one step, and what it gets back."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.errors import EkidenError
from ekiden_transport.messages import TokenLogprobs


class Row(NamedTuple):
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


@dataclass(slots=True)
class RowResult:
    token_ids: list[int] = field(default_factory=list)  # One for each choice.
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # The same, if the request asks for them.
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # One for each scored position.
    embedding: bytes | None = None
    error: EkidenError | None = None
