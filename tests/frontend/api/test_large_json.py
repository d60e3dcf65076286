import asyncio
import itertools

import orjson
from hypothesis import given
from hypothesis import strategies as st

from ekiden_frontend.api.common.large_json import json_blocks, json_reply

TEXTS = st.text('a\0"\\é', max_size=4)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


def with_iterators(value, random):
    if isinstance(value, dict):
        return {key: with_iterators(item, random) for key, item in value.items()}
    if isinstance(value, list):
        return random.choice([list, iter])([with_iterators(item, random) for item in value])
    return value


@given(VALUES, st.randoms())
def test_iterators_are_written_exactly_as_their_lists_would_be(value, random):
    assert asyncio.run(json_reply(with_iterators(value, random))).body == orjson.dumps(value)


def test_a_long_reply_is_made_only_as_fast_as_it_is_read():
    numbers = itertools.count()

    async def read_a_little():
        reply = await json_reply({"endless": ("a" * 1000 for _ in numbers)})
        assert (await anext(reply.body_iterator)).startswith(b'{"endless":["aaa')

    asyncio.run(read_a_little())
    assert next(numbers) < 2000


def test_other_tasks_run_while_a_long_value_is_written():
    async def write_until_another_task_has_run():
        other = asyncio.create_task(asyncio.sleep(0))
        items = itertools.takewhile(lambda _: not other.done(), range(10**7))
        return b"".join([block async for block in json_blocks(items)])

    assert 0 < len(orjson.loads(asyncio.run(write_until_another_task_has_run()))) < 10**7


def test_a_long_string_is_written_in_short_blocks():
    text = "é" * 10**6

    async def write():
        return [block async for block in json_blocks([text, iter([text]), text])]

    blocks = asyncio.run(write())
    assert orjson.loads(b"".join(blocks)) == [text, [text], text]
    assert max(map(len, blocks)) < 128 << 10
