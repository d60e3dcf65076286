"""Triton's cache, with real compiled kernels. They are compiled in another process, since this one interprets them."""

import os
import subprocess
import sys

from ekiden_engine.backends.cuda.kernel_cache import SealedCache

SCRIPT = """
from pathlib import Path
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from ekiden_engine.backends.cuda.kernel_cache import prepare_cache

@triton.jit
def clear(pointer):
    tl.store(pointer, 0.0)

def compile_kernel():
    source = triton.compiler.ASTSource(clear, {"pointer": "*fp32"})
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]

prepare_cache()
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
cubin = compile_kernel()
for pattern, damage in [
    ("clear.cubin", lambda path: None),
    ("clear.cubin", lambda path: path.write_bytes(cubin[:100])),
    ("clear.cubin", Path.unlink),
    ("clear.json", lambda path: path.write_text("{")),
    ("*.sha256", Path.unlink),
    ("clear.cubin", lambda path: None),
]:
    (path,) = Path(triton.knobs.cache.dir).rglob(pattern)
    damage(path)
    assert compile_kernel() == cubin
print(hits)
"""


def test_a_damaged_kernel_is_compiled_again(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output.strip() == str([False, True, False, False, False, False, True])


def test_a_damaged_launcher_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    cache = SealedCache("key")
    path = cache.put(b"machine code", "launcher.so")
    assert cache.get_file("launcher.so") == path
    os.truncate(path, 4)
    assert cache.get_file("launcher.so") is None
