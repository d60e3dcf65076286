"""The vector width and register tile for this CPU."""

import platform

from llvmlite import binding
from numba.core import codegen, config

from ekiden_transport.errors import StartupError


def _describe_host() -> tuple[str, int, int]:
    """This CPU's instruction set, the float32 lanes of a vector, and the rows of a register tile."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon", 8, 6  # LLVM splits each vector over two of the 32 registers.
    features = config.CPU_FEATURES or codegen.get_host_cpu_features()
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if {"avx512f", "avx512bw"} <= present:
        return "avx512", 16, 12
    if {"avx2", "fma", "f16c"} <= present:
        return "avx2", 8, 6
    raise StartupError(f"{binding.get_host_cpu_name()} is too old; use a CPU with AVX2, FMA and F16C, or with NEON")


# A tile's sums fill the vector registers: TILE_ROWS rows of one panel, which is two vectors of outputs.
INSTRUCTION_SET, LANES, TILE_ROWS = _describe_host()
PANEL = 2 * LANES
