"""The bounds on what a request may hold, as the types that its fields are declared with.

`convert_fields` enforces them and /openapi.json shows them. Every string, list and map of a request has one of these
types, or a `Meta` of its own. A field with free-form JSON in it, or with lists inside lists, has `totals` as well.
"""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from ekiden_frontend.structured.constraint import StructuredOutputs
from ekiden_frontend.text.stops import MAX_STOP_CHARS, MAX_STOP_STRINGS
from ekiden_transport.protocol import validation
from ekiden_transport.snapshots import MAX_PATH_CHARS

T = TypeVar("T")

MAX_NAME_CHARS = 1024
MAX_ENTRIES = 1 << 16
MAX_TOOLS = 1024
MAX_CHOICES = 2048  # Of one request, over all of its prompts.
MAX_TOKENIZED_CHARS = 4 << 20
MAX_CONVERSATION_VALUES = 1 << 19

# The keys under which /openapi.json shows a field's totals.
TOTAL_VALUES, TOTAL_CHARS = "x-maxTotalValues", "x-maxTotalLength"


def totals(num_values: int, num_chars: int) -> Meta:
    """A bound on a whole field of a body: on the JSON values in it at any depth, and on all its strings and keys."""
    return Meta(extra_json_schema={TOTAL_VALUES: num_values, TOTAL_CHARS: num_chars})


CONVERSATION_TOTALS = totals(MAX_CONVERSATION_VALUES, 33_000_000)
FREE_FORM_TOTALS = totals(1 << 18, 8 << 20)

Name = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
FilePath = Annotated[str, Meta(min_length=1, max_length=MAX_PATH_CHARS)]
ShortText = Annotated[str, Meta(max_length=1 << 16)]
Description = Annotated[str, Meta(max_length=1 << 20)]
Text = Annotated[str, Meta(max_length=16 << 20)]
Url = Annotated[str, Meta(max_length=32_000_000)]  # A data: URL holds a whole picture.
GrammarText = Annotated[str, Meta(max_length=validation.MAX_GRAMMAR_CHARS)]
CacheSalt = Annotated[str, Meta(max_length=validation.MAX_CACHE_SALT_CHARS)]
Ticket = Annotated[str, Meta(max_length=validation.MAX_TICKET_CHARS)]

List = Annotated[list[T], Meta(max_length=MAX_ENTRIES)]
NonEmptyList = Annotated[list[T], Meta(min_length=1, max_length=MAX_ENTRIES)]
Tools = Annotated[list[T], Meta(max_length=MAX_TOOLS), FREE_FORM_TOTALS]
JsonObject = Annotated[dict[str, Any], Meta(max_length=MAX_ENTRIES)]
FreeForm = Annotated[T, FREE_FORM_TOTALS]
Schema = JsonObject | bool | GrammarText  # A string is its JSON.

TokenIds = Annotated[list[int], Meta(max_length=validation.MAX_PROMPT_TOKENS)]
# One prompt, as text or token ids, or a list of several.
Prompts = Text | Annotated[list[int | Text | TokenIds], Meta(max_length=validation.MAX_PROMPT_TOKENS)]

# A key is text, and a long one is slow to read as a number.
_TokenIdKey = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
LogitBias = Annotated[dict[_TokenIdKey, float], Meta(max_length=validation.MAX_LISTED_TOKEN_IDS)]
AllowedTokenIds = Annotated[Sequence[int], Meta(max_length=validation.MAX_LISTED_TOKEN_IDS)]
StopTokenIds = Annotated[Sequence[int], Meta(max_length=validation.MAX_STOP_TOKEN_IDS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
StopStrings = Annotated[Sequence[StopString], Meta(max_length=MAX_STOP_STRINGS)]
_BadWord = Annotated[str, Meta(min_length=1, max_length=128)]
BadWords = Annotated[Sequence[_BadWord], Meta(max_length=validation.MAX_BAD_WORDS)]
_BadTokenIds = Annotated[Sequence[int], Meta(max_length=validation.MAX_BAD_WORD_TOKENS)]
BadWordsTokenIds = Annotated[Sequence[_BadTokenIds], Meta(max_length=validation.MAX_BAD_WORD_SPELLINGS)]


class StructuredOutputsField(StructuredOutputs, frozen=True):
    """A constraint on the answer's text. At most one of the first six fields may be set."""

    json: Schema | None = None
    regex: GrammarText | None = None
    choice: List[GrammarText] | None = None
    grammar: GrammarText | None = None
    structural_tag: GrammarText | JsonObject | None = None
    whitespace_pattern: ShortText | None = None
