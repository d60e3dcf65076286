"""Writes a constraint as one llguidance grammar: any thought, and then the answer or the tool calls."""

import json
import re
from typing import Any

from llguidance import LLMatcher, StructTag
from llguidance.gbnf_to_lark import any_to_lark

from ekiden_frontend.structured.calls import write_bare_call, write_calls
from ekiden_frontend.structured.constraint import Calls, Constraint, StructuredOutputs
from ekiden_frontend.structured.json_options import COMPACT, parsed_json, with_options
from ekiden_frontend.structured.lark import ANY_TEXT, FindSpecial, Rules, quote, without
from ekiden_frontend.text.parsing.channels import BODY_ENDS

Grammar = dict[str, Any]  # An entry of llguidance's list.

_MESSAGE_BODY = without(*BODY_ENDS)


def compose(constraint: Constraint, find_special: FindSpecial) -> str:
    """The grammar that enforces `constraint`, as llguidance's JSON. `find_special` looks up a special token's id.

    This raises whatever a malformed schema or grammar makes its parser raise.
    """
    grammars = _answer_grammars(constraint.answer) if constraint.answer else []
    if constraint.calls or constraint.thinking != "off" or constraint.answer_opener:
        answer = ""
        if grammars:
            grammars[0]["name"] = grammars[0].get("name") or "answer"
            answer = f"@{grammars[0]['name']}"
        grammars.insert(0, {"lark_grammar": _reply_grammar(Rules(find_special), constraint, answer)})
    return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))


def _answer_grammars(answer: StructuredOutputs) -> list[Grammar]:
    if answer.is_json:
        spacing = {"whitespace_pattern": answer.whitespace_pattern} if answer.whitespace_pattern else COMPACT
        schema = {"type": "object"} if answer.json is None else answer.json
        return [{"json_schema": with_options(schema, spacing)}]
    if answer.choice is not None:
        if not answer.choice:
            raise ValueError("there is nothing to choose from")
        text = f"start: CHOICE\nCHOICE: {' | '.join(map(quote, answer.choice))}"
    elif answer.regex is not None:
        text = LLMatcher.grammar_from_regex(answer.regex)
    elif answer.structural_tag is not None:
        text = _structural_tags(parsed_json(answer.structural_tag))
    else:
        text = (answer.grammar or "").lstrip()
        if re.search(r"^[ \t]*[\w-]+\s*::=", text, re.MULTILINE):  # GBNF.
            text = any_to_lark(text)
    return list(json.loads(text)["grammars"]) if text.startswith("{") else [{"lark_grammar": text}]


def _structural_tags(value: Any) -> str:
    if "structures" not in value or "triggers" not in value:
        raise ValueError("only the form with `structures` and `triggers` is supported")
    tags = []
    for each in value["structures"]:
        trigger = next(filter(each["begin"].startswith, value["triggers"]), None)
        if trigger is None:
            raise ValueError(f"no trigger starts {each['begin']!r}")
        schema = with_options(each.get("schema") or {}, COMPACT)
        tags.append(StructTag(trigger=trigger, begin=each["begin"], grammar=schema, end=each["end"]))
    return StructTag.to_grammar(tags, assume_special=False)


def _reply_grammar(rules: Rules, constraint: Constraint, answer: str) -> str:
    """The Lark grammar of a whole reply: any thought, and then the rule `answer` or the tool calls."""
    thought, calls = constraint.thought_format, constraint.calls
    answer_opener = rules.literal(constraint.answer_opener)
    options = [f"{answer_opener} {answer}"] if answer else []
    if calls and calls.choice == "optional" and not answer:
        options += _calls_among_text(rules, constraint, calls)
    elif calls:
        options.append(write_calls(rules, calls))
    first = ""
    if constraint.thinking != "off":
        if thought.has_channels:
            first = rules.text_through(thought.closer, _MESSAGE_BODY)
        else:
            first = rules.text_through(thought.closer) + r" /\n{0,2}/"
        if constraint.thinking == "possible":
            first = f"({rules.literal(thought.opener)} {first})?"
    return "\n".join([f"start: {first} ({' | '.join(options)})", *rules.lines])


def _calls_among_text(rules: Rules, constraint: Constraint, calls: Calls) -> list[str]:
    """The forms of a reply that may call tools: free text alone, or calls, which free text may precede.

    The text may not read as a call that the grammar has not checked, nor as a thought, in which none must be forced.
    """
    format = calls.format
    if format.has_channels:
        text = rules.terminal(_MESSAGE_BODY)
        return [f"{rules.literal(constraint.answer_opener)} {text}", write_calls(rules, calls)]
    is_bare_json = format.may_be_bare and format.arguments_key
    openings = ["{"] if is_bare_json else []
    if constraint.thinking != "off":
        openings.append(constraint.thought_format.opener)
    text = ANY_TEXT
    if openings:
        text += rf" & ~(/\s*/ ({' | '.join(map(quote, openings))}) {ANY_TEXT})"
    if format.may_be_bare and format.opener:
        text += f" & {without(format.opener)}"
    options = [f"{rules.terminal(text)}?", write_calls(rules, calls, rules.text_through(format.trigger, text))]
    return [*options, write_bare_call(rules, calls)] if is_bare_json else options
