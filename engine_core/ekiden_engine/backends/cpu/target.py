"""What this CPU has: its vector width, its register tile and its dot-product instructions."""

import ctypes
import platform

from llvmlite import binding
from numba.core import codegen, config

from ekiden_transport.errors import StartupError

# Each feature's entry in Linux's auxiliary vector (AT_HWCAP or AT_HWCAP2), and its bit there.
_ARM_FEATURES = {"dotprod": (16, 20), "bf16": (26, 14)}


def _find_features() -> set[str]:
    """The features that numba compiles for. On Arm, LLVM does not look for the dot products, so they are added here."""
    if _IS_ARM and not config.CPU_FEATURES:
        auxiliary = ctypes.CDLL(None).getauxval
        found = [f"+{name}" for name, (entry, bit) in _ARM_FEATURES.items() if auxiliary(entry) >> bit & 1]
        config.CPU_FEATURES = ",".join(filter(None, [codegen.get_host_cpu_features(), *found]))
    features = config.CPU_FEATURES or codegen.get_host_cpu_features()
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


def _describe_vectors(features: set[str]) -> tuple[str, int, int]:
    """This CPU's instruction set, the float32 lanes of a vector, and the rows of a register tile."""
    if _IS_ARM:
        return "neon", 8, 6  # LLVM splits each vector over two of the 32 registers.
    if {"avx512f", "avx512bw"} <= features:
        return "avx512", 16, 12
    if {"avx2", "fma", "f16c"} <= features:
        return "avx2", 8, 6
    raise StartupError(f"{binding.get_host_cpu_name()} is too old; use a CPU with AVX2, FMA and F16C, or with NEON")


def _find_int8_dot(features: set[str]) -> str | None:
    """The instruction that multiplies bytes: one that adds four products to each lane, or else x86's for pairs."""
    if _IS_ARM:
        return "sdot" if "dotprod" in features else None
    return "vnni" if ("avx512vnni" if INSTRUCTION_SET == "avx512" else "avxvnni") in features else "pairs"


_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_FEATURES = _find_features()

# A tile's sums fill the vector registers: TILE_ROWS rows of one panel, which is two vectors of outputs.
INSTRUCTION_SET, LANES, TILE_ROWS = _describe_vectors(_FEATURES)
PANEL = 2 * LANES
WIDEST_PANEL = 32  # On any CPU.
INT8_DOT = _find_int8_dot(_FEATURES)
HAS_BFLOAT16_DOT = bool(_FEATURES & {"avx512bf16", "bf16"})
