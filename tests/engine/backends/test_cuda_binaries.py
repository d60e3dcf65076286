"""A direct launch takes the binary and the arguments that Triton's own launcher would."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from ekiden_engine.backends.cuda.binaries import Binaries
from ekiden_engine.backends.cuda.forms import Form


def source(x, count, other, width: tl.constexpr, depth: tl.constexpr = 4):
    pass


@pytest.fixture
def launches(monkeypatch):
    """What reaches the driver. All before it is Triton's own, but for the compiler."""
    seen = []

    def compile_nothing(kernel, key, signature, device, *_):
        binary = kernel.device_caches[device][0][key] = CompiledKernel.__new__(CompiledKernel)
        vars(binary).update(module=1, function=key, packed_metadata=(), name="source", src=None)
        binary._run = lambda *given: seen.append((given[:5], [id(x) if torch.is_tensor(x) else x for x in given[9:]]))
        return binary

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 7,
    )
    monkeypatch.setattr(triton.JITFunction, "_do_compile", compile_nothing)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    return seen


def test_every_kind_of_launch_reaches_the_driver_as_it_does_through_triton(launches):
    x, kernel, binaries = torch.zeros(64), triton.JITFunction(source), Binaries()
    numbers = 0, 1, 1.0, True, 2, 16, 17, -16, 1 << 31, 1 << 63, None
    cases = [((x, number, x, 8), {}) for number in numbers]
    cases += [((x, 2, other, 8), {}) for other in (x[1:], x[4:], x.half(), None)]
    cases += [((x, 2, x, width), {}) for width in (16, "text", (1, 2), Form(32, 32), Form(64, 32))]
    cases += [((x, 2, x), {"depth": 2, "width": 8}), ((x, 2, x), {"width": 2, "depth": 8})]
    cases += [((x, 2, x, 8), {name: value}) for name in ("num_warps", "num_stages") for value in (1, 2)]
    cases += [((x, 2, x, 8), {"launch_pdl": value}) for value in (True, False)]
    for arguments, options in cases:
        kernel[3, 2](*arguments, **options)
    expected = launches.copy()

    with mock.patch.object(kernel, "run", wraps=kernel.run) as through_triton:
        for _ in range(2):
            launches.clear()
            through_triton.reset_mock()
            for arguments, options in cases:
                binaries.launch(kernel, (3, 2), arguments, options)
            assert launches == expected
    assert not through_triton.called


def test_a_tensor_that_is_given_by_name_or_in_a_tuple_is_not_remembered(launches):
    x, kernel, binaries = torch.zeros(64), triton.JITFunction(source), Binaries()
    first, second = x.clone(), x.clone()
    for other in (first, second):
        binaries.launch(kernel, (1,), (x, 2), {"other": other, "width": 8})
        binaries.launch(kernel, (1,), (x, 2, (other, 1), 8), {})
    assert launches[2][1][2] == id(second)
    assert launches[3][1][2][0] is second
