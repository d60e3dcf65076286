"""Takes a custom tool's one string out of the JSON arguments that the model writes, as they arrive."""

import contextlib
import json
import re

import orjson

from ekiden_frontend.api.common.chat.toolbox import CUSTOM_INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_MAX_OPENING_CHARS = 256
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\["\\/bfnrt]|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
# Without the atomic group, Debian 12's Python would keep the start of an escape that is cut short.
_CHARACTERS = re.compile(rf'(?:(?>[^"\\]++|{_ESCAPE}))*+')
_LONGEST_ESCAPE = len(r"\ud83c\udfbd")


class CustomInput:
    """The string of one call. It is the same however the arguments are split."""

    def __init__(self) -> None:
        self._pending = ""
        self._has_begun = False
        self._has_ended = False

    def push(self, arguments: str, is_last: bool = False) -> str:
        """Take more of the arguments, and return more of the string."""
        if self._has_ended:
            return ""
        self._pending += arguments
        if not self._has_begun:
            opening = _OPENING.match(self._pending, 0, _MAX_OPENING_CHARS)
            if opening is None:
                return _guess(self._pending) if is_last else ""
            self._has_begun, self._pending = True, self._pending[opening.end() :]
        return self._decode(is_last)

    def _decode(self, is_last: bool) -> str:
        text, place, pieces = self._pending, 0, []
        while whole := _CHARACTERS.match(text, place):
            pieces.append(json.loads(f'"{whole[0]}"', strict=False))
            place = whole.end()
            self._has_ended = text.startswith('"', place)
            may_be_cut = len(text) - place < _LONGEST_ESCAPE and not (is_last and '"' in text[place:])
            if self._has_ended or may_be_cut:
                break
            pieces.append("\\")  # It escapes nothing, so the model meant it as it is.
            place += 1
        self._pending = text[place:]
        return "".join(pieces)


def _guess(arguments: str) -> str:
    """The string in arguments of another form: under its own key, or the only one. Otherwise all of them."""
    with contextlib.suppress(orjson.JSONDecodeError):
        value = orjson.loads(arguments)
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value.get(CUSTOM_INPUT)
        if isinstance(value, str):
            return value
    return arguments
