"""How a message crosses a helper's pipes: the number of its frames, and then each frame with its length in front."""

from collections.abc import Sequence
from typing import IO


def write_message(pipe: IO[bytes], frames: Sequence[bytes]) -> None:
    pipe.write(len(frames).to_bytes(4))
    for frame in frames:
        pipe.write(len(frame).to_bytes(4))
        pipe.write(frame)
    pipe.flush()


def read_message(pipe: IO[bytes]) -> list[bytes]:
    """The frames of the next message. Raise `EOFError` if the other end has gone."""

    def read(num_bytes: int) -> bytes:
        data = pipe.read(num_bytes)
        if len(data) < num_bytes:
            raise EOFError
        return data

    return [read(int.from_bytes(read(4))) for _ in range(int.from_bytes(read(4)))]
