"""The prefix cache, tickets and the router's index agree on which requests may share KV."""

import random

import pytest
from msgspec.structs import fields, replace

from ekiden_frontend.fleet.prefixes import PrefixIndex
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.kv.events import BlockStored
from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import Image, ImageFormat
from tests.support.engines import Collector, request, run
from tests.support.fake_model import fake_engine

IMAGE_TOKEN_ID = 49
FORMAT = ImageFormat(IMAGE_TOKEN_ID, tokens_per_tile=2, tile_size=1, longest_edge=1, splits=False)


def random_image(rng):
    return Image([rng.randbytes(3)], rng.randbytes(32))


def random_subject(rng):
    """Its two pictures fill its first block, so that a change in either leaves nothing to share."""
    prompt = [IMAGE_TOKEN_ID] * 4 + rng.choices(range(1, 40), k=rng.randrange(1, 30))
    subject = request("first", prompt, cache_salt=rng.choice([None, "a", "b"]), max_tokens=1, seed=0)
    return replace(subject, images=[random_image(rng), random_image(rng)])


def with_another_image(rng, subject):
    images = subject.images.copy()
    images[rng.randrange(2)] = random_image(rng)
    return replace(subject, images=images)


def with_another_salt(rng, subject):
    return replace(subject, cache_salt=rng.choice([each for each in (None, "a", "ab") if each != subject.cache_salt]))


def with_an_adapter(rng, subject):
    """Or with the salt's text as its digest, in place of the salt."""
    return replace(subject, adapter=subject.cache_salt or "a", cache_salt=rng.choice([None, subject.cache_salt]))


def with_another_first_block(rng, subject):
    return replace(subject, prompt_token_ids=[rng.randrange(1, 40), *subject.prompt_token_ids])


def with_all_else_changed(rng, subject):
    sampling = replace(subject.sampling, seed=rng.randrange(1, 99), temperature=0.5)
    return replace(subject, sampling=sampling, priority=1, prompt_token_ids=[*subject.prompt_token_ids, 7])


# By the field of the key that they change.
CHANGES = {
    "labels": [with_another_salt, with_an_adapter],
    "image_digests": [with_another_image, lambda rng, subject: replace(subject, images=subject.images[::-1])],
    "tokens": [with_another_first_block],
    "nothing": [with_all_else_changed],
}


def who_shares(first, second):
    """Whether the prefix cache, a ticket and the router's index each let the second request use the first's KV."""
    engine, _ = fake_engine(image_format=FORMAT, max_loras=1)
    engine._intake._has_adapter = lambda digest: True  # The fake model has none to load.
    engine.on_outputs = collector = Collector()
    engine.add(replace(first, export_kv=True))
    while engine.step():
        pass
    engine.add(second)
    while engine.step():
        pass
    in_cache = engine.metrics().prefix_cache_hits > 0

    try:
        engine.add(replace(second, kv_ticket=collector.tickets["first"]))
        by_ticket = True
    except InvalidRequestError:
        by_ticket = False

    index = PrefixIndex(engine.info)
    index.add(first.prompt_token_ids, CacheKey.of(first))
    return in_cache, by_ticket, index.match(second.prompt_token_ids, CacheKey.of(second)) > 0


@pytest.mark.parametrize("changed", [*(field.name for field in fields(CacheKey)), "tokens", "nothing"])
def test_whatever_differs_in_the_key_separates_all_three_and_nothing_else_does(changed):
    for seed in range(25):
        rng = random.Random(seed)
        first = random_subject(rng)
        second = replace(rng.choice(CHANGES[changed])(rng, first), request_id="second")
        assert who_shares(first, second) == (changed == "nothing",) * 3, f"with seed {seed}"


def test_kv_events_keep_the_hashes_that_subscribers_know():
    engine, _ = fake_engine(image_format=FORMAT)
    events = engine.watch_cache()
    salted = request("salted", [1, 2, 3, 4, 5, IMAGE_TOKEN_ID, IMAGE_TOKEN_ID, 6], cache_salt="s", max_tokens=1)
    run(engine, request("plain", [1, 2, 3, 4], max_tokens=1), replace(salted, images=[Image([bytes(3)], bytes(32))]))
    plain, first, second = 15465844049608755633, 3647062991436536662, 16945239568917238864
    assert events == [
        BlockStored([plain], None, [1, 2, 3, 4], 4),
        BlockStored([first], None, [1, 2, 3, 4], 4, extra_keys=[["s"]]),
        BlockStored([second], first, [5, IMAGE_TOKEN_ID, IMAGE_TOKEN_ID, 6], 4),
    ]


def test_a_tickets_digest_is_the_one_that_a_released_frontend_expects():
    subject = replace(request("r", [1, 2, 3, 4], cache_salt="s"), images=[Image([b""], bytes(32))])
    digest = CacheKey.of(subject).prefix_digest([1, 2, 3])
    assert digest.hex() == "0175d8273165b5fc36499d2bc32a21f8a11f62456138cb58a706b411fe6eac40"
