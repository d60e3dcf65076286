"""The bounds that an engine holds its ZeroMQ clients to."""

import pytest
from msgspec.structs import replace

from ekiden import InvalidRequestError
from ekiden_transport.protocol.messages import Image, ImageFormat
from ekiden_transport.protocol.validation import accept_request
from tests.support.engines import make_info, request

INFO = make_info(vocab_size=500_000, max_model_len=10**6, kv_tokens=10**6, image_format=ImageFormat(5, 1, 1, 1, False))
PLAIN = request("a", [5])


@pytest.mark.parametrize(
    ("name", "bound", "make"),
    [
        ("allowed_token_ids", 400_000, lambda size: request("a", [5], allowed_token_ids=(5,) * size)),
        ("logit_bias", 400_000, lambda size: request("a", [5], logit_bias=dict.fromkeys(range(size), 1.0))),
        ("stop_token_ids", 128, lambda size: request("a", [5], stop_token_ids=(5,) * size)),
        ("bad_words", 1024, lambda size: request("a", [5], bad_words_token_ids=((5,) * size,))),
        ("grammar", 2 << 20, lambda size: request("a", [5], grammar="a" * size)),
        ("prompt_logprobs", 50_000, lambda size: request("a", [5] * size, prompt_logprobs=19)),
        ("logprobs", 20, lambda size: request("a", [5], logprobs=size)),
        ("weights", 64, lambda size: replace(PLAIN, weights="a" * size)),
        ("request_id", 2048, lambda size: request("a" * size, [5])),
        ("cache_salt", 128, lambda size: request("a", [5], cache_salt="a" * size)),
        ("kv_ticket", 4096, lambda size: replace(PLAIN, kv_ticket="a" * size)),
        ("digest", 64, lambda size: replace(PLAIN, images=[Image([b"rgb"], bytes(size))])),
        ("source", 32 << 20, lambda size: replace(PLAIN, images=[Image([b"rgb"], b"", bytes(size))])),
    ],
)
def test_a_field_is_accepted_at_its_bound_and_named_past_it(name, bound, make):
    accept_request(make(bound), INFO)
    with pytest.raises(InvalidRequestError, match=rf"{name}.*\d\d"):
        accept_request(make(bound + 1), INFO)


@pytest.mark.parametrize("name", ["logprobs", "prompt_logprobs"])
def test_an_engine_may_raise_its_bound_on_logprobs(name):
    info = replace(INFO, max_logprobs=100)
    accept_request(request("a", [5], **{name: 100}), info)
    with pytest.raises(InvalidRequestError, match=f"{name} must be between 0 and 100"):
        accept_request(request("a", [5], **{name: 101}), info)
