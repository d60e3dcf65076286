"""The two sources of drafts: the sequence's own earlier text, and a small model."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ekiden_engine.scheduling.plan import NO_POSITIONS, Row, RowResult, StepPlan, StepRunner, no_pause
from ekiden_engine.scheduling.prompt import Prompt
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.cache_key import BlockHash
from ekiden_transport.protocol.messages import EngineInfo

_MATCH_LENGTHS = (2, 3, 5, 10)
# A draft model reads a sequence's last token as it drafts, and after a draft that was all right, the one before too.
_READ_WHILE_DRAFTING = 2


class DraftEstimate(NamedTuple):
    """What a drafter knows of its next draft for a sequence, before it makes it."""

    kind: int  # Drafts of one kind are taken to be accepted equally often.
    num_unread: int = 0  # The tokens that the drafter would first have to compute.


class Drafter(Protocol):
    """Guesses the next tokens of sequences. It may keep notes in their `draft_state`."""

    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        """What a draft for this sequence would be like. None if it has no guess."""

    def catch_up(self, sequences: list[Sequence]) -> int:
        """Compute some of the unread tokens, and return how many."""

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guess up to that many tokens for each. `estimate` has just been asked, and the sequences have the blocks."""


@dataclass
class _Text:
    """The `draft_state` of `NgramDrafter`: a character for each token, so that `str` does the searching."""

    prompt: str  # Shared by all that have this prompt.
    own: str  # The output, after enough of the prompt for any match that reaches into the output.
    own_start: int
    match_end: int = 0

    def find_last(self, ending: str, end: int) -> int:
        """Where `ending` last occurs before position `end`, or -1."""
        start = self.own.rfind(ending, 0, max(0, end - self.own_start))
        return self.own_start + start if start >= 0 else self.prompt.rfind(ending, 0, end)


class NgramDrafter:
    """Guesses that the text goes on as it did after the last place where its ending occurred."""

    def __init__(self) -> None:
        self._prompts: WeakKeyDictionary[Prompt, str] = WeakKeyDictionary()

    def estimate(self, sequence: Sequence) -> DraftEstimate | None:
        """Find the longest ending that has occurred before. Its length is the draft's kind."""
        text = sequence.draft_state = sequence.draft_state or self._start_text(sequence)
        text.own += _as_text(sequence.tokens(text.own_start + len(text.own), sequence.num_tokens))
        found = None
        end = sequence.num_tokens - 1
        for length in _MATCH_LENGTHS:
            start = text.find_last(text.own[-length:], end)
            if start < 0:
                break
            found = DraftEstimate(kind=length)
            text.match_end = end = start + length
        return found

    def catch_up(self, sequences: list[Sequence]) -> int:
        """There is never anything to compute."""
        return 0

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Copy what followed each sequence's match."""
        drafts = {}
        for sequence, length in lengths.items():
            start = sequence.draft_state.match_end
            following = sequence.tokens(start, start + length)
            drafts[sequence] = (following * length)[:length]  # If that is too short, the text is repeating itself.
        return drafts

    def _start_text(self, sequence: Sequence) -> _Text:
        prompt = sequence.request.prompt
        if prompt not in self._prompts:
            self._prompts[prompt] = _as_text(prompt.token_ids)
        return _Text(self._prompts[prompt], "", own_start=max(0, sequence.prompt_len - max(_MATCH_LENGTHS)))


def _as_text(token_ids: Iterable[int]) -> str:
    return "".join(map(chr, token_ids))


class _Progress(NamedTuple):
    """The `draft_state` of `ModelDrafter`: what has KV in its pool."""

    num_read: int = 0  # This many of the sequence's own tokens,
    guesses: tuple[int, ...] = ()  # and then these drafts.
    state_ids: "array[int] | None" = None  # The blocks in which any recurrent state was left.


