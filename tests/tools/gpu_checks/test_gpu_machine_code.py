"""What the kernels compile to, for each kind of GPU. Compiling needs a process that does not interpret."""

import os
import subprocess
import sys

import pytest

from tests.support.manual import ROOT

EVERY_KIND = """
from gpu_checks.compile import VARIANTS, check_compiles
for name in {names}:
    print(name, check_compiles({sm}, VARIANTS[name]))
"""
FUSED = """
import torch, triton
import triton.language as tl
from gpu_checks import machine_code, no_gpu

@triton.jit
def scale_and_add(x):
    at = x + tl.arange(0, 128)
    tl.store(at, tl.fma(tl.load(at), tl.load(at + 128), tl.load(at + 256) * tl.load(at + 384) + 1))

for is_fused in (False, True):
    with no_gpu.compiling_for(90) as kernels:
        scale_and_add[(1,)](torch.empty(512, device="meta"), enable_fp_fusion=is_fused)
    try:
        machine_code.check_multiply_adds(*kernels.values())
        print("exact")
    except AssertionError as error:
        print(error)
"""


def compiling(*arguments):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tools"), env.get("PYTHONPATH", "")])
    return subprocess.check_output([sys.executable, *arguments], text=True, env=env)


@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
def test_attention_has_its_own_multiply_adds_and_everything_fits_and_has_been_self_tested(sm):
    """This also runs the decode step under the guard against host tensors."""
    names = ["8B", "cuBLAS, 256-wide heads, Gemma"]  # Every tile, and the attention that takes the most memory.
    if sm == 89:  # The least memory.
        names.append("int8, experts, 64-wide heads, a window")
    assert compiling("-c", EVERY_KIND.format(sm=sm, names=names)).count(" variants, up to ") == len(names)


def test_a_multiply_add_that_the_source_does_not_ask_for_is_found(tmp_path):
    (script := tmp_path / "fused.py").write_text(FUSED)
    found = "scale_and_add has 2 fused multiply-adds, and its source asks for 1"
    assert compiling(script).splitlines() == ["exact", found]


def test_a_write_to_the_input_of_a_running_wgmma_is_found(monkeypatch):
    from gpu_checks import machine_code

    wgmma, wait = ("HGMMA.64x128x16.F32.BF16", ["R24", "R8", "gdesc[UR4]", "R24"]), ("WARPGROUP.DEPBAR.LE", ["gsb0"])
    write, kernel = ("LDS.64", ["R7", "[R2]"]), type("Kernel", (), {"name": "attention"})
    monkeypatch.setattr(machine_code, "disassemble", lambda _: [wgmma, wait, write])
    machine_code.check_wgmma_inputs(kernel)
    monkeypatch.setattr(machine_code, "disassemble", lambda _: [wgmma, write, wait])
    with pytest.raises(AssertionError, match=r"LDS\.64 overwrites"):
        machine_code.check_wgmma_inputs(kernel)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_gpu_check_compiles_each_model():
    table = compiling(ROOT / "tools/gpu_check.py", "--compile-only", "--sm", "90")
    assert all(f"sm_90, {size} | ok |" in table for size in ("1B", "8B", "70B", "30B-A3B"))
