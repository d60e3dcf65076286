"""Adds llguidance's options to a JSON schema."""

import json
from typing import Any

from ekiden_frontend.structured.constraint import Schema

# Free whitespace lets a weak model pad its JSON until the tokens run out.
COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def parsed_json(value: Schema) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def with_options(schema: Schema, options: dict[str, Any]) -> Any:
    """A schema with llguidance's options added. Any that it sets itself win."""
    parsed = parsed_json(schema)
    if parsed is True:  # The schema that allows anything.
        parsed = {}
    if not isinstance(parsed, dict):
        return parsed
    return parsed | {"x-guidance": options | parsed.get("x-guidance", {})}
