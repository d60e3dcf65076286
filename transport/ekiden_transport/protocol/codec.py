"""Encodes messages as ZeroMQ frames, and decodes them.

A message on the wire is two frames: the protocol version, then the message as msgpack. KV bytes take a third, and
the tiles of a request's pictures may take one each, so that neither end has to copy them.
"""

from collections.abc import Sequence
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from ekiden_transport.protocol.messages import FromEngine, Image, Opening, ToEngine, opened_request, with_request
from ekiden_transport.protocol.peer_messages import Blocks, PeerMessage

VERSION_FRAME = b"ekiden/1"

_encoder = msgspec.msgpack.Encoder()
_to_engine: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)
_from_engine: msgspec.msgpack.Decoder[FromEngine] = msgspec.msgpack.Decoder(FromEngine)
_from_peer: msgspec.msgpack.Decoder[PeerMessage] = msgspec.msgpack.Decoder(PeerMessage)


class MalformedMessageError(Exception):
    """The frames are not a message. `request_id` is set if they were meant to open or start a request with that id."""

    def __init__(self, message: str, request_id: str | None = None) -> None:
        super().__init__(message)
        self.request_id = request_id


class VersionMismatchError(MalformedMessageError):
    """The peer speaks another version of the protocol."""


class _Envelope(msgspec.Struct):
    """Just enough of a message to find its request's id when the rest cannot be decoded."""

    type: str = ""
    request_id: str | None = None
    request: "_Envelope | None" = None


_ANSWERED = ("Submit", "PrepRecv", "RemoteSend", "StartGenerate")
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def encode(message: ToEngine | FromEngine) -> list[bytes]:
    return [VERSION_FRAME, _encoder.encode(message)]


def encode_with_tile_frames(message: Opening) -> list[bytes]:
    """Leave each tile empty in the message, and send it as a further frame. An engine has no use for the files."""
    request = opened_request(message)
    hollow = [Image([b""] * len(image.tiles), image.digest) for image in request.images]
    tiles = [tile for image in request.images for tile in image.tiles]
    return [*encode(with_request(message, replace(request, images=hollow))), *tiles]


def decode_to_engine(frames: Sequence[bytes | memoryview]) -> ToEngine:
    message: ToEngine = _decode([bytes(frame) for frame in frames[:2]], _to_engine)
    if len(frames) == 2:
        return message
    if not isinstance(message, Opening):
        raise MalformedMessageError("only a request's tiles take further frames")
    request = opened_request(message)
    if len(frames) - 2 != sum(len(image.tiles) for image in request.images):
        raise MalformedMessageError("each tile must have a frame, or none", request.request_id)
    tiles = iter(cast(Sequence[bytes], frames[2:]))  # A view reads as bytes do.
    images = [replace(image, tiles=[next(tiles) for _ in image.tiles]) for image in request.images]
    return with_request(message, replace(request, images=images))


def decode_from_engine(frames: Sequence[bytes]) -> FromEngine:
    message: FromEngine = _decode(frames, _from_engine)
    return message


def encode_for_peer(message: PeerMessage) -> list[Any]:
    if isinstance(message, Blocks):
        return [VERSION_FRAME, _encoder.encode(Blocks(message.pull_id)), message.data]
    return [VERSION_FRAME, _encoder.encode(message)]


def decode_from_peer(frames: Sequence[memoryview]) -> PeerMessage:
    message: PeerMessage = _decode([bytes(frame) for frame in frames[:2]], _from_peer)
    if len(frames) != (3 if isinstance(message, Blocks) else 2):
        raise MalformedMessageError("only Blocks has a third frame")
    return Blocks(message.pull_id, frames[2]) if isinstance(message, Blocks) else message


def _decode(frames: Sequence[bytes], decoder: msgspec.msgpack.Decoder[Any]) -> Any:
    if frames and frames[0] != VERSION_FRAME and frames[0].startswith(b"ekiden/"):
        raise VersionMismatchError(f"the peer speaks protocol {frames[0][:32]!r}, and this side {VERSION_FRAME!r}")
    if len(frames) != 2 or frames[0] != VERSION_FRAME:
        raise MalformedMessageError("a message must be a version frame and a body")
    try:
        return decoder.decode(frames[1])
    except _UNDECODABLE as error:
        raise MalformedMessageError(str(error), _submitted_id(frames[1])) from None


def _submitted_id(body: bytes) -> str | None:
    """The id of the request that a malformed message was meant to open or start, so that it can be refused."""
    try:
        envelope = msgspec.msgpack.decode(body, type=_Envelope)
    except _UNDECODABLE:
        return None
    if envelope.type not in _ANSWERED:
        return None
    if envelope.request is not None:
        return envelope.request.request_id
    return envelope.request_id
