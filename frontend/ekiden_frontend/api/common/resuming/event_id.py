"""The id of an event in a resumable stream, and its text.

Its checksum finds damage, and is no signature: frontends share no secret. So an id is a caller's input like any other.
"""

import base64
import struct
import zlib
from typing import NamedTuple, Self

from ekiden_frontend.http.request_ids import MAX_REQUEST_ID_CHARS, is_valid_id
from ekiden_transport.errors import InvalidRequestError

HEADER = "Last-Event-ID"
SEED_BYTES = 12
DIGEST_BYTES = 8

_PREFIX = "ek1."  # With the version of the format.
_FIELDS = struct.Struct(f"!{SEED_BYTES}sIh{DIGEST_BYTES}s{DIGEST_BYTES}s{DIGEST_BYTES}sQ{DIGEST_BYTES}si?")
_CHECKSUM_BYTES = 4
_MAX_CHARS = len(_PREFIX) + (_FIELDS.size + MAX_REQUEST_ID_CHARS + _CHECKSUM_BYTES) * 4 // 3 + 1
_MINUTES_PER_DAY = 24 * 60


class EventId(NamedTuple):
    """All that another frontend needs, beside the request, to make a reply again and go on after one event."""

    seed: bytes  # From which come the ids of tool calls, and the seeds of prompts that have none.
    created_s: int  # Since the epoch.
    utc_offset_minutes: int  # The first frontend's, for a chat template that writes the date.
    request_digest: bytes  # Of the route and the body.
    model_digest: bytes  # Of the fingerprint, the adapter, and what replies call those.
    prompt_digest: bytes  # Of the tokens and the sampling that the server made of the body.
    position: int  # How many events there have been, with this one.
    events_digest: bytes  # Of those events.
    num_cached_tokens: int  # What the usage says, or -1 until that is known.
    is_repeatable: bool  # False from the point at which making the reply again would give other events.
    base_id: str

    def encode(self) -> str:
        data = _FIELDS.pack(*self[:-1]) + self.base_id.encode()
        data += zlib.crc32(data).to_bytes(_CHECKSUM_BYTES)
        return _PREFIX + base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    @classmethod
    def parse(cls, text: str) -> Self:
        """The id with exactly this text, or else `InvalidRequestError`."""
        if not text.startswith(_PREFIX) or len(text) > _MAX_CHARS:
            raise InvalidRequestError(f"{HEADER} is not the id of an event of this release of Ekiden", HEADER)
        damaged = InvalidRequestError(f"{HEADER} is damaged; send the id exactly as the event had it", HEADER)
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")[:-_CHECKSUM_BYTES]
            id = cls._make((*_FIELDS.unpack_from(data), data[_FIELDS.size :].decode()))
        except (ValueError, struct.error):
            raise damaged from None
        is_in_range = abs(id.utc_offset_minutes) < _MINUTES_PER_DAY and id.num_cached_tokens >= -1 and id.position > 0
        if id.encode() != text or not (is_in_range and is_valid_id(id.base_id)):  # Encoding it checks the checksum.
            raise damaged
        return id
