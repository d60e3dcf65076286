"""Checks a caller's values against a struct's types, with an error that names the field."""

import re
from typing import Any, TypeVar

import msgspec

from ekiden_transport.errors import InvalidRequestError

T = TypeVar("T")

_PLACE = re.compile(r" - at (?:`key` in )?`\$\.((\w+).*)`$")
_MISSING = re.compile(r"^Object missing required field `(\w+)`$")


def convert_fields(values: dict[str, Any], kind: type[T], str_keys: bool = False) -> T:
    """The values as a `kind`, where None means absent. With `str_keys`, integer keys are strings, as in JSON."""
    given = {name: _plain(value) for name, value in values.items() if value is not None}
    try:
        return msgspec.convert(given, kind, str_keys=str_keys)
    except msgspec.ValidationError as error:
        message = str(error)
    if place := _PLACE.search(message):
        raise InvalidRequestError(f"{place[1]} is invalid: {message[: place.start()]}", place[2])
    if missing := _MISSING.search(message):
        raise InvalidRequestError(f"{missing[1]} is required", missing[1])
    raise InvalidRequestError(message)


def _plain(value: Any) -> Any:
    """numpy's and torch's values become Python's, and a whole number may be written as 3.0."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, range):
        return list(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value
