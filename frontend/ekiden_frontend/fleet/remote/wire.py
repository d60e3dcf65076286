"""How one Ekiden server carries an engine's messages to another over HTTP. Both ends use this, and it is private.

A POST to `OPEN_PATH` opens a request, and its reply is a stream of `Outputs`. Hanging up aborts the request. A POST to
`CONTROL_PATH` names a request that is open, to start it or to abort one of its choices.

An opening names the fingerprint that it expects in `If-Match`. The server may have been replaced, or have adopted new
weights, since the caller's last health check, and no stream must be begun with one model and ended with another.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.fingerprint import fingerprint_digest
from ekiden_transport.protocol.messages import Abort, Opening, Outputs, StartGenerate, opened_request, with_request

T = TypeVar("T")

OPEN_PATH = "/internal/v1/open"
CONTROL_PATH = "/internal/v1/control"
MEDIA_TYPE = "application/msgpack"
OTHER_FINGERPRINT = 412

_LENGTH_BYTES = 4
_encoder = msgspec.msgpack.Encoder()
_outputs_decoder = msgspec.msgpack.Decoder(Outputs)


class ImageFile(Struct, frozen=True):
    """A picture as its user sent it."""

    data: bytes
    splits: bool  # Whether it may be cut into tiles.


class OpenBody(Struct, frozen=True):
    """A message that opens a request. Its pictures go beside it as files, which are far smaller than their tiles."""

    message: Opening
    image_files: list[ImageFile] = []


class ControlBody(Struct, frozen=True):
    """A message about a request that is open."""

    message: StartGenerate | Abort


def fingerprint_tag(fingerprint: dict[str, str]) -> str:
    return f'"{fingerprint_digest(fingerprint)}"'


def encode_opening(message: Opening) -> bytes:
    request = opened_request(message)
    files = [ImageFile(image.source, splits=len(image.tiles) > 1) for image in request.images]
    return _encoder.encode(OpenBody(with_request(message, replace(request, images=[])), files))


def encode_control(message: StartGenerate | Abort) -> bytes:
    return _encoder.encode(ControlBody(message))


def decode_body(data: bytes | bytearray, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not a message for an engine: {error}") from None


def write_frame(outputs: Outputs) -> bytes:
    """One piece of a reply: a length, and then that many bytes of msgpack."""
    data = _encoder.encode(outputs)
    return len(data).to_bytes(_LENGTH_BYTES) + data


async def read_frames(read_exactly: Callable[[int], Awaitable[bytes]]) -> AsyncIterator[Outputs]:
    """The pieces of a reply. It goes on until `read_exactly` raises, so the caller stops at the request's end."""
    while True:
        length = int.from_bytes(await read_exactly(_LENGTH_BYTES))
        yield _outputs_decoder.decode(await read_exactly(length))
