"""Bodies are counted before they are built, and parsed in batches to the same values as at once."""

import asyncio
import json
import random
import tracemalloc

import msgspec
import orjson
import pytest

from ekiden_frontend.budget import Account, Budget, RequestTooLargeError
from ekiden_frontend.http import json_body, weighing
from ekiden_transport.errors import InvalidRequestError


class EveryName:
    def __contains__(self, name):
        return True


def parse(body, known_fields=("a", "b", "c")):
    """The values, and the bytes that were charged for them."""
    account = Account(Budget())
    with account.as_current():
        values = []  # asyncio.run may format its result.

        async def run():
            values.append(await json_body.parse_object(bytearray(body), known_fields))

        asyncio.run(run())
    return values[0], account.num_bytes


@pytest.fixture(params=["whole", "in pieces"])
def _any_size(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(weighing, "_PIECE_BYTES", 29)
        monkeypatch.setattr(json_body, "_TINY_BODY_BYTES", 0)
        monkeypatch.setattr(json_body, "_BATCH_BYTES", 24)


def random_json(rng, depth=0):
    """Text rather than values, so that it can have spaces and repeated keys."""
    space = rng.choice(["", "", " ", "\n" * 30])
    kind = "object" if depth == 0 else rng.choice(["number", "string", *["list", "object"] * (depth < 4)])
    if kind == "number":
        return space + rng.choice(["0", "-12", "1.5e3", "true", "null"])
    if kind == "string":
        text = "".join(rng.choices('"\\,:[]{}ud é漢😀\n', k=rng.choice([0, 3, 40])))
        return json.dumps(text, ensure_ascii=rng.random() < 0.5) + space
    items = [random_json(rng, depth + 1) for _ in range(rng.randrange(5))]
    if kind == "list":
        return f"[{space}{','.join(items)}]{space}"
    return space + "{" + ",".join(f'"{rng.choice("abc")}"{space}:{item}' for item in items) + "}" + space


@pytest.mark.usefixtures("_any_size")
def test_any_body_gives_what_one_call_of_a_parser_would():
    rng = random.Random(0)
    for _ in range(150):
        valid = random_json(rng).encode()
        assert orjson.dumps(parse(valid)[0]) == orjson.dumps(orjson.loads(valid))
        for _ in range(3):
            place = rng.randrange(len(valid))
            damaged = valid[:place] + bytes(rng.choices(b'",:[]{}\\1', k=rng.randrange(2))) + valid[place + 1 :]
            try:
                expected = orjson.loads(damaged)
            except orjson.JSONDecodeError:
                with pytest.raises(InvalidRequestError):
                    parse(damaged, EveryName())
            else:
                assert parse(damaged, EveryName())[0] == expected


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ("NaN", "b has a number that is not finite"),
        ("[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, -Infinity]", "b has a number that is not finite"),
        ("1e999", "b has a number that is not finite"),
        ('["\\ud800"]', "b has a lone surrogate"),
        (f'"{"x" * 99}\\udc00{"x" * 99}"', "b has a lone surrogate"),
        ("[" * 101 + "]" * 101, "b is nested more than 100 levels deep"),
    ],
)
def test_a_fault_names_its_field(value, fault):
    with pytest.raises(InvalidRequestError, match=fault) as raised:
        parse(f'{{"a": ["漢漢漢漢漢漢, 😀", {{"c": 1}}], "b": {value}, "c": 1}}'.encode())
    assert raised.value.param == "b"


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(lambda: [[123456] * 1024] * 2048, id="embedding inputs"),
        pytest.param(lambda: {str(id): -1.5 for id in range(1 << 18)}, id="a bias for a whole vocabulary"),
        pytest.param(lambda: "[{a, b}], " * 3_000_000, id="a text full of marks"),
        pytest.param(lambda: json.loads("[" * 100 + "]" * 100), id="the deepest"),
    ],
)
def test_the_largest_real_bodies_pass(value):
    body = {"a": value()}
    assert parse(orjson.dumps(body))[0] == body


@pytest.mark.parametrize("item", [b"[]", b'""', b"0", b'{"":0}'])
def test_too_many_values_are_refused_before_any_is_built(item):
    body = b'{"a":[' + (item + b",") * 4_000_000 + b"0]}"
    tracemalloc.start()
    try:
        with pytest.raises(RequestTooLargeError, match="more than 2,500,000 values"):
            parse(body)
        assert tracemalloc.get_traced_memory()[1] < len(body) + 25e6
    finally:
        tracemalloc.stop()


def test_too_many_fields_are_refused():
    assert len(parse(orjson.dumps({f"f{index}": 0 for index in range(1024)}))[0]) == 1024
    with pytest.raises(InvalidRequestError, match="more than 1,024 fields"):
        parse(orjson.dumps({f"f{index}": 0 for index in range(1025)}))


def test_a_large_unknown_field_is_neither_built_nor_kept_on_the_account():
    values, num_bytes = parse(orjson.dumps({"a": 1, "extra": [[]] * 100_000, "b": [2]}))
    assert values == {"a": 1, "extra": json_body.UNREAD, "b": [2]}
    assert num_bytes < 4000


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize(
    "value",
    [[1000.5] * 50_000, [{"k": []}] * 20_000, ["x" * 300_000 + "😀", "x" * 900_000], ["x" * 300_000 + "漢"]],
    ids=["numbers", "objects", "one wide text", "Chinese"],
)
def test_the_charge_covers_the_memory_of_the_values(value, ensure_ascii):
    body = json.dumps({"a": value}, ensure_ascii=ensure_ascii).encode()
    tracemalloc.start()
    try:
        _values, num_charged_bytes = parse(body)
        num_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.9 * num_bytes < num_charged_bytes < 6 * num_bytes


def test_msgpack_has_the_same_bound(monkeypatch):
    def weigh(value):
        return asyncio.run(weighing.weigh_msgpack(bytearray(msgspec.msgpack.encode(value))))

    scalars = [None, True, -1, -100, 200, 60_000, 1 << 20, 1 << 40, 0.5]
    picture = b"\xdd\xff\xff\xff\xff" * 1000  # Bytes that would be the headers of long lists.
    assert 40e6 < weigh([scalars, picture, "x" * 40, {1: 2}, [200_000] * 1_000_000]) < 60e6
    monkeypatch.setattr(weighing, "MAX_WEIGHT", 2500)
    for too_many in ([0] * 2501, [[]] * 300, [""] * 600):
        with pytest.raises(RequestTooLargeError):
            weigh([scalars, picture, too_many])
