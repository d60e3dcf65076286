"""Mends Triton's interpreter, speeds it up, and makes it refuse to touch memory that a kernel was not given."""

import dataclasses
import weakref
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_raw_ranges = []
_argument_ranges = []
_patched_modules = set()
# It would do each integer operation again in 64 bits, for an assertion that is switched off.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)


def allow(address, num_bytes, owner):
    """Let kernels reach memory by its address, for as long as its owner lives."""
    _raw_ranges.append(span := (address, address + num_bytes))
    weakref.finalize(owner, _raw_ranges.remove, span)


def _checked_mask(pointers, mask):
    mask = interpreter.TensorHandle(mask.data.astype(bool), tl.int1)  # A broadcast comparison comes as integers.
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    assert _are_allowed(pointers.data[mask.data], size), "a kernel went out of bounds"
    return mask


def _are_allowed(addresses, size):
    if not addresses.size:
        return True
    ranges, lowest, highest = _argument_ranges + _raw_ranges, int(addresses.min()), int(addresses.max())
    if any(start <= lowest and highest + size <= end for start, end in ranges):  # As nearly every access is.
        return True
    is_inside = np.zeros(addresses.shape, bool)
    for start, end in ranges:
        is_inside |= (addresses >= start) & (addresses + size <= end)
    return is_inside.all()


def _span(tensor):
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + extent * tensor.element_size() * (tensor.numel() > 0)


def _wrap(owner, name):
    def decorate(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return decorate


@_wrap(interpreter.GridExecutor, "__call__")
def _note_arguments(launch, self, *args, **kwargs):
    _argument_ranges[:] = [_span(each) for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
    with np.errstate(all="ignore"):
        return launch(self, *args, **kwargs)


@_wrap(interpreter.InterpreterBuilder, "create_masked_load")
def _load(load, self, pointers, mask, *args, **kwargs):
    return load(self, pointers, _checked_mask(pointers, mask), *args, **kwargs)


@_wrap(interpreter.InterpreterBuilder, "create_masked_store")
def _store(store, self, pointers, value, mask, *args, **kwargs):
    return store(self, pointers, value, _checked_mask(pointers, mask), *args, **kwargs)


@_wrap(interpreter.InterpreterBuilder, "create_dot")
def _dot(_, self, a, b, sums, *args, **kwargs):
    """numpy's float32 sums vary with a tile's shape, as the hardware's do not. In float64 that is rounded away.

    Like the hardware, it rounds after a fixed number of inputs, however many the tile has.
    """
    left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), sums.data
    for start in range(0, len(right), 64):
        total = (left[:, start : start + 64] @ right[start : start + 64] + total).astype(np.float32)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


@_wrap(interpreter.InterpreterBuilder, "create_fma")
def _fma(_, self, a, b, c):
    """It would round the product, and so hide the difference that fusing makes."""
    total = a.data.astype(np.float64) * b.data + c.data
    return interpreter.TensorHandle(total.astype(c.data.dtype), c.dtype.scalar)


@_wrap(interpreter, "_convert_float")
def _convert(convert, values, source, target, mode):
    if (source, target) == (tl.float32, tl.bfloat16):  # It would truncate.
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
    if (source, target) == (tl.bfloat16, tl.float32):  # It would take each number apart.
        return values.view(np.uint16).astype(np.uint32) << 16
    return convert(values, source, target, mode)


@_wrap(interpreter, "_patch_lang_tensor")
def _allow_loop_bounds(patch, tensor, scope):
    """Triton 3.6 cannot loop to a run-time value under numpy 2.4."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda each: int(each.handle.data.item()))


@_wrap(interpreter, "_patch_lang")
def _patch_once(patch, function):
    """It would swap the whole language at every call of every function, which takes most of a kernel's time.

    Nothing is compiled in a process that interprets, so the swap can stand.
    """
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        patch(function)
    return SimpleNamespace(restore=lambda: None)


# The rest only saves time. Every operation makes several tensors and types, and Triton works each out from nothing,
# although a kernel has only a few kinds. The first of each kind is still made by Triton, and the others copy it.
_block_types, _tensors, _numpy_types = {}, {}, {}
_make_block_type, _make_tensor = tl.block_type.__init__, tl.tensor.__init__
_find_numpy_type = interpreter._get_np_dtype


def _copy_block_type(self, element_ty, shape):
    kind = element_ty.name, *map(int, shape)
    if kind not in _block_types:
        _make_block_type(self, element_ty, shape)
        _block_types[kind] = vars(self).copy()
    self.__dict__ = _block_types[kind].copy()


def _copy_tensor(self, handle, type):
    if type.name not in _tensors:
        _make_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    self.__dict__ = _tensors[type.name].copy()
    self.handle = handle


def _recall_numpy_type(type):
    if type.name not in _numpy_types:
        _numpy_types[type.name] = _find_numpy_type(type)
    return _numpy_types[type.name]


tl.block_type.__init__, tl.tensor.__init__ = _copy_block_type, _copy_tensor
interpreter._get_np_dtype = _recall_numpy_type
