"""The few calls that go straight to NVIDIA's driver, through ctypes.

A launcher asks what the host has without importing torch, and creates no context, so it takes no GPU memory. A link
maps another engine's pool here because ctypes lets go of the interpreter's lock meanwhile, and CuPy does not.
"""

import ctypes
from typing import Any, NamedTuple

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_LAZY_PEER_ACCESS = 1


class DriverError(RuntimeError):
    """The driver is there, and has refused a call."""


class Card(NamedTuple):
    """A GPU, as the driver describes it."""

    number: int  # Among those that CUDA_VISIBLE_DEVICES leaves.
    name: str
    capability: tuple[int, int]
    memory_bytes: int


class _IpcHandle(ctypes.Structure):
    """The driver's `CUipcMemHandle`, which is passed by value."""

    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def list_cards() -> list[Card]:
    """The visible GPUs, of which there are none if there is no driver. Raise `DriverError` if it fails to start."""
    try:
        if _library().cuInit(0) == _NO_DEVICE:
            return []
    except OSError:
        return []
    _call("cuInit", 0)
    return [_describe(number) for number in range(_ask_int("cuDeviceGetCount"))]


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver was made for. It runs any release with the same major number."""
    major, rest = divmod(_ask_int("cuDriverGetVersion"), 1000)
    return major, rest // 10


def open_ipc_handle(handle: bytes) -> int:
    """Map another process's allocation into the calling thread's context, and return its address."""
    address = ctypes.c_uint64()
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)
    return address.value


def close_ipc_handle(address: int) -> None:
    _call("cuIpcCloseMemHandle", ctypes.c_uint64(address))


def _describe(number: int) -> Card:
    device = _ask_int("cuDeviceGet", number)
    name = ctypes.create_string_buffer(256)
    memory_bytes = ctypes.c_size_t()
    _call("cuDeviceGetName", name, len(name), device)
    _call("cuDeviceTotalMem_v2", ctypes.byref(memory_bytes), device)
    major, minor = (_ask_int("cuDeviceGetAttribute", each, device) for each in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return Card(number, name.value.decode(), (major, minor), memory_bytes.value)


def _ask_int(function: str, *arguments: Any) -> int:
    """Call a driver function that returns an integer through its first argument."""
    answer = ctypes.c_int()
    _call(function, ctypes.byref(answer), *arguments)
    return answer.value


def _call(function: str, *arguments: Any) -> None:
    library = _library()
    if status := getattr(library, function)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{function} gave error {status}: {(text.value or b'unknown').decode()}")


def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
