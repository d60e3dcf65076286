"""What a trainer says of the tensors that it broadcasts, in vLLM's words, and the messages to their receiver."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_TENSORS = 200_000  # In one update.
MAX_TENSOR_NAME_CHARS = 512
MAX_TENSOR_BYTES = 16 << 30
MAX_PACKED_BYTES = 8 << 30

Backend = Literal["nccl", "gloo"]
_Shape = Annotated[list[Annotated[int, Meta(ge=0, le=2**31 - 1)]], Meta(max_length=8)]


class InitInfo(Struct, frozen=True):
    """How to join a trainer's group. The trainer's ranks come first, and the one receiver has the last."""

    master_address: Annotated[str, Meta(min_length=1, max_length=253, pattern=r"^[\w.:%-]+$")]
    master_port: Annotated[int, Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, Meta(ge=1, le=4095)] = 1
    world_size: Annotated[int, Meta(ge=2, le=4096)] = 2
    packed: bool = False  # Whether tensors come laid end to end in buffers, and not one in each broadcast.
    packed_buffer_size_bytes: Annotated[int, Meta(ge=1024, le=MAX_PACKED_BYTES)] = 1 << 30
    backend: Backend | None = None  # By default, NCCL if the engines are on GPUs.


class UpdateInfo(Struct, frozen=True):
    """The tensors that are about to be broadcast, in order. With no names, they are those of the last time."""

    names: Annotated[list[Annotated[str, Meta(max_length=MAX_TENSOR_NAME_CHARS)]], Meta(max_length=MAX_TENSORS)] = []
    dtype_names: Annotated[list[Annotated[str, Meta(max_length=32)]], Meta(max_length=MAX_TENSORS)] = []
    shapes: Annotated[list[_Shape], Meta(max_length=MAX_TENSORS)] = []
    src: Annotated[int, Meta(ge=0, le=4095)] = 0
    packed: bool = False  # Refused: it is where an old vLLM says so, whose layout is another.


class Join(Struct, tag=True):
    """Join the trainer's group."""

    info: InitInfo
    gpu_index: int | None  # None for Gloo.


class Start(Struct, tag=True):
    """Begin to write new weights into `folder`. `base` has the current ones."""

    folder: str
    base: str | None


class Receive(Struct, tag=True):
    """Receive some tensors."""

    info: UpdateInfo


class Finish(Struct, tag=True):
    """Complete the folder with the tensors that were not sent."""


class Answer(Struct):
    """A receiver's answer to a command, or its sign of progress on one."""

    is_last: bool = True
    error: str | None = None
    has_left: bool = False  # Whether the error has broken the group.


UpdateCommand = Start | Receive | Finish
