"""Checks, from its headers alone, that a GGUF model has the tensors that its settings call for, and no others."""

import itertools

from ekiden_engine.checkpoint.gguf.config import translate_names
from ekiden_engine.checkpoint.gguf.header import damaged
from ekiden_engine.checkpoint.gguf.keys import Settings
from ekiden_engine.checkpoint.gguf.model import ROPE_TENSORS, GgufModel
from ekiden_transport.errors import StartupError

_VISION_PREFIXES = ("v.", "mm.")  # Some files carry a vision tower, which text does not pass through.
_KV_SCALE_SUFFIXES = (".k_scale", ".v_scale")  # They matter only to a KV cache in FP8.


def check_tensors(model: GgufModel, settings: Settings) -> None:
    """`settings` comes from `translate_config`. A tensor that nothing would read is refused: it has some effect."""
    places = translate_names(model, settings)
    for name, shape in places.shapes.items():
        if name not in model.tensors:
            raise damaged(model.name, f"it has no tensor {name}, which its settings call for")
        stored = model.tensors[name].shape
        if _without_outer_ones(stored) != _without_outer_ones(shape):
            raise damaged(model.name, f"tensor {name} has shape {stored}, but its settings imply {shape}")
    unread = model.tensors.keys() - places.shapes.keys() - places.unused - set(ROPE_TENSORS)
    unknown = [name for name in unread if not (name.startswith(_VISION_PREFIXES) or name.endswith(_KV_SCALE_SUFFIXES))]
    if unknown:
        model.check_types()  # NVFP4 and FP8 bring tensors of scales, and the type is the better thing to name.
        raise StartupError(f"unsupported GGUF tensor {min(unknown)} in {model.name}; choose another model")


def _without_outer_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The converter writes a matrix of one row as (1, n), and llama-quantize writes it back as (n,)."""
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))
