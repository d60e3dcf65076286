"""The Jinja that chat templates run in: transformers' dialect, with bounds on the time and the text of one render."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.validation import prompt_too_long

MAX_RENDERED_CHARS = 12_000_000
MAX_RENDER_CPU_S = 10
_LOOKUPS_PER_CHECK = 64
_MANY_VALUES = 50_000  # The C encoder of JSON holds the GIL throughout, which for this many is some tens of ms.


class _Render:
    """What one render may still spend."""

    def __init__(self, num_values: int, given_lists: set[int]) -> None:
        self.has_many_values = num_values > _MANY_VALUES
        self.given_lists = given_lists  # By their ids.
        self._deadline_s = _deadline_s.get(time.thread_time() + MAX_RENDER_CPU_S)
        self._num_lookups = 0

    def count_lookup(self) -> None:
        self._num_lookups += 1
        if self._num_lookups % _LOOKUPS_PER_CHECK == 0 and time.thread_time() > self._deadline_s:
            raise InvalidRequestError(f"the chat template takes more than {MAX_RENDER_CPU_S} s on messages", "messages")


_current: ContextVar[_Render] = ContextVar("render")
_deadline_s: ContextVar[float] = ContextVar("deadline_s")
_now: ContextVar[datetime | None] = ContextVar("now", default=None)


@contextlib.contextmanager
def clock_at(now: datetime | None) -> Iterator[None]:
    """Have the renders within a block take this for the time. None leaves them the real one."""
    token = _now.set(now)
    try:
        yield
    finally:
        _now.reset(token)


@contextlib.contextmanager
def one_time_limit() -> Iterator[None]:
    """Have the renders within a block share the time that one may take."""
    token = _deadline_s.set(time.thread_time() + MAX_RENDER_CPU_S)
    try:
        yield
    finally:
        _deadline_s.reset(token)


class Sandbox(ImmutableSandboxedEnvironment):
    """Compiles templates for `render_within_limits`.

    A template cannot loop over messages without looking into them, so each look-up is a chance to check the time.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _to_json  # Jinja's own filter escapes HTML and sorts keys.
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = lambda pattern: (_now.get() or datetime.now()).strftime(pattern)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if render := _current.get(None):  # Jinja also looks into constants as it compiles.
            render.count_lookup()
        return super().getattr(obj, attribute)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if render := _current.get(None):  # A loop that appends to its own list needs no look-up to go on for ever.
            render.count_lookup()
        return super().call(context, function, *args, **kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Unlike in transformers, a template may keep a queue in a list of its own, as Kimi's does."""
        if type(obj) is list and attr in ("append", "pop") and (render := _current.get(None)):
            return id(obj) not in render.given_lists
        return super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if render := _current.get(None):
            render.count_lookup()
        return super().getitem(obj, argument)


def render_within_limits(template: jinja2.Template, context: dict[str, Any]) -> str:
    """Render a template of a `Sandbox`. Raise `InvalidRequestError` if that takes too long, or too much text."""
    token = _current.set(_Render(*_check_size(context)))
    try:
        return _join_within_limit(template.generate(context))
    finally:
        _current.reset(token)


def _check_size(context: dict[str, Any]) -> tuple[int, set[int]]:
    """Refuse a context that is too large to write, and return the number of values in it and its lists' ids.

    This comes first because one expression of a template may copy a text several times. Each value counts as its
    characters, and one more for each level of depth, since templates indent their JSON.
    """
    num_values = num_chars = depth = 0
    lists: set[int] = set()
    level: list[Any] = [context]
    while level:
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                num_chars += len(value)
            elif isinstance(value, dict):
                below += value
                below += value.values()
            elif isinstance(value, list):
                below += value
                lists.add(id(value))
        num_values += len(level)
        num_chars += len(level) * depth
        if num_chars > MAX_RENDERED_CHARS:
            _refuse_length()
        level, depth = below, depth + 1
    return num_values, lists


def _join_within_limit(pieces: Iterable[str]) -> str:
    kept, num_chars = [], 0
    for piece in pieces:
        num_chars += len(piece)
        if num_chars > MAX_RENDERED_CHARS:
            _refuse_length()
        kept.append(piece)
    return "".join(kept)


def _refuse_length() -> NoReturn:
    raise prompt_too_long(f"messages and tools come to more than {MAX_RENDERED_CHARS} characters", "messages")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    render = _current.get(None)
    if render and render.has_many_values:
        return _join_within_limit(encoder.iterencode(value))  # This form runs in Python, so other threads get turns.
    return encoder.encode(value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the `{% generation %}` tag, which marks text for training and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))
