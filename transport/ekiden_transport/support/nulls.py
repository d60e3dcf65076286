"""Drops the nulls from a JSON object. In requests and in models' files alike, null means absent."""

from collections.abc import Mapping
from typing import Any


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
