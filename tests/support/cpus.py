"""Which CPU the kernels are compiled for. That is fixed at import, so another one needs a process of its own."""

import ctypes
import os
import platform

from llvmlite import binding

HOST_FEATURES = binding.get_host_cpu_features().flatten()
THIS_CPU = {"NUMBA_CPU_FEATURES": HOST_FEATURES}
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
HAS_AVX512 = "+avx512bw" in HOST_FEATURES
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


def hide_bfloat16():
    """Make this process and its children compute as every host can, so that no test's bounds depend on the host.

    test_other_cpus.py runs the tests of the bfloat16 dot products.
    """
    if "+avx512bf16" in HOST_FEATURES:
        os.environ.setdefault("NUMBA_CPU_FEATURES", HOST_FEATURES.replace("+avx512bf16", "-avx512bf16"))
    elif platform.machine() == "aarch64":
        # LLVM does not report the dot products, and importing target.py to ask would fix its choice.
        has_dotprod = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        features = HOST_FEATURES, "+dotprod" if has_dotprod else "-dotprod"
        os.environ.setdefault("NUMBA_CPU_FEATURES", ",".join(filter(None, features)))
