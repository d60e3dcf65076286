"""Runs the real engine with no GPU: its tensors are meta tensors, and its launches only compile.

Triton's own launcher specialises each kernel, since a hand-written signature would build another. Use this in a
process of its own, without TRITON_INTERPRET.
"""

import contextlib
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
from ekiden_engine.checkpoint.weights import Checkpoint
from ekiden_transport.kv.pool import Completion, Done

# SMs, and the KiB of shared memory for one program: A100, A10, L40S, H100, B200 and RTX 5090.
TARGETS = {80: (108, 163), 86: (72, 99), 89: (142, 99), 90: (132, 227), 100: (148, 227), 120: (170, 99)}


class NoHostTensors(TorchDispatchMode):
    """Meta tensors already refuse to be read. This also refuses whatever mixes in the host's."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        assert all(each.is_meta for each in tree_leaves((args, kwargs, result)) if torch.is_tensor(each)), (
            f"host tensor in {op}"
        )
        return result


class MetaGpu(Gpu):
    """A GPU of one architecture that has its limits and no memory, so that kernels can be compiled for it."""

    def __init__(self, sm: int) -> None:
        num_sms, shared_kib = TARGETS[sm]
        cuda = mock.MagicMock(spec=torch.cuda)
        cuda.get_device_properties.return_value = SimpleNamespace(
            name="none",
            uuid="none",
            major=sm // 10,
            minor=sm % 10,
            multi_processor_count=num_sms,
            shared_memory_per_block_optin=shared_kib << 10,
        )
        cuda.mem_get_info.return_value, cuda.memory_reserved.return_value = (1 << 50, 1 << 50), 0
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


class MetaCheckpoint(Checkpoint):
    """Gives matrices that have a shape and a type, and no values. Vectors are real, since the loaders read some."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__([])
        self._dtype = dtype

    def read(self, name: str, *shape: int) -> Tensor:
        return torch.ones(shape, dtype=self._dtype, device="cpu" if len(shape) == 1 else "meta")
