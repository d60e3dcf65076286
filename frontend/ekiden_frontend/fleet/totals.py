"""Several engines' metrics as one."""

import functools
from collections.abc import Iterable
from typing import Any

import msgspec

from ekiden_transport.protocol.messages import EngineMetrics


def total_metrics(engines: Iterable[EngineMetrics]) -> EngineMetrics:
    """The sum of each gauge, counter and histogram."""
    total: Any = functools.reduce(_summed, map(msgspec.to_builtins, engines), {})
    return msgspec.convert(total, EngineMetrics)


def _summed(total: Any, more: Any) -> Any:
    """The sum of two numbers, or of two sequences or dicts of them. None is nothing."""
    if total is None or isinstance(total, str):  # A string is the message's tag.
        return more
    if more is None:
        return total
    if isinstance(total, dict):
        return {key: _summed(total.get(key), more.get(key)) for key in total | more}
    if isinstance(total, list | tuple):
        return list(map(_summed, total, more))
    return total + more
