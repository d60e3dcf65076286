"""A pytest plugin that gives the kernels AVX-512's shapes on an AVX2 host. LLVM splits each vector in two."""

from ekiden_engine.backends.cpu import target

target.INSTRUCTION_SET, target.LANES, target.PANEL, target.TILE_ROWS = "avx512", 16, 32, 12

from ekiden_engine.backends.cpu import tiles  # noqa: E402

assert tiles.LANES == 16
tiles._emit_barrier = lambda *_: None  # It asks for registers that this host lacks.