class ModelDrafter:
    """Drafts with a small model.

    It has a KV pool of its own, with the same block ids, which it fills only when drafts are wanted. It samples as the
    target would, with the same noise, so that the two agree wherever their distributions do.
    """

    def __init__(self, runner: StepRunner, info: EngineInfo) -> None:
        self._runner = runner
        self._info = info
        self._contents: dict[int, BlockHash] = {}  # What each block of its pool holds. Empty unless that is all of it.

    def estimate(self, sequence: Sequence) -> DraftEstimate:
        """Work out how much of the sequence has KV: from drafts that were right, and in blocks that it shares."""
        size = self._info.block_size
        length = sequence.num_tokens
        has_state = self._runner.layout.num_state_blocks > 0
        num_read, guesses, state_ids = sequence.draft_state or _Progress()
        if has_state and state_ids is not sequence.tail.state_ids:  # Copies are made only in the target's pool.
            num_read, guesses = 0, ()
        for token_id, guess in zip(
            sequence.tokens(num_read, min(length - 1, num_read + len(guesses))), guesses, strict=False
        ):
            if token_id != guess:
                break
            num_read += 1
        for index in range(num_read // size, (length - 1) // size):
            if has_state or self._contents.get(sequence.block_ids[index]) != sequence.block_hash(index):
                break
            num_read = (index + 1) * size
        sequence.draft_state = _Progress(num_read, (), sequence.tail.state_ids)
        return DraftEstimate(kind=0, num_unread=max(0, length - num_read - _READ_WHILE_DRAFTING))

    def catch_up(self, sequences: list[Sequence]) -> int:
        """Prefill one step's worth of the sequences that are too far behind to draft, and return how many tokens."""
        rows = []
        budget = self._info.max_num_batched_tokens
        for sequence in sequences:
            if budget and not _has_caught_up(sequence):
                start = sequence.draft_state.num_read
                end = min(sequence.num_tokens - 1, start + budget)
                rows.append(Row(sequence, sequence.block_ids, start, end, False, NO_POSITIONS, (), (), sequence.tail))
                budget -= end - start
        self._run(rows)
        return self._info.max_num_batched_tokens - budget

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Decode the sequences that have caught up, each until its draft is long enough or would stop."""
        drafts: dict[Sequence, list[int]] = {each: [] for each in lengths if _has_caught_up(each)}
        drafting = list(drafts)
        while drafting:
            rows = [row for sequence in drafting for row in _decode_rows(sequence, tuple(drafts[sequence]))]
            drafting = []
            for row, result in zip(rows, self._run(rows), strict=True):
                sequence = row.sequence
                if not row.choices or not result.is_usable or result.token_ids[0] in sequence.stop_token_ids:
                    continue
                drafts[sequence] += result.token_ids
                if len(drafts[sequence]) < lengths[sequence]:
                    drafting.append(sequence)
        return drafts

    def _run(self, rows: list[Row]) -> list[RowResult]:
        """Run a step of the draft model, and note what its pool then holds."""
        if not rows:
            return []
        step = self._runner.forward(StepPlan(rows), no_pause)
        self._runner.sample(step)
        size = self._info.block_size
        for row in rows:
            num_own = min(row.end, row.sequence.num_tokens)
            row.sequence.draft_state = _Progress(num_own, row.drafts, row.tail.state_ids)
            for index in range(row.start // size, (row.end - 1) // size + 1):
                is_whole = (index + 1) * size <= num_own
                self._contents[row.block_ids[index]] = row.sequence.block_hash(index) if is_whole else b""
        return self._runner.collect(step, no_pause)


def _has_caught_up(sequence: Sequence) -> bool:
    progress: _Progress = sequence.draft_state
    return sequence.num_tokens - progress.num_read <= _READ_WHILE_DRAFTING


def _decode_rows(sequence: Sequence, guesses: tuple[int, ...]) -> list[Row]:
    """A row for each position that the draft model has yet to read. The last one draws the next guess."""
    last = sequence.num_tokens + len(guesses) - 1
    first = last if guesses else sequence.draft_state.num_read
    drawing = Row(
        sequence, sequence.block_ids, last, last + 1, True, NO_POSITIONS, (sequence.choice,), guesses, sequence.tail
    )
    return [*(replace(drawing, start=at, end=at + 1, choices=()) for at in range(first, last)), drawing]
