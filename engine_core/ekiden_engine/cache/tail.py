"""The blocks that a sequence has beside its main table."""

from array import array
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(slots=True, eq=False)
class Tail:
    """A sequence's window tables and its recurrent state, which serve only the position that it has reached."""

    first_window_block: int = 0  # The place in each window table at which `window_ids` starts.
    window_ids: "array[int]" = field(default_factory=lambda: array("i"))  # Each place's block in each table in turn.
    state_ids: "array[int]" = field(default_factory=lambda: array("i"))
    is_state_cached: bool = False  # The state is also a snapshot in the prefix cache, so it must not be written.
    is_awaited: bool = False  # Its blocks are blank, until a handoff fills them.
    earliest_state: int = 0  # If a handoff brought the state, it serves no position before this.
    resume_points: set[int] = field(default_factory=set)  # Positions from which other requests are likely to go on.

    @property
    def block_ids(self) -> "array[int]":
        return self.window_ids + self.state_ids

    def copy(self) -> Self:
        """A tail with the same blocks. The caller accounts for them."""
        return replace(self, window_ids=self.window_ids[:], state_ids=self.state_ids[:])


NO_TAIL = Tail()  # Never changed.
