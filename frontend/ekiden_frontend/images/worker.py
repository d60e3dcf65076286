"""The helper process in which images are decoded.

A header tells what the pixels will take, but not the metadata or the decoder's time, and some decoders hold the GIL.
Here a file can do no more than use up its limits.
"""

import io

import msgspec

from ekiden_frontend.helpers.process import limited, serve_messages
from ekiden_frontend.images.decoding import open_picture
from ekiden_frontend.images.jobs import DECODE_CPU_S, Job, Outcome, too_large
from ekiden_frontend.images.tiling import cut_into_tiles
from ekiden_transport.errors import InvalidRequestError

_SLACK_BYTES = 8 << 20  # For what the estimate from a header leaves out.


def _run(job: Job, file: io.BytesIO) -> tuple[Outcome, list[bytes]]:
    try:
        with limited(DECODE_CPU_S, job.room_bytes + _SLACK_BYTES):
            if job.only_measures:
                return Outcome(num_bytes=open_picture(file, job.format, job.room_bytes).num_bytes), []
            image, num_columns = cut_into_tiles(file, job.format, job.splits, job.room_bytes)
            return Outcome(digest=image.digest, num_columns=num_columns), image.tiles
    except InvalidRequestError as error:
        problem = str(error)
    except MemoryError:
        problem = too_large(job.room_bytes)
    except Exception as error:  # Each decoder raises its own.
        problem = f"it is broken: {error}"
    return Outcome(problem=problem[:500].encode(errors="replace").decode()), []


def _answer(frames: list[bytes]) -> list[bytes]:
    file = io.BytesIO(frames.pop())
    outcome, tiles = _run(msgspec.msgpack.decode(frames.pop(), type=Job), file)
    return [msgspec.msgpack.encode(outcome), *tiles]


if __name__ == "__main__":
    serve_messages(_answer)
