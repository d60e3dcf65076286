"""The real GPU if there is one, and otherwise the stand-ins."""

import os

import pytest

from ekiden_transport.support.cuda_driver import list_cards

HAS_GPU = bool(list_cards())
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined.

only_without_gpu = pytest.mark.skipif(HAS_GPU, reason="it tests through the stand-ins")


def open_gpu(index=0, **options):
    if HAS_GPU:
        from ekiden_engine.backends.cuda.gpu import Gpu

        return Gpu(index)
    from tests.support.fake_cuda import FakeGpu

    return FakeGpu(index, **options)
