"""Says where a GGUF model keeps each tensor that a loader asks for by its name in transformers."""

import copy
import re
from collections.abc import Sequence
from typing import NamedTuple

from ekiden_engine.checkpoint.gguf.model import GgufModel

_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+")


class Regrouping(NamedTuple):
    """How to undo the converter's reordering of some rows or columns.

    From `start` on, they are stored as [..., outer, inner, unit], and transformers has [..., inner, outer, unit].
    """

    outer: int
    inner: int
    unit: int = 1
    start: int = 0


class Place(NamedTuple):
    """Where a loader's tensor starts, in a stored one that may hold several projections or experts.

    A row is one of a matrix, counted through all experts, or one value of a vector.
    """

    tensor: str
    first_row: int = 0
    rows_per_expert: int = 0
    rows: Regrouping | None = None
    columns: Regrouping | None = None
    is_decay: bool = False  # The file has -exp of the loader's values.
    # Latent attention's kv_b_proj is stored in two. `tensor` has each head's keys, transposed, and this its values.
    values_tensor: str | None = None


class Projection(NamedTuple):
    """One of several matrices that read the same input, and so may be stored one after another in a single tensor."""

    name: str
    stored: str
    num_outputs: int
    rows: Regrouping | None = None


class Places:
    """The places of one model's tensors, and the shapes that the stored ones must have.

    An architecture fills it in. In each method, `name` is transformers' and `stored` is the file's.
    """

    def __init__(self, model: GgufModel) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.unused: set[str] = set()  # Tensors that the file may have, and that change nothing.
        self._tensors = model.tensors
        self._places: dict[str, Place] = {}
        self._prefix = self._stored_prefix = ""

    def find(self, name: str) -> Place | None:
        place = self._places.get(_EXPERT_INDEX.sub("*", name))
        if place and (expert := _EXPERT_INDEX.search(name)):
            return place._replace(first_row=place.first_row + int(expert[0]) * place.rows_per_expert)
        return place

    def layer(self, index: int) -> "Places":
        """A view that adds to the same tables, and takes names from within one layer."""
        view = copy.copy(self)
        view._prefix, view._stored_prefix = f"model.layers.{index}.", f"blk.{index}."
        return view

    def stores(self, stored: str) -> bool:
        return self._stored_prefix + stored in self._tensors

    def expect(self, stored: str, shape: tuple[int, ...]) -> str:
        """Require a tensor of this shape, and return its full name."""
        self.shapes[self._stored_prefix + stored] = shape
        return self._stored_prefix + stored

    def ignore(self, *stored: str) -> None:
        self.unused.update(self._stored_prefix + each for each in stored)

    def put(self, name: str, place: Place) -> None:
        """`name` has a `*` in place of an expert's index."""
        self._places[self._prefix + name] = place

    def whole(self, name: str, stored: str, *shape: int, rows: Regrouping | None = None) -> None:
        """A tensor that has a stored one to itself."""
        self.put(name, Place(self.expect(stored, shape), rows=rows))

    def norm(self, name: str, stored: str, width: int) -> None:
        self.whole(f"{name}.weight", f"{stored}.weight", width)

    def linear(self, name: str, stored: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> None:
        self._joined(stored, [Projection(name, stored, num_outputs)], num_inputs, has_bias)

    def projections(self, joined: str, parts: Sequence[Projection], num_inputs: int, has_bias: bool = False) -> None:
        """Matrices that are stored apart, unless the file has the tensor `joined`."""
        if self.stores(f"{joined}.weight"):
            self._joined(joined, parts, num_inputs, has_bias)
        else:
            for part in parts:
                self._joined(part.stored, [part], num_inputs, has_bias)

    def _joined(self, stored: str, parts: Sequence[Projection], num_inputs: int, has_bias: bool) -> None:
        num_outputs = sum(part.num_outputs for part in parts)
        tensors = {"weight": self.expect(f"{stored}.weight", (num_outputs, num_inputs))}
        if has_bias:
            tensors["bias"] = self.expect(f"{stored}.bias", (num_outputs,))
        first_row = 0
        for part in parts:
            for kind, tensor in tensors.items():
                self.put(f"{part.name}.{kind}", Place(tensor, first_row, rows=part.rows))
            first_row += part.num_outputs
