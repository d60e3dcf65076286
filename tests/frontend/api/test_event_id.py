"""The text of a resumable stream's id gives back its fields, and any other text is refused."""

import asyncio
import base64
import contextlib
import string
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from starlette.requests import Request

from ekiden_frontend.api.common.resuming.event_id import EventId
from ekiden_frontend.api.common.resuming.resumption import CannotResumeError, Resumption, read_resumption
from ekiden_frontend.http.request_ids import is_valid_id
from ekiden_transport.errors import InvalidRequestError

DIGESTS = st.binary(min_size=8, max_size=8)
IDS = st.builds(
    EventId,
    seed=st.binary(min_size=12, max_size=12),
    created_s=st.integers(0, 2**32 - 1),
    utc_offset_minutes=st.integers(-1439, 1439),
    **dict.fromkeys(["request_digest", "model_digest", "prompt_digest", "events_digest"], DIGESTS),
    position=st.integers(1, 2**64 - 1),
    num_cached_tokens=st.integers(-1, 2**31 - 1),
    base_id=st.text(string.ascii_letters + string.punctuation, min_size=1, max_size=256),
)
LONGEST = EventId(bytes(12), 0, 0, bytes(8), bytes(8), bytes(8), 1, bytes(8), 0, True, "x" * 256)


@given(IDS)
@example(LONGEST)
def test_an_id_survives_its_text(id):
    assert EventId.parse(id.encode()) == id
    assert len(id.encode()) <= 440


@given(IDS, st.data())
def test_any_small_damage_is_found(id, data):
    text = id.encode()
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.integers(start, start + 3) | st.just(len(text)))
    damaged = text[:start] + data.draw(st.text(max_size=2) | st.text(text, max_size=2)) + text[end:]
    if damaged != text:
        with pytest.raises(InvalidRequestError, match="Last-Event-ID"):
            EventId.parse(damaged)


@given(st.sampled_from([b"", b"ek1."]), st.binary(max_size=600))
def test_arbitrary_bytes_are_refused(prefix, data):
    with pytest.raises(InvalidRequestError, match="Last-Event-ID"):
        EventId.parse((prefix + data).decode("latin-1"))  # As a header is read.


@given(IDS, st.integers(0, 90), st.binary(max_size=6))
@example(LONGEST, 16, b"\x7f\xff")
@example(LONGEST, 64, b"\r\n")
def test_arbitrary_bytes_under_a_right_checksum_are_refused_or_fit_for_use(id, place, noise):
    data = base64.urlsafe_b64decode(id.encode()[4:] + "==")[:-4]
    data = data[:place] + noise + data[place + len(noise) :]
    text = "ek1." + base64.urlsafe_b64encode(data + zlib.crc32(data).to_bytes(4)).decode().rstrip("=")
    with contextlib.suppress(InvalidRequestError):
        parsed = EventId.parse(text)
        assert parsed.encode() == text
        assert is_valid_id(parsed.base_id)
        assert Resumption(b"", b"", parsed.created_s, parsed.utc_offset_minutes).local_time.year >= 1969


def test_a_router_of_other_servers_gives_no_ids_and_takes_none():
    def read(name, value):
        request = Request({"type": "http", "headers": [(name, value.encode())]})
        return asyncio.run(read_resumption(SimpleNamespace(info=SimpleNamespace(fingerprint={})), request, {}))

    assert read(b"ekiden-resumable", "1") is None
    with pytest.raises(CannotResumeError, match="do not promise the same answer"):
        read(b"last-event-id", LONGEST.encode())
