"""Reads what an adapter's folder says of itself, as PEFT writes it. It needs no torch, and reads no tensor's values."""

import re
import time
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ekiden_engine.adapters.options import Options, shown
from ekiden_transport.errors import InvalidRequestError, first_line
from ekiden_transport.snapshots import ADAPTER_FILES

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES

_MOST_HEADER_BYTES = 8 << 20
_MOST_MATCHING_S = 5
_FLOAT_TYPES = ("F32", "F16", "BF16")
_MATRIX_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>[\w.]{1,160})\.lora_[AB]\.weight", re.ASCII)
_TABLE_NAME = re.compile(r"\.lora_embedding_[AB]|(lm_head|embed_tokens)\.(base_layer\.|lora_[AB]\.)?weight")


class StoredUpdate(NamedTuple):
    """What an adapter adds to one module's weight: scale * B @ A."""

    a_name: str  # Of the tensors in `WEIGHTS_FILE`.
    b_name: str
    shape: tuple[int, int]  # Outputs and inputs.
    scale: float


def read_adapter(folder: Path, max_rank: int) -> dict[str, StoredUpdate]:
    """The adapter's updates, by module. Raises `InvalidRequestError` for one that no model could be served with."""
    for name in ADAPTER_FILES:
        if not (folder / name).is_file():
            raise InvalidRequestError(f"the adapter has no {name}; save it with PEFT, as safetensors")
    options = Options(folder / CONFIG_FILE)
    shapes = _read_shapes(folder / WEIGHTS_FILE)
    deadline_s = time.monotonic() + _MOST_MATCHING_S
    updates = {}
    for name in shapes:
        module, stem = _module_of(name), name.rpartition(".lora_")[0]
        a_name, b_name = (f"{stem}.lora_{matrix}.weight" for matrix in "AB")
        a, b = shapes.get(a_name, ()), shapes.get(b_name, ())
        if not (len(a) == len(b) == 2 and a[0] == b[1] and 0 not in a + b):
            raise InvalidRequestError(
                f"{module} needs a lora_A of [rank, inputs] and a lora_B of [outputs, rank], "
                f"and has {shown(list(a)) if a else 'none'} and {shown(list(b)) if b else 'none'}"
            )
        if a[0] > max_rank:
            raise InvalidRequestError(
                f"{module} has rank {a[0]}, which is above --max-lora-rank {max_rank}; raise that"
            )
        if name != a_name:
            continue
        if module in updates:
            raise InvalidRequestError(f"the adapter has {module} twice")
        updates[module] = StoredUpdate(a_name, b_name, (b[0], a[1]), options.scale(module, a[0]))
        if time.monotonic() > deadline_s:
            raise InvalidRequestError(f"the adapter's alpha_pattern takes over {_MOST_MATCHING_S} seconds to match")
    if not updates:
        raise InvalidRequestError(f"{WEIGHTS_FILE} has no tensors")
    return updates


def _read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with path.open("rb") as raw:
            if int.from_bytes(raw.read(8), "little") > _MOST_HEADER_BYTES:
                raise InvalidRequestError(f"{path.name} is not safetensors, or its header is over 8 MiB")
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
            for name, tensor in tensors.items():
                if tensor.get_dtype() not in _FLOAT_TYPES:
                    raise InvalidRequestError(
                        f"tensor {shown(name)} has the type {tensor.get_dtype()}, and not F32, F16 or BF16"
                    )
            return {name: tuple(tensor.get_shape()) for name, tensor in tensors.items()}
    except (OSError, SafetensorError) as error:
        raise InvalidRequestError(f"cannot read {path.name}: {shown(first_line(error))}") from None


def _module_of(name: str) -> str:
    if _TABLE_NAME.search(name):
        raise InvalidRequestError(
            f"the adapter has the tensor {shown(name)}, and the embeddings and lm_head cannot be adapted; "
            "merge it into its base, and serve that"
        )
    match = _MATRIX_NAME.fullmatch(name)
    if match is None:
        raise InvalidRequestError(f"the adapter has the tensor {shown(name)}, which is neither a lora_A nor a lora_B")
    return match["module"]
