"""One rank's adapters: those that are loaded, in host memory, and the layers whose slots they are copied to."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import functional

from ekiden_engine.adapters.files import WEIGHTS_FILE, StoredUpdate, read_adapter
from ekiden_engine.backends.ops import Ops
from ekiden_engine.backends.parts import AdapterSlots, Linear, LowRank
from ekiden_engine.checkpoint.families import BODY_PREFIXES
from ekiden_engine.weight import Origin
from ekiden_transport.errors import InvalidRequestError, first_line

_LARGEST_VALUE = 1e9


class _Update(NamedTuple):
    """scale * b @ a, for a whole module. The matrices have the type that they were stored in."""

    a: Tensor
    b: Tensor
    scale: float


class _Site(NamedTuple):
    """A layer that takes adapters."""

    slots: AdapterSlots
    origins: Sequence[Origin]  # Of its parts.
    num_inputs: int
    is_transposed: bool


class AdapterStore:
    """A model's loader gives its layers slots with `attach`. After that, adapters can be loaded and put in them."""

    def __init__(self, ops: Ops, num_slots: int, max_rank: int) -> None:
        self._ops = ops
        self._num_slots = num_slots
        self._max_rank = max_rank
        self._sites: list[_Site] = []
        self._shapes: dict[str, tuple[int, int]] = {}  # Of the modules that can be adapted, by `_within_body`.
        self._loaded: dict[str, dict[str, _Update]] = {}  # By digest, and then as `_shapes`.

    def __contains__(self, digest: str) -> bool:
        return digest in self._loaded

    @property
    def slot_bytes(self) -> int:
        """The memory that all the slots take once they are full."""
        return sum(site.slots.a.nbytes + site.slots.b.nbytes for site in self._sites)

    def attach(self, layer: Linear, origins: Sequence[Origin], is_transposed: bool = False) -> Linear:
        """The layer with slots. Its outputs are the rows of each of `origins` in turn.

        With `is_transposed`, each part is its origin's transpose, padded with zeros to the layer's own shape.
        """
        widths = [layer.num_outputs if is_transposed else len(origin.rows) for origin in origins]
        slots = self._ops.allocate_adapters(layer, widths, self._num_slots, self._max_rank)
        origins = [origin._replace(module=_within_body(origin.module)) for origin in origins]
        self._sites.append(_Site(slots, origins, layer.num_inputs, is_transposed))
        self._shapes |= {origin.module: origin.shape for origin in origins}
        return replace(layer, adapters=slots)

    def load(self, digest: str, folder: Path) -> None:
        """Copy an adapter to host memory, or raise `InvalidRequestError` and change nothing. It touches no device."""
        if digest in self._loaded:
            return
        stored = read_adapter(folder, self._max_rank)
        updates: dict[str, _Update] = {}
        try:
            with safe_open(folder / WEIGHTS_FILE, "pt") as file:
                for module, update in stored.items():
                    name, b = _within_body(module), file.get_tensor(update.b_name)
                    # Training on text leaves a vision tower's B at zero, so its update is none.
                    if name not in self._shapes and not b.any():
                        continue
                    self._check_fit(module, update)
                    if name in updates:
                        raise InvalidRequestError(f"the adapter has {name} twice")
                    a = file.get_tensor(update.a_name)
                    if not all(each.abs().max().item() <= _LARGEST_VALUE for each in (a, b)):
                        raise InvalidRequestError(f"{module} has a value that is not finite, or above 1e9")
                    updates[name] = _Update(a.clone(), b.clone(), update.scale)  # They map the file.
        except (OSError, SafetensorError) as error:
            raise InvalidRequestError(f"cannot read {WEIGHTS_FILE}: {first_line(error)}") from None
        if not updates:
            raise _no_such_module(next(iter(stored)))
        self._loaded[digest] = updates

    def unload(self, digest: str) -> None:
        """Forget an adapter. A slot that has it keeps it until it is next filled."""
        self._loaded.pop(digest, None)

    def fill(self, slot: int, digest: str) -> None:
        """Put this rank's share of a loaded adapter in a slot of every layer."""
        updates = self._loaded[digest]
        for site in self._sites:
            parts = [
                _share(updates[origin.module], origin, site, width) if origin.module in updates else None
                for origin, width in zip(site.origins, site.slots.widths, strict=True)
            ]
            self._ops.fill_adapter(site.slots, slot, parts)

    def _check_fit(self, module: str, update: StoredUpdate) -> None:
        shape = self._shapes.get(_within_body(module))
        if shape is None:
            raise _no_such_module(module)
        if update.shape != shape:
            raise InvalidRequestError(
                f"the adapter's {module} is {update.shape[0]} by {update.shape[1]}, and this model's is "
                f"{shape[0]} by {shape[1]}; it was made for another model"
            )


def _share(update: _Update, origin: Origin, site: _Site, width: int) -> LowRank:
    """Where the ranks share out a module's inputs, each shrinks its own: the sum over ranks then adds the updates."""
    a, b = update.a[:, origin.columns].float(), update.b.index_select(0, origin.rows).float() * update.scale
    if not site.is_transposed:
        return LowRank(a, b)
    return LowRank(functional.pad(b.T, (0, site.num_inputs - len(b))), functional.pad(a, (0, width - a.shape[1])).T)


def _within_body(module: str) -> str:
    """A module's name without the decoder's own, which differs between a checkpoint and the model that was trained."""
    return min((module.removeprefix(prefix) for prefix in BODY_PREFIXES), key=len)


def _no_such_module(module: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"the adapter changes {module}, which this model lacks or cannot adapt; "
        "only the projections of its decoder can be, without the routed experts and their router"
    )
