import contextlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ekiden_transport.protocol import codec
from ekiden_transport.protocol.messages import Abort, Image, Outputs, PrepRecv, TokenLogprobs, TokenOutput
from tests.support.engines import request

SUBMIT = request("r", [1, 2], priority=-3, cache_salt="s", seed=2**64 - 1, logit_bias={5: 0.1}, stop_token_ids=(4,))


@given(st.floats(allow_nan=False, width=32))
def test_messages_arrive_unchanged(logprob):
    outputs = Outputs([TokenOutput("r", 1, [3], [TokenLogprobs(3, logprob, 2, [(4, logprob)])], "stop")])
    assert codec.decode_from_engine(codec.encode(outputs)) == outputs
    assert codec.decode_to_engine(codec.encode(SUBMIT)) == SUBMIT


def test_the_wire_form_is_named_fields_and_unknown_ones_are_ignored():
    body = msgspec.msgpack.encode({"type": "Abort", "request_id": "r", "added_later": 1})
    assert codec.decode_to_engine([b"ekiden/1", body]) == Abort("r")
    with pytest.raises(codec.VersionMismatchError, match="ekiden/2"):
        codec.decode_to_engine([b"ekiden/2", body])


def test_tiles_in_frames_of_their_own_arrive_in_order_and_are_not_copied():
    images = [Image([b"a", b"b"], b"1"), Image([b"c"], b"2")]
    submit = msgspec.structs.replace(SUBMIT, images=images)
    for message in (PrepRecv(submit, 1), submit):
        frames = list(map(memoryview, codec.encode_with_tile_frames(message)))
        assert codec.decode_to_engine(frames) == codec.decode_to_engine(codec.encode(message)) == message
    assert codec.decode_to_engine(frames).images[1].tiles[0].obj is images[1].tiles[0]
    for wrong in (frames[:-1], [*frames, b"d"], [*codec.encode(Abort("r")), b"a"]):
        with pytest.raises(codec.MalformedMessageError):
            codec.decode_to_engine(wrong)


@settings(max_examples=500)
@given(st.integers(0, 200), st.integers(0, 4), st.binary(max_size=8))
def test_a_damaged_message_is_malformed_or_well_typed(at, num_lost, inserted):
    version, body = codec.encode(SUBMIT)
    with contextlib.suppress(codec.MalformedMessageError):
        message = codec.decode_to_engine([version, body[:at] + inserted + body[at + num_lost :]])
        assert all(isinstance(token_id, int) for token_id in message.prompt_token_ids)


@given(st.lists(st.binary(max_size=40), max_size=3))
def test_arbitrary_bytes_are_malformed_for_every_decoder(frames):
    for decode in (codec.decode_to_engine, codec.decode_from_engine, codec.decode_from_peer):
        for attempt in (frames, [codec.VERSION_FRAME, *frames]):
            with pytest.raises(codec.MalformedMessageError):
                decode(attempt)
