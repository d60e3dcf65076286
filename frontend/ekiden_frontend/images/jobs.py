"""What the frontend asks of the helper process that decodes images, and what that answers."""

from msgspec import Struct

from ekiden_transport.protocol.messages import ImageFormat

DECODE_CPU_S = 20


class Job(Struct):
    """A request to decode the file in the next frame, within `room_bytes` of memory."""

    format: ImageFormat
    splits: bool
    room_bytes: int
    only_measures: bool = False  # Read its header, and decode nothing.


class Outcome(Struct):
    """The answer to a `Job`. The tiles are in the next frames."""

    num_bytes: int = 0  # The memory that decoding takes, for a job that only measures.
    digest: bytes = b""
    num_columns: int = 0
    problem: str = ""


def too_large(room_bytes: int) -> str:
    return f"decoding it takes more than the {room_bytes >> 20} MiB of memory that this request has room for"
