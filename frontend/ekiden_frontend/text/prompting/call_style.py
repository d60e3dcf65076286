"""Puts past calls in the form that one template reads."""

import hashlib
import json
import re
from dataclasses import dataclass

from ekiden_frontend.text.prompting.repairs import calls_of, has_text, with_arguments
from ekiden_frontend.text.prompting.writing import Json

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_NUMBERED_ID = re.compile(r"functions\..+:\d+")


@dataclass(frozen=True)
class CallStyle:
    """What a template wants of a turn that has calls."""

    ids: str = "any"  # As in `ToolFormat`.
    wants_json_text: bool = False  # The arguments as text, and not as an object.
    wants_no_content: bool = False  # It writes calls only if `content` is null.
    wants_thinking: bool = False  # It reads the thought that led to a call from `thinking`.

    def apply(self, messages: list[Json]) -> list[Json]:
        if self == CallStyle():
            return messages
        styled = []
        for message in self._with_ids(messages):
            if self.wants_json_text:
                message = with_arguments(message, _as_text)
            if calls_of(message):
                # gpt-oss's template takes a text beside calls as their thought, and refuses to have both.
                if self.wants_thinking and "reasoning_content" in message and not has_text(message):
                    message = message | {"thinking": message["reasoning_content"]}
                if self.wants_no_content:
                    if has_text(message):
                        styled.append({"role": message["role"], "content": message["content"]})
                    message = message | {"content": None}
            styled.append(message)
        return styled

    def _with_ids(self, messages: list[Json]) -> list[Json]:
        new_ids: dict[str, str] = {}
        changed, number = [], 0
        for message in messages:
            calls = []
            for call in calls_of(message):
                new_ids[call["id"]] = self._new_id(call["id"], call["function"]["name"], number)
                calls.append(call | {"id": new_ids[call["id"]]})
                number += 1
            if calls:
                message = message | {"tool_calls": calls}
            if (id := message.get("tool_call_id")) is not None:
                message = message | {"tool_call_id": new_ids.get(id) or self._new_id(id, "unknown", number)}
            changed.append(message)
        return changed

    def _new_id(self, id: str, name: str, number: int) -> str:
        if self.ids == "numbered" and not _NUMBERED_ID.fullmatch(id):
            return f"functions.{name}:{number}"
        return short_id(id) if self.ids == "short" else id


def short_id(id: str) -> str:
    """A call's id as nine letters and digits. Mistral's templates refuse any other."""
    return id if _SHORT_ID.fullmatch(id) else hashlib.sha256(id.encode()).hexdigest()[:9]


def _as_text(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
