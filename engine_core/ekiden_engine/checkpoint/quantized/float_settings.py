"""Reads the settings of the two formats that hold only floats: `fp8`, and NVIDIA's ModelOpt."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden_engine.checkpoint.quantized.schemes import (
    ROW,
    TENSOR,
    Block,
    Fp8,
    Nvfp4,
    Quantization,
    Scheme,
    refuse_options,
    unsupported,
)
from ekiden_engine.checkpoint.settings import Size, convert

_FP8_OPTIONS = {"fmt": ("e4m3", "float8_e4m3fn"), "scale_fmt": ("float", "ue8m0"), "expert_dtype": ("fp8",)}
_MODELOPT_SCHEMES: dict[str, Scheme] = {
    "FP8": Fp8(8, TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(8, ROW),
    "FP8_PB_WO": Fp8(8, Block(128, 128)),
    "NVFP4": Nvfp4(is_modelopt=True),
    "W4A16_NVFP4": Nvfp4(is_modelopt=True),
}


class _Fp8Settings(Struct):
    """The keys of an `fp8` config that are read."""

    weight_block_size: tuple[Size, Size] | None = None
    scale_fmt: str | None = None


class _ModelOptSettings(Struct):
    """ModelOpt's settings for a whole model, or for one layer of a mixed one."""

    quant_algo: str | None = None
    group_size: int | None = None
    quantized_layers: "dict[str, _ModelOptSettings] | None" = None


def read_fp8(settings: dict[str, Any], path: Path) -> Quantization:
    refuse_options("FP8", settings, _FP8_OPTIONS)
    file: _Fp8Settings = convert(settings, _Fp8Settings, path)
    blocks = [Block(*file.weight_block_size)] if file.weight_block_size else [TENSOR, ROW]
    return Quantization.of("FP8", [Fp8(8, block, has_exponent_scales=file.scale_fmt == "ue8m0") for block in blocks])


def read_modelopt(settings: dict[str, Any], path: Path) -> Quantization:
    model: _ModelOptSettings = convert(settings.get("quantization", settings), _ModelOptSettings, path)
    layers = [model]
    if model.quant_algo == "MIXED_PRECISION":
        if not model.quantized_layers:
            raise unsupported("ModelOpt with quant_algo = 'MIXED_PRECISION' and no quantized_layers")
        layers = list(model.quantized_layers.values())
    schemes = []
    for layer in layers:
        if layer.quant_algo is None:
            continue
        if layer.quant_algo not in _MODELOPT_SCHEMES:
            raise unsupported(f"ModelOpt with quant_algo = {layer.quant_algo!r}")
        scheme = _MODELOPT_SCHEMES[layer.quant_algo]
        if scheme.block not in (TENSOR, ROW) and layer.group_size not in (None, scheme.block.width):
            raise unsupported(f"ModelOpt's {layer.quant_algo} with group_size = {layer.group_size}")
        schemes.append(scheme)
    return Quantization.of("ModelOpt", schemes)
