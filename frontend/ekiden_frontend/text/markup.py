"""How families of models mark their thoughts and their tool calls.

Each format is data. A reply's parser, its grammar and the text of a past call all come from the same description. Its
strings are spelled as the model's template spells them: a grammar forces that white space, and a parser takes any.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

Thinking = Literal["off", "possible", "started"]

ID = "{id}"  # Stands for a call's id.
# gpt-oss writes a reply as messages, each of which has a header that names its channel.
START, CHANNEL, MESSAGE, END, CALL, RETURN = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>".split()  # noqa: SIM905

_MARK = re.compile(r"(<(?!/?｜DSML)[^<>]*>|\[/?[A-Z_]+\]|｜DSML｜|\{id\})")


def split_marks(text: str) -> list[str]:
    """Cut a format's string around each piece that a tokenizer may have as a special token."""
    return [piece for piece in _MARK.split(text) if piece]


@dataclass(frozen=True)
class ThoughtFormat:
    """How one family of models sets its reasoning apart. `names` are vLLM's, for `--reasoning-parser`."""

    names: tuple[str, ...]
    opener: str
    closer: str
    answer_opener: str = ""  # Only a format with channels has one.

    @property
    def has_channels(self) -> bool:
        return bool(self.answer_opener)

    @property
    def strings(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.answer_opener, CALL + RETURN if self.has_channels else ""


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one: `opener`, the key, `middle`, the value and `closer`.

    A string is written bare, and any other value as JSON, so only the tool's schema tells 7 from "7".
    """

    opener: str
    middle: str
    closer: str
    json_middle: str = ""  # In place of `middle` if the value is not a string, in a format that says so.
    padding: str = ""  # On each side of a value, and no part of it.
    has_python_words: bool = False  # Its templates write True, False and None.


@dataclass(frozen=True)
class ToolFormat:
    """How one family of models writes its tool calls. `names` are vLLM's, for `--tool-call-parser`.

    A call is `opener`, the function's name, `middle`, the arguments and `closer`; or, with `arguments_key`, one JSON
    object that has them all. `start` and `end` surround each call, or all of them together if they are grouped.
    """

    names: tuple[str, ...]
    start: str
    end: str = ""
    opener: str = ""
    middle: str = ""
    closer: str = ""
    separator: str | None = ""  # Between two calls. None if a turn has only one.
    is_grouped: bool = False
    arguments_key: str = ""
    # The arguments are a JSON object, unless one of these two is set.
    tags: Tags | None = None
    quote: str = ""  # They are like JSON, with bare keys and with this around strings, which have no escapes.
    ids: Literal["any", "short", "numbered"] = "any"  # Nine letters and digits, or `functions.NAME:NUMBER`.
    may_be_bare: bool = False  # The model may leave `start` out.
    other_spelling: tuple[str, str] | None = None  # Another `opener` and `middle`.
    has_channels: bool = False

    @property
    def trigger(self) -> str:
        """The first mark of `start`, at which a reply's text ends."""
        return re.split(r"(?<=[>\]])", self.start)[0]

    @property
    def family(self) -> list["ToolFormat"]:
        """This format, and then the other versions of it, which its models write too."""
        return [self, *(each for each in TOOL_FORMATS if each.names[0] == self.names[0] and each != self)]

    @property
    def strings(self) -> tuple[str, ...]:
        own = self.start, self.end, self.opener, self.middle, self.closer, self.quote, *(self.other_spelling or ())
        return (*own, self.tags.opener, self.tags.middle, self.tags.closer) if self.tags else own


THINK = ThoughtFormat(
    ("deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3", "glm45", "glm47", "kimi_k2", "minimax_m2", "nemotron_v3"),
    "<think>",
    "</think>",
)
ANALYSIS = ThoughtFormat(
    ("openai_gptoss",), f"{CHANNEL}analysis{MESSAGE}", f"{END}{START}assistant", f"{CHANNEL}final{MESSAGE}"
)
THOUGHT_FORMATS = (
    ANALYSIS,
    ThoughtFormat(("gemma4",), "<|channel>thought", "<channel|>"),
    ThoughtFormat(("mistral",), "[THINK]", "[/THINK]"),
    THINK,
)

HERMES = ToolFormat(
    ("hermes", "granite4"), "<tool_call>\n", "\n</tool_call>", separator="\n", arguments_key="arguments"
)
LLAMA = ToolFormat(
    ("llama3_json", "llama4_json"), "<|python_tag|>", separator=None, arguments_key="parameters", may_be_bare=True
)
MISTRAL_NAMED = ToolFormat(("mistral",), "[TOOL_CALLS]", middle="[ARGS]", ids="short")
MISTRAL_WITH_IDS = replace(MISTRAL_NAMED, middle=f"[CALL_ID]{ID}[ARGS]")
MISTRAL_LIST = ToolFormat(
    ("mistral",), "[TOOL_CALLS][", "]", separator=", ", is_grouped=True, arguments_key="arguments", ids="short"
)
QWEN_XML = ToolFormat(
    ("qwen3_coder", "qwen3_xml"),
    start="<tool_call>\n",
    end="\n</tool_call>",
    opener="<function=",
    middle=">\n",
    closer="</function>",
    separator="\n",
    tags=Tags("<parameter=", ">", "</parameter>\n", padding="\n", has_python_words=True),
    may_be_bare=True,
)
GLM_45 = ToolFormat(
    ("glm45",),
    start="<tool_call>",
    end="</tool_call>",
    middle="\n",
    separator="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)
GLM_47 = ToolFormat(
    ("glm47",), "<tool_call>", "</tool_call>", tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>")
)
MINIMAX = ToolFormat(
    ("minimax_m2",),
    start="<minimax:tool_call>\n",
    end="</minimax:tool_call>",
    opener='<invoke name="',
    middle='">\n',
    closer="</invoke>\n",
    is_grouped=True,
    tags=Tags('<parameter name="', '">', "</parameter>\n"),
)
GEMMA_4 = ToolFormat(("gemma4",), "<|tool_call>", "<tool_call|>", opener="call:", quote='<|"|>')
KIMI = ToolFormat(
    ("kimi_k2",),
    start="<|tool_calls_section_begin|>",
    end="<|tool_calls_section_end|>",
    opener="<|tool_call_begin|>functions.",
    middle=f":{ID}<|tool_call_argument_begin|>",
    closer="<|tool_call_end|>",
    is_grouped=True,
    ids="numbered",
)
DEEPSEEK_V31 = ToolFormat(
    ("deepseek_v31",),
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
    opener="<｜tool▁call▁begin｜>",
    middle="<｜tool▁sep｜>",
    closer="<｜tool▁call▁end｜>",
    is_grouped=True,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    names=("deepseek_v3",),
    opener="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    closer="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
DEEPSEEK_V32 = ToolFormat(
    ("deepseek_v32",),
    start="<｜DSML｜function_calls>\n",
    end="</｜DSML｜function_calls>",
    opener='<｜DSML｜invoke name="',
    middle='">\n',
    closer="</｜DSML｜invoke>\n",
    is_grouped=True,
    tags=Tags('<｜DSML｜parameter name="', '" string="true">', "</｜DSML｜parameter>\n", '" string="false">'),
)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, names=("deepseek_v4",), start="<｜DSML｜tool_calls>\n", end="</｜DSML｜tool_calls>")
HARMONY = ToolFormat(
    ("openai",),
    start="",
    opener=" to=functions.",
    middle=f"{CHANNEL}commentary json{MESSAGE}",
    other_spelling=(f"{CHANNEL}commentary to=functions.", f" <|constrain|>json{MESSAGE}"),
    separator=None,
    has_channels=True,
)
TOOL_FORMATS = (
    *(HERMES, QWEN_XML, GLM_45, GLM_47, MINIMAX, GEMMA_4, KIMI, HARMONY),
    *(MISTRAL_NAMED, MISTRAL_WITH_IDS, MISTRAL_LIST),
    *(DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, LLAMA),
)
# For a template that writes no calls. Its model is told this format, and seldom knows when to stop repeating a call.
GENERIC = replace(HERMES, names=("generic",), separator=None, may_be_bare=True)
# For a template that writes calls in some other way. Its model is held to this format only when a call is forced.
UNKNOWN = replace(GENERIC, names=("unknown",))
