"""Reads a model's JSON files, with errors that name the file."""

import contextlib
import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from ekiden_transport.errors import StartupError

T = TypeVar("T")
Size = Annotated[int, Meta(gt=0)]
Finite = Annotated[float, Meta(gt=-1e300, lt=1e300)]
Positive = Annotated[float, Meta(gt=0, lt=1e300)]


def read_json(path: Path, kind: type[T]) -> T:
    """The value in a JSON file. It may hold `Infinity`, as Mamba's configs do, which only Python's parser takes."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        with contextlib.suppress(msgspec.DecodeError):  # It is several times as fast on a tokenizer.
            return msgspec.json.decode(text, type=kind)
        return msgspec.convert(json.loads(text), kind, str_keys=True)
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _unreadable(path, error) from None


def read_object(path: Path) -> dict[str, Any]:
    return read_json(path, dict[str, Any])


def read_optional(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    return read_object(path) if path.is_file() else {}


def convert(values: Any, kind: Any, path: Path) -> Any:
    """Check `values`, which came from the file at `path`, and convert them to the type `kind`."""
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise _unreadable(path, error) from None


def refuse_unsupported(values: dict[str, Any], supported: dict[str, tuple[Any, ...]]) -> None:
    """Raise `StartupError` if an option that changes the result has a value that is not implemented.

    `supported` has the implemented values of each such option. Null stands for the default, and is always allowed.
    """
    for option, allowed in supported.items():
        if values.get(option) is not None and values[option] not in allowed:
            raise unsupported_option(option, values[option])


def unsupported_option(option: str, value: object) -> StartupError:
    shown = "" if isinstance(value, dict) else f" = {value!r}"
    return StartupError(f"unsupported config option: {option}{shown}; choose another model")


def _unreadable(path: Path, error: Exception) -> StartupError:
    return StartupError(f"cannot read {path}: {error}; fix it, or download the model again")
