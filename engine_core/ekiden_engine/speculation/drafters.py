"""The two sources of drafts: the sequence's own earlier text, and a small model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ekiden_engine.cache.pool import BlockHash
from ekiden_engine.scheduling.plan import Row, RowResult, StepPlan
from ekiden_engine.scheduling.sequence import Sequence
from ekiden_transport.protocol.messages import EngineInfo

if TYPE_CHECKING:
    from ekiden_engine.engine import StepRunner

_MATCH_LENGTHS = (2, 3, 5, 10)


class DraftEstimate(NamedTuple):
    """Drafts of one kind are taken to be accepted equally often."""

    kind: int
    num_unread: int = 0  # The tokens that the drafter would first have to compute.


class Drafter(Protocol):
    def prospect(self, sequence: Sequence) -> DraftEstimate | None:
        """None if it has no guess."""

    def catch_up(self, sequences: list[Sequence]) -> int:
        """Compute some of the unread tokens, and return how many."""

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to that many tokens each. `prospect` has just been asked, and the sequences have the blocks."""


@dataclass
class _Text:
    """A character for each token, so that `str` does the searching."""

    chars: str = ""
    match_end: int = 0


class NgramDrafter:
    """Guesses that the text goes on as it did after the last place where its ending occurred."""

    def prospect(self, sequence: Sequence) -> DraftEstimate | None:
        text = sequence.draft_state = sequence.draft_state or _Text()
        text.chars += "".join(map(chr, sequence.token_ids[len(text.chars) :]))
        found, end = None, len(text.chars) - 1
        for length in _MATCH_LENGTHS:
            if (start := text.chars.rfind(text.chars[-length:], 0, end)) < 0:
                break
            found, end = DraftEstimate(length), start + length
            text.match_end = end
        return found

    def catch_up(self, sequences: list[Sequence]) -> int:
        return 0

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        # If the match is close to the end, the text is repeating itself.
        return {
            each: (each.token_ids[each.draft_state.match_end :][:length] * length)[:length]
            for each, length in lengths.items()
        }


class ModelDrafter:
    """It has a KV pool of its own, with the same block ids, which it fills only when drafts are wanted.

    It samples as the target would, with the same noise, so that the two agree wherever their distributions do.
    `draft_state` is how many positions have KV, and the drafts that it has read beyond the sequence's own tokens.
    """

    def __init__(self, runner: "StepRunner", info: EngineInfo) -> None:
        self._runner = runner
        self._info = info
        self._contents: dict[int, BlockHash] = {}

    def prospect(self, sequence: Sequence) -> DraftEstimate:
        size, length = self._info.block_size, len(sequence.token_ids)
        num_read, guessed = sequence.draft_state or (0, ())
        for token_id, guess in zip(sequence.token_ids[num_read : length - 1], guessed, strict=False):
            if token_id != guess:
                break
            num_read += 1
        while (index := num_read // size) < (length - 1) // size:
            if self._contents.get(sequence.block_ids[index]) != sequence.block_hash(index):
                break
            num_read = (index + 1) * size
        sequence.draft_state = num_read, ()
        return DraftEstimate(0, max(0, length - num_read - 2))

    def catch_up(self, sequences: list[Sequence]) -> int:
        rows, budget = [], self._info.max_num_batched_tokens
        for sequence in sequences:
            start = sequence.draft_state[0]
            if budget and len(sequence.token_ids) - start > 2:
                end = min(len(sequence.token_ids) - 1, start + budget)
                rows.append(Row(sequence, sequence.block_ids, start, end, False, range(0), ()))
                budget -= end - start
        self._run(rows)
        return self._info.max_num_batched_tokens - budget

    def draft(self, lengths: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {
            each: [] for each in lengths if len(each.token_ids) - each.draft_state[0] <= 2
        }
        drafting = list(drafts)
        while drafting:
            rows = []
            for each in drafting:
                last, guessed = len(each.token_ids) + len(drafts[each]) - 1, tuple(drafts[each])
                for at in range(last if guessed else each.draft_state[0], last + 1):  # One token a row, as in a decode.
                    choices = (each.choice,) if at == last else ()
                    rows.append(Row(each, each.block_ids, at, at + 1, True, range(0), choices, guessed))
            drafting = []
            for row, result in zip(rows, self._run(rows), strict=True):
                if row.choices and result.error is None and result.token_ids[0] not in row.sequence.stop_token_ids:
                    drafts[row.sequence] += result.token_ids
                    drafting += [row.sequence] if len(drafts[row.sequence]) < lengths[row.sequence] else []
        return drafts

    def _run(self, rows: list[Row]) -> list[RowResult]:
        if not rows:
            return []
        step = self._runner.forward(StepPlan(rows), lambda: None)
        self._runner.sample(step)
        size = self._info.block_size
        for row in rows:
            num_own = min(row.end, len(row.sequence.token_ids))
            row.sequence.draft_state = num_own, row.drafts
            for index in range(row.start // size, (row.end - 1) // size + 1):
                is_whole = (index + 1) * size <= num_own
                self._contents[row.block_ids[index]] = row.sequence.block_hash(index) if is_whole else b""
        return self._runner.collect(step, lambda: None)
