"""Reads the settings of compressed-tensors, the format that llm-compressor writes."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from ekiden_engine.checkpoint.quantized.schemes import (
    ALL,
    ROW,
    TENSOR,
    Block,
    ByteIntegers,
    Fp8,
    Mxfp4,
    Nvfp4,
    PackedIntegers,
    Quantization,
    Scheme,
    refuse_options,
    unsupported,
)
from ekiden_engine.checkpoint.settings import Size, convert

_METHOD = "compressed-tensors"
_INTEGER_BITS = (2, 3, 4, 5, 6, 8)
_BYTE_FORMATS = ("int-quantized", "float-quantized", "naive-quantized")
_FP4_FORMATS: dict[str, Scheme] = {"nvfp4-pack-quantized": Nvfp4(), "mxfp4-pack-quantized": Mxfp4()}


class _Weights(Struct):
    """How a config group's weights are quantized."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    """An entry of `config_groups`. One without weights quantizes only activations."""

    weights: _Weights | None = None
    format: str | None = None


class _Settings(Struct):
    """The keys of the config that are read."""

    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: dict[str, Any] | None = None


def read_compressed_tensors(settings: dict[str, Any], path: Path) -> Quantization:
    refuse_options(_METHOD, settings, {"transform_config": ()})
    file: _Settings = convert(settings, _Settings, path)
    # The writer also notes a share of zeros that it merely found, in weights that it stores in full.
    if file.sparsity_config and file.sparsity_config.get("format") != "dense":
        raise unsupported(f"{_METHOD} with a sparsity_config of format {file.sparsity_config.get('format')!r}")
    groups = (file.config_groups or {}).values()
    return Quantization.of(
        _METHOD, [_scheme(each.format or file.format, each.weights) for each in groups if each.weights]
    )


def _scheme(storage: str, weights: _Weights) -> Scheme:
    """The scheme of a config group. `storage` is what the config calls its format."""
    if storage not in ("pack-quantized", *_BYTE_FORMATS, *_FP4_FORMATS):
        raise unsupported(f"{_METHOD} with format = {storage!r}")
    bits, block = weights.num_bits, _block(weights)
    if weights.actorder not in (None, False, "weight", "static") and block.width != ALL:
        raise unsupported(f"{_METHOD} with actorder = {weights.actorder!r}, which scatters each group over the inputs")
    if weights.type == "int" and bits in _INTEGER_BITS:
        if storage == "pack-quantized":
            return PackedIntegers(bits, block, needs_zeros=not weights.symmetric)
        if storage in _BYTE_FORMATS:
            return ByteIntegers(bits, block, needs_zeros=not weights.symmetric)
    if weights.type == "float" and weights.symmetric:
        if bits == 8 and storage in _BYTE_FORMATS:
            return Fp8(bits, block)
        if bits == 4 and storage in _FP4_FORMATS and block == _FP4_FORMATS[storage].block:
            return _FP4_FORMATS[storage]
    raise unsupported(
        f"{storage} with type = {weights.type!r}, num_bits = {bits}, symmetric = {weights.symmetric} "
        f"and group_size = {weights.group_size}"
    )


def _block(weights: _Weights) -> Block:
    strategy = weights.strategy or ("group" if weights.group_size else "tensor")
    if strategy == "tensor":
        return TENSOR
    if strategy == "channel":
        return ROW
    if strategy in ("group", "tensor_group") and weights.group_size:
        return Block(1, weights.group_size)
    if strategy == "block" and weights.block_structure:
        return Block(*weights.block_structure)
    raise unsupported(f"{_METHOD} with strategy = {strategy!r} and group_size = {weights.group_size}")
