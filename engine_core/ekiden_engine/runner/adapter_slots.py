"""Which adapter is in which slot."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

NO_SLOT = -1

FillSlot = Callable[[int, str], None]  # Copies the adapter with this digest into the slot, on every rank.


class SlotTable:
    """Gives each step's adapters their slots. An adapter keeps its slot until another needs it."""

    def __init__(self, num_slots: int, fill: FillSlot) -> None:
        self._free = list(reversed(range(num_slots)))
        self._fill = fill
        self._slots: OrderedDict[str, int] = OrderedDict()  # By digest, with the least recently used first.

    def place(self, digests: Iterable[str | None]) -> list[int]:
        """The slot for each row of a step, from its adapter. The scheduler sees to it that they all fit at once."""
        wanted = list(digests)
        distinct = [digest for digest in dict.fromkeys(wanted) if digest is not None]
        assert len(distinct) <= len(self._free) + len(self._slots)
        for digest in sorted(distinct, key=lambda each: each not in self._slots):  # So that none of them is evicted.
            if digest not in self._slots:
                self._bring_in(digest)
            self._slots.move_to_end(digest)
        return [NO_SLOT if digest is None else self._slots[digest] for digest in wanted]

    def _bring_in(self, digest: str) -> None:
        if not self._free:
            self._free.append(self._slots.popitem(last=False)[1])
        self._fill(self._free[-1], digest)  # If it raises, the slot stays free.
        self._slots[digest] = self._free.pop()
