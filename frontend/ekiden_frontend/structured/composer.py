"""Writes a constraint as one llguidance grammar: any thought, and then the answer or the tool calls."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, StructTag
from llguidance.gbnf_to_lark import any_to_lark

from ekiden_frontend.structured.constraint import Calls, Constraint, Function, Schema, StructuredOutputs
from ekiden_frontend.text.markup import ARGUMENTS_MARK, THOUGHT_END, THOUGHT_START

Grammar = dict[str, Any]  # An entry of llguidance's list.
FindSpecial = Callable[[str], int | None]

# Free whitespace lets a weak model pad its JSON until the tokens run out.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


def compose(constraint: Constraint, find_special: FindSpecial) -> str:
    """The grammar that enforces `constraint`, as llguidance's JSON. `find_special` looks up a special token's id.

    This raises whatever a malformed schema or grammar makes its parser raise.
    """
    grammars = _answer_grammars(constraint.answer) if constraint.answer else []
    if constraint.calls or constraint.thinking != "off":
        if grammars:
            grammars[0]["name"] = grammars[0].get("name") or "answer"
        grammars.insert(0, {"lark_grammar": _ReplyGrammar(find_special).write(constraint, grammars)})
    return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))


def _answer_grammars(answer: StructuredOutputs) -> list[Grammar]:
    if answer.is_json:
        spacing = {"whitespace_pattern": answer.whitespace_pattern} if answer.whitespace_pattern else _COMPACT
        schema = {"type": "object"} if answer.json is None else answer.json
        return [{"json_schema": _with_options(schema, spacing)}]
    if answer.choice is not None:
        if not answer.choice:
            raise ValueError("there is nothing to choose from")
        text = f"start: CHOICE\nCHOICE: {' | '.join(map(_quote, answer.choice))}"
    elif answer.regex is not None:
        text = LLMatcher.grammar_from_regex(answer.regex)
    elif answer.structural_tag is not None:
        text = _structural_tags(_parsed(answer.structural_tag))
    else:
        text = (answer.grammar or "").lstrip()
        if re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE):  # GBNF.
            text = any_to_lark(text)
    return list(json.loads(text)["grammars"]) if text.startswith("{") else [{"lark_grammar": text}]


def _parsed(value: Schema) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _with_options(schema: Schema, options: dict[str, Any]) -> Any:
    """A schema with llguidance's options added. Any that it sets itself win."""
    parsed = _parsed(schema)
    if parsed is True:  # The schema that allows anything.
        parsed = {}
    if not isinstance(parsed, dict):
        return parsed
    return parsed | {"x-guidance": options | parsed.get("x-guidance", {})}


def _structural_tags(value: Any) -> str:
    if "structures" not in value or "triggers" not in value:
        raise ValueError("only the form with `structures` and `triggers` is supported")
    tags = []
    for each in value["structures"]:
        trigger = next(filter(each["begin"].startswith, value["triggers"]), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {each['begin']!r}")
        schema = _with_options(each.get("schema") or {}, _COMPACT)
        tags.append(StructTag(trigger=trigger, begin=each["begin"], grammar=schema, end=each["end"]))
    return StructTag.to_grammar(tags, assume_special=False)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _ReplyGrammar:
    """Writes the Lark grammar of a whole reply: any thought, and then the answer or the tool calls.

    The private methods each return a Lark expression, and add any rules that it needs.
    """

    def __init__(self, find_special: FindSpecial) -> None:
        self._find_special = find_special
        self._rules: list[str] = []
        self._may_think = False

    def write(self, constraint: Constraint, answers: list[Grammar]) -> str:
        options = [f"@{answers[0]['name']}"] if answers else []
        self._may_think = constraint.thinking != "off"
        if calls := constraint.calls:
            if calls.choice == "optional" and not answers:
                options += self._calls_among_text(calls)
            else:
                options.append(self._calls(calls, self._opener(calls)))
        thought = ""
        if constraint.thinking != "off":
            thought = f"{self._text_through(THOUGHT_END)} /\\n{{0,2}}/"
            if constraint.thinking == "possible":
                thought = f"({self._mark(THOUGHT_START)} {thought})?"
        return "\n".join([f"start: {thought} ({' | '.join(options)})", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        """Add a rule with this body, and return its name."""
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _mark(self, text: str) -> str:
        """A mark such as `<tool_call>`: its token if it is a special one, and otherwise its text."""
        token_id = self._find_special(text)
        return _quote(text) if token_id is None else f"<[{token_id}]>"

    def _text_through(self, mark: str, text: str = _ANY_TEXT) -> str:
        """Text up to and including the first `mark`."""
        if self._find_special(mark) is not None:
            return f"{text} {self._mark(mark)}"
        return self._rule(f"{text} {_quote(mark)}", "[lazy]")

    def _opener(self, calls: Calls) -> str:
        return "" if calls.format.may_be_bare else self._mark(calls.format.opener)

    def _calls_among_text(self, calls: Calls) -> list[str]:
        """The two forms of a reply that may call tools: free text alone, or calls, which free text may precede.

        In a format whose calls may be bare, no text comes before them.
        """
        if calls.format.may_be_bare:
            return [f"{self._text(r'[{]')}?", self._calls(calls, f"{self._mark(calls.format.opener)}?")]
        text = self._text()
        return [f"{text}?", self._calls(calls, self._text_through(calls.format.opener, f"{text}?"))]

    def _text(self, *openings: str) -> str:
        """Free text that starts with none of `openings`.

        Nor may it start as a thought, within which a call must not be forced.
        """
        ruled_out = "|".join([THOUGHT_START, *openings] if self._may_think else openings)
        self._rules.append("TEXT: /(?s:.+)/" + (rf" & ~/\s*({ruled_out})(?s:.*)/" if ruled_out else ""))
        return "TEXT"

    def _calls(self, calls: Calls, first_opener: str) -> str:
        """One tool call, or several if they may repeat, in the model's format."""
        format = calls.format
        call = self._rule(" | ".join(self._call(calls, function) for function in calls.functions))
        if format.is_list:
            more = f"(/, ?/ {call})*" if calls.may_repeat else ""
            return f'{first_opener} " "? "[" {call} {more} "]"'
        if format.may_be_bare:  # Their templates take one call in a turn.
            return f"{first_opener} {call}"
        if format.closer:
            call = f'"\\n" {call} "\\n" {self._mark(format.closer)}'
        gap = '"\\n"' if format.closer else ""
        more = f"({gap} {self._opener(calls)} {call})*" if calls.may_repeat else ""
        return f"{first_opener} {call} {more}"

    def _call(self, calls: Calls, function: Function) -> str:
        # Only a strict tool is promised its schema, so a keyword that cannot be enforced does not refuse the others.
        options = _COMPACT if function.is_strict else _COMPACT | {"lenient": True, "coerce_one_of": True}
        schema = _with_options({"type": "object"} | function.parameters, options)
        if not function.is_strict and LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)):
            schema = _with_options({"type": "object"}, _COMPACT)
        arguments = self._rule(f"%json {json.dumps(schema, ensure_ascii=False)}")
        if calls.format.names_first:
            return f"{_quote(function.name)} {self._mark(ARGUMENTS_MARK)} {arguments}"
        head = f'{{"name": {_quote(function.name)}, "{calls.format.arguments_key}": '
        return f'{_quote(head)} {arguments} "}}"'
