"""What the kernels compile to, for each kind of GPU. Compiling needs a process that does not interpret."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from gpu_checks import machine_code
from gpu_checks.compile import check_adapters_compile, check_candidates_compile, check_compiles, check_form_compiles
from gpu_checks.no_gpu import compiling_for
from gpu_checks.shapes import VARIANTS
from tests.support.manual import ROOT

NOT_INTERPRETING = {"TRITON_INTERPRET": "0"}


@pytest.fixture(scope="module")
def compiling():
    """Calls a function in another process. The tests share one, since it is slow to reach its first kernel."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def call(function, *arguments):
            with mock.patch.dict(os.environ, NOT_INTERPRETING):  # The first call starts the process.
                future = process.submit(function, *arguments)
            return future.result()

        try:
            yield call
        finally:
            for each in process._processes.values():  # Otherwise, a compiler that hangs would be waited for.
                each.kill()


EVERY_TILE, SLICED_VALUES, EXPERTS = "8B", "cuBLAS, 256-wide heads, Gemma", "int8, experts, 64-wide heads, a window"
# Asynchronous matrix instructions and the older ones. sm_89 has the least memory.
QUICK = [(89, SLICED_VALUES), (90, EVERY_TILE)]
OTHERS = [(sm, name) for sm in (80, 100, 120) for name in (EVERY_TILE, SLICED_VALUES)]
OTHERS += [(89, EVERY_TILE), (89, EXPERTS), (90, SLICED_VALUES)]


@pytest.mark.parametrize(("sm", "name"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS)])
def test_attention_has_its_own_multiply_adds_and_everything_fits_and_has_been_self_tested(compiling, sm, name):
    """This also runs the decode step under the guard against host tensors."""
    assert " variants, up to " in compiling(check_compiles, sm, VARIANTS[name])


@pytest.mark.parametrize(("sm", "name"), [(89, "adapters, latent heads"), (90, "Qwen3.5 27B")])
@pytest.mark.slow
def test_adapted_latent_heads_fit_the_least_shared_memory_and_a_state_fits_the_registers(compiling, sm, name):
    assert " variants, up to " in compiling(check_compiles, sm, VARIANTS[name])


@pytest.mark.parametrize(("sm", "form"), [(80, "FP8 by block"), (89, "Q6_K"), (90, "Q4_K"), (100, "NVFP4")])
def test_a_quantized_matmul_fits_and_loads_ahead_in_a_decode_and_a_prefill(compiling, sm, form):
    notes = compiling(check_form_compiles, sm, form, (1, 4096))
    assert notes.startswith("3 variants")
    assert "spills" not in notes


def test_adding_adapters_leaves_the_matmuls_instructions_overlapped(compiling):
    assert compiling(check_adapters_compile, 90, "Q6_K").startswith("3 variants")


def test_the_tiles_that_tuning_tries_fit_and_have_their_fences(compiling):
    assert compiling(check_candidates_compile, 90, None).endswith(" tiles")


@triton.jit
def scale_and_add(x):
    at = x + tl.arange(0, 128)
    tl.store(at, tl.fma(tl.load(at), tl.load(at + 128), tl.load(at + 256) * tl.load(at + 384) + 1))


def check_scale_and_add(is_fused):
    with compiling_for(90) as kernels:
        scale_and_add[(1,)](torch.empty(512, device="meta"), enable_fp_fusion=is_fused)
    machine_code.check_multiply_adds(*kernels.values())


def test_a_multiply_add_that_the_source_does_not_ask_for_is_found(compiling):
    compiling(check_scale_and_add, False)
    with pytest.raises(AssertionError, match=r"^scale_and_add has 2 fused multiply-adds, and its source asks for 1$"):
        compiling(check_scale_and_add, True)


def test_a_write_to_the_input_of_a_running_wgmma_is_found(monkeypatch):
    wgmma, wait = ("HGMMA.64x128x16.F32.BF16", ["R24", "R8", "gdesc[UR4]", "R24"]), ("WARPGROUP.DEPBAR.LE", ["gsb0"])
    write, kernel = ("LDS.64", ["R7", "[R2]"]), type("Kernel", (), {"name": "attention"})
    monkeypatch.setattr(machine_code, "disassemble", lambda _: [wgmma, wait, write])
    machine_code.check_wgmma_inputs(kernel)
    monkeypatch.setattr(machine_code, "disassemble", lambda _: [wgmma, write, wait])
    with pytest.raises(AssertionError, match=r"LDS\.64 overwrites"):
        machine_code.check_wgmma_inputs(kernel)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_gpu_check_compiles_each_model():
    command = [sys.executable, ROOT / "tools/gpu_check.py", "--compile-only", "--sm", "90"]
    table = subprocess.check_output(command, text=True, env=os.environ | NOT_INTERPRETING)
    assert all(f"sm_90, {size} | ok |" in table for size in ("1B", "8B", "70B", "30B-A3B"))
