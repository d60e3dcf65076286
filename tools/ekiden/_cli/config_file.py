"""`--config FILE`: a command's flags, as the keys of a TOML file."""

import difflib
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from ekiden_transport.errors import StartupError


def read_flags(path: Path, types: Mapping[str, Any]) -> dict[str, Any]:
    """Read and check the flags in a TOML file. `types` and the result are keyed by the command's parameters' names."""
    flags: dict[str, Any] = {}
    for key, value in _read_toml(path).items():
        name = key.replace("-", "_")
        is_negated = name.startswith("no_") and types.get(name[3:]) is bool
        if is_negated:
            name = name[3:]
        if name not in types:
            raise StartupError(f"{path}: {_describe_unknown(key, value, types)}")
        if name in flags:
            raise StartupError(f"{path}: {key} is set twice, in two spellings; remove one")
        try:
            value = _convert(value, types[name], takes_tables=name == "lora_modules")
        except msgspec.ValidationError as error:
            problem = str(error).replace(" | null", "")
            raise StartupError(f"{path}: {key} has a wrong value ({problem}); --help says what it takes") from None
        flags[name] = not value if is_negated else value
    return flags


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; give --config the path of a TOML file") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not in UTF-8, which TOML requires; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f'{path} is not TOML: {error}; write lines like port = 8000 and device = "cpu"') from None


def _convert(value: Any, kind: Any, takes_tables: bool) -> Any:
    """Convert a TOML value to its flag's type. Where a flag takes commas or JSON, it may be an array or a table."""
    if kind == list[str] | None:  # One value is never split, since a key may have a comma in it.
        listed = value if isinstance(value, list) else [value]
        value = [_as_text(each) if takes_tables or type(each) is int else each for each in listed]
    elif kind in (str, str | None, Path, Path | None):
        kind = str
        value = ",".join(map(str, value)) if isinstance(value, list) else _as_text(value)
    return msgspec.convert(value, kind, strict=False)


def _as_text(value: Any) -> Any:
    """A number or a table as the command line would spell it."""
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    return str(value) if type(value) is int else value


def _describe_unknown(key: str, value: Any, types: Mapping[str, Any]) -> str:
    known = [name.replace("_", "-") for name in types]
    if isinstance(value, dict) and any(each.replace("_", "-") in known for each in value):
        return f"flags go at the top level; remove the heading [{key}]"
    nearest = difflib.get_close_matches(key.lower().replace("_", "-").lstrip("-"), known, n=1, cutoff=0.5)
    advice = f"did you mean {nearest[0]}?" if nearest else "the keys are the flags that --help lists"
    return f"unknown key {key!r}; {advice}"
