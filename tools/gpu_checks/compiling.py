"""Compiles what the engine launches, with no GPU: the real engine runs on meta tensors, and launches only compile.

Triton's own launcher specialises each kernel, since a hand-written signature would build another. Run this in a
process of its own, without TRITON_INTERPRET.
"""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from ekiden_engine.backends.cuda.gpu import Gpu
from ekiden_engine.backends.cuda.ops import CudaOps
from ekiden_transport.kv.pool import Completion, Done

from .models import SHAPES, RandomCheckpoint, Shape, llama, random_engine, request, run

# SMs and shared memory for a block: A100, L40S, H100 and B200.
TARGETS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}
_HOT = ("matmul", "attention", "merge_segments", "add_norm", "rotate_and_cache")


class NoHostTensors(TorchDispatchMode):
    """Meta tensors already refuse to be read. This also refuses whatever mixes in the host's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        assert all(each.is_meta for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)), (
            f"host tensor in {op}"
        )
        return result


class MetaGpu(Gpu):
    def __init__(self, sm: int) -> None:
        num_sms, shared_bytes = TARGETS[sm]
        cuda = mock.MagicMock(spec=torch.cuda)
        cuda.get_device_properties.return_value = SimpleNamespace(
            name="none",
            uuid="none",
            major=sm // 10,
            minor=sm % 10,
            multi_processor_count=num_sms,
            shared_memory_per_block_optin=shared_bytes,
        )
        cuda.mem_get_info.return_value, cuda.memory_reserved.return_value = (60 << 30, 80 << 30), 0
        super().__init__(0, cuda, torch.device("meta"))

    def upload(self, values: Tensor, target: Tensor | None = None) -> Tensor:
        return values.to(self.device) if target is None else target

    def download(self, tensors: list[Tensor]) -> tuple[list[Tensor], Completion]:
        return [torch.zeros(each.shape, dtype=each.dtype) for each in tensors], Done()

    def capture(self, compute: Callable[[], Tensor], pool: Any = None) -> Callable[[], Tensor]:
        with NoHostTensors():
            result = compute()
        return lambda: result

    def exportable_bytes(self, num_bytes: int) -> None:
        return None


@contextlib.contextmanager
def compiling_for(sm: int) -> Iterator[dict[str, Any]]:
    """Yields the kernels that have been launched, by hash."""
    kernels: dict[str, Any] = {}
    launch = triton.JITFunction.run

    def compile_only(self: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        assert min(grid) > 0 and max(grid[1:], default=1) < 65536, f"{self} has the grid {grid}"
        assert all(each.is_meta for each in arguments if torch.is_tensor(each)), f"{self} is given a host tensor"
        kernel = launch(self, *arguments, grid=grid, warmup=True, **options)
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: sm,  # Triton keeps a cache for each device.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


def cases(sm: int) -> dict[str, tuple[Any, ...]]:
    """The arguments of `check_compiles`. Hopper, whose registers and instructions are checked too, has more."""
    found: dict[str, tuple[Any, ...]] = {name: (shape,) for name, shape in SHAPES.items()}
    if sm == 90:
        qwen = llama(4096, 14336, 1, 28, 4) | {"architectures": ["Qwen3ForCausalLM"], "attention_bias": True}
        found["float16, biases, query norms, 7 heads to one"] = qwen, torch.float16
        experts = {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 16, "moe_intermediate_size": 768}
        found["experts, int8"] = llama(2048, 6144, 1, 32, 4) | experts, torch.bfloat16, True, "int8"
        found["256 wide, cuBLAS"] = llama(4096, 14336, 1, 16, 8), torch.bfloat16, False
    return found


def check_compiles(
    sm: int,
    shape: Shape,
    dtype: torch.dtype = torch.bfloat16,
    reproducible: bool = True,
    quantization: str | None = None,
) -> str:
    gpu = MetaGpu(sm)
    with compiling_for(sm) as kernels:
        checkpoint = RandomCheckpoint(gpu.device, dtype)
        engine = random_engine(
            shape | {"num_hidden_layers": 1},
            CudaOps(gpu, reproducible),
            checkpoint,
            kv_tokens=1 << 18,
            quantization=quantization,
        )
        at_start, vocab_size = set(kernels), shape["vocab_size"]
        for length in (1, 2, 16, 17, 100, 200, 333, 640, 1100, 2500, 9000):
            run(engine, request("alone", length, vocab_size, max_tokens=2, prompt_logprobs=length % 3))
        options = {"top_k": 5, "logprobs": 16, "n": 2, "presence_penalty": 1, "allowed_token_ids": (0, 1)}
        run(
            engine,
            *(request(str(i), 50, vocab_size, max_tokens=1 + i % 9, **(options if i % 2 else {})) for i in range(200)),
        )
    late = [kernel.name for hash, kernel in kernels.items() if hash not in at_start]
    assert not late, f"compiled after the warm-up: {late}"
    for kernel in kernels.values():
        assert kernel.metadata.shared <= gpu.shared_bytes, f"{kernel.name} needs {kernel.metadata.shared} shared bytes"
        if sm == 90 and kernel.name in _HOT:
            assert not (spilled := _stack_bytes(kernel)), f"{kernel.name} spills {spilled} bytes"
        if sm == 90 and kernel.name in ("matmul", "attention"):
            ptx = kernel.asm["ptx"]
            assert "wgmma.mma_async" in ptx and "mma.sync" not in ptx, f"{kernel.name} is not all wgmma"
    return (
        f"{len(kernels)} variants, up to {max(kernel.metadata.shared for kernel in kernels.values()) >> 10} KiB shared"
    )


def _stack_bytes(kernel: Any) -> int:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.findall(r"STACK:(\d+)", usage)[0])
