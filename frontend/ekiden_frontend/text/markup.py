"""How families of models mark their thoughts and their tool calls."""

from dataclasses import dataclass

THOUGHT_START, THOUGHT_END = "<think>", "</think>"
ARGUMENTS_MARK, CALL_ID_MARK = "[ARGS]", "[CALL_ID]"


@dataclass(frozen=True)
class ToolFormat:
    """How one family of models writes its tool calls."""

    opener: str
    closer: str = ""
    arguments_key: str = "arguments"
    may_be_bare: bool = False  # A reply may start with a call's JSON, and no opener.
    is_list: bool = False  # One opener, and then a JSON list of the calls.
    names_first: bool = False  # A call is its name, `[ARGS]`, and its arguments.
    is_native: bool = True  # Whether the model's template shows it the tools.

    @property
    def marks(self) -> tuple[str, ...]:
        return self.opener, self.closer, ARGUMENTS_MARK, CALL_ID_MARK


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", arguments_key="parameters", may_be_bare=True)
MISTRAL_LIST = ToolFormat("[TOOL_CALLS]", is_list=True)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", names_first=True)
GENERIC = ToolFormat("<tool_call>", "</tool_call>", may_be_bare=True, is_native=False)


def detect_tool_format(template: str) -> ToolFormat:
    """The format that a chat template's source uses, or `GENERIC` if it shows none."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if ARGUMENTS_MARK in template else MISTRAL_LIST
    if "<tool_call>" in template:
        return HERMES
    return LLAMA if "<|python_tag|>" in template or "ipython" in template else GENERIC
