"""Checks a caller's values against a struct's types and their bounds, with an error that names the field."""

import functools
import re
from itertools import chain
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect

from ekiden_frontend.generation.bounds import TOTAL_CHARS, TOTAL_VALUES
from ekiden_transport.errors import InvalidRequestError

T = TypeVar("T")

_PLACE = re.compile(r" - at (?:`key` in )?`\$\.((\w+).*)`$")
_MISSING = re.compile(r"^Object missing required field `(\w+)`$")
_TOO_LONG = re.compile(r"^Expected `(\w+)` of length <= (\d+)$")
_MAX_QUOTED_CHARS = 200  # msgspec quotes a wrong value in full.


def convert_fields(values: dict[str, Any], kind: type[T], str_keys: bool = False) -> T:
    """The values as a `kind`, where None means absent. With `str_keys`, integer keys are strings, as in JSON."""
    given = {}
    for name, totals in _declared_fields(cast(type, kind)).items():  # So unknown ones cost nothing, however many.
        if values.get(name) is None:
            continue
        given[name] = _plain(values[name])
        if totals:
            _check_totals(name, given[name], totals[TOTAL_VALUES], totals[TOTAL_CHARS])
    try:
        return msgspec.convert(given, kind, str_keys=str_keys)
    except msgspec.ValidationError as error:
        raise _reworded(str(error)) from None


def _reworded(message: str) -> InvalidRequestError:
    """One of msgspec's errors, with the field first."""
    if place := _PLACE.search(message, max(0, message.rfind(" - at `"))):
        problem = message[: min(place.start(), _MAX_QUOTED_CHARS)]
        if too_long := _TOO_LONG.match(problem):
            unit = "characters" if too_long[1] == "str" else "entries"
            return InvalidRequestError(f"{place[1]} has more than {too_long[2]} {unit}", place[2])
        return InvalidRequestError(f"{place[1]} is invalid: {problem}", place[2])
    if missing := _MISSING.search(message):
        return InvalidRequestError(f"{missing[1]} is required", missing[1])
    return InvalidRequestError(message[:_MAX_QUOTED_CHARS])


def _plain(value: Any) -> Any:
    """numpy's and torch's values become Python's, and a whole number may be written as 3.0."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


@functools.cache
def _declared_fields(kind: type) -> dict[str, dict[str, int] | None]:
    """The name of each field, with its totals if it has any."""
    described = inspect.type_info(kind)
    assert isinstance(described, inspect.StructType | inspect.TypedDictType)
    return {field.encode_name: _totals_of(field.type) for field in described.fields}


def _totals_of(kind: inspect.Type) -> dict[str, int] | None:
    members = kind.types if isinstance(kind, inspect.UnionType) else [kind]
    return next((each.extra_json_schema for each in members if isinstance(each, inspect.Metadata)), None)


def _check_totals(name: str, value: Any, max_values: int, max_chars: int) -> None:
    """Count one level of nesting at a time, and look into a level only once its size has passed."""
    level = [value]
    num_values = num_chars = 0
    while level:
        kinds = set(map(type, level))
        maps, lists, strings = (_only(kind, level, kinds) for kind in (dict, list, str))
        num_values += sum(map(len, maps)) + sum(map(len, lists))
        if num_values > max_values:
            raise InvalidRequestError(f"{name} has more than {max_values} values in all", name)
        keys = list(chain.from_iterable(maps))
        num_chars += sum(map(len, chain(strings, _only(str, keys, set(map(type, keys))))))
        if num_chars > max_chars:
            raise InvalidRequestError(f"{name} has more than {max_chars} characters in all", name)
        level = [*chain.from_iterable(map(dict.values, maps)), *chain.from_iterable(lists)]


def _only(kind: type, values: list[Any], kinds: set[type]) -> list[Any]:
    """The values of one kind. `kinds` are those of them all, which usually settles it without a look at each."""
    if kind not in kinds:
        return []
    return values if len(kinds) == 1 else [each for each in values if type(each) is kind]
