"""What a reply must look like, whichever API asked for it."""

from typing import Any, Literal

from msgspec import Struct

from ekiden_frontend.text.markup import THINK, Thinking, ThoughtFormat, ToolFormat
from ekiden_transport.errors import InvalidRequestError

Schema = dict[str, Any] | bool | str  # A string is its JSON.


class StructuredOutputs(Struct, frozen=True, omit_defaults=True):
    """A constraint on the answer's text, in vLLM's spelling, into which the other APIs' are translated.

    At most one of the first six fields may be set.
    """

    json: Schema | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF, or llguidance's Lark or JSON.
    json_object: bool | None = None
    structural_tag: str | dict[str, Any] | None = None
    whitespace_pattern: str | None = None
    disable_additional_properties: bool | None = None
    strict: bool = True  # Whether a keyword of a schema that cannot be enforced is an error, or is dropped.

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)

    def checked(self, field: str) -> "StructuredOutputs | None":
        """Return this, or None if it constrains nothing. Raise `InvalidRequestError`, blaming `field`, if it is bad."""
        kinds = self.json, self.regex, self.choice, self.grammar, self.json_object or None, self.structural_tag
        count = sum(each is not None for each in kinds)
        if count > 1:
            raise InvalidRequestError(f"{field} must have only one kind of constraint", field)
        if self.disable_additional_properties:
            raise InvalidRequestError(f"{field}.disable_additional_properties is not supported", field)
        return self if count else None


class Function(Struct, frozen=True):
    """A tool that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool


class Calls(Struct, frozen=True):
    """The tool calls that a reply may or must make, and the format in which the model writes them."""

    format: ToolFormat
    functions: list[Function]
    choice: Literal["optional", "required"]
    may_repeat: bool


class Constraint(Struct, frozen=True):
    """Everything that one grammar must enforce: a reply's thought, its answer and its tool calls."""

    field: str  # The request's field to blame in an error.
    answer: StructuredOutputs | None = None
    calls: Calls | None = None
    thinking: Thinking = "off"
    thought_format: ThoughtFormat = THINK
    answer_opener: str = ""  # What the model must write before its answer.
