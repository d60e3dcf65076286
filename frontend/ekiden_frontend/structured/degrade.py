"""Finds the keywords of a JSON schema that llguidance cannot enforce, so that each costs only itself.

llguidance says whether it takes a whole schema, and not which keyword it minds. So each subschema is first tried
alone, and then bisection finds the keywords that fail only in company, such as an `allOf` of two that conflict.
"""

import bisect
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llguidance import LLMatcher
from msgspec.structs import replace

from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_frontend.structured.json_options import parsed_json
from ekiden_frontend.text.schemas import resolve

Path = tuple[str | int, ...]  # The keys that lead from the root to a keyword, and the keyword.

_DEFINITIONS = ("$defs", "definitions")
_MAPS = (*_DEFINITIONS, "properties", "patternProperties")
_NESTED = ("additionalProperties", "prefixItems", "items", "additionalItems", "allOf", "anyOf", "oneOf")
# A subschema's keywords are tried in this order, and then the rest. Of two that conflict, the later is dropped.
_FIRST = ("type", *_MAPS, "required", *_NESTED, "enum", "const")
# The first keyword's meaning depends on the second's, without which it would forbid too much.
_LEFTOVERS = {"additionalProperties": ("properties", "patternProperties"), "items": ("prefixItems",)}
# What llguidance says of a schema that is wrong, and not merely beyond it.
_MALFORMED = re.compile(r"Unsatisfiable schema|Invalid type|Expected |Pointer ")
_MAX_BISECTIONS = 32


class Dropped(NamedTuple):
    """A keyword that cannot be enforced, and llguidance's reason."""

    path: Path
    reason: str

    def __str__(self) -> str:
        place = "/".join(["#", *map(str, self.path[:-1])])
        reason = " ".join(self.reason.split())
        return f"the keyword {self.path[-1]} at {place[:100]} cannot be enforced ({reason[:200]})"


def degrade(constraint: Constraint) -> Constraint:
    """The constraint without the keywords that cannot be enforced, in those of its schemas that are not strict."""
    if (answer := constraint.answer) and not answer.strict:
        constraint = replace(constraint, answer=_map_schemas(answer, _degrade_answer))
    if calls := constraint.calls:
        # A tool's schema is seldom its user's own work, so even a keyword that is wrong costs only itself.
        functions = [
            each if each.is_strict else replace(each, parameters=_Trial(each.parameters).loosen())
            for each in calls.functions
        ]
        constraint = replace(constraint, calls=replace(calls, functions=functions))
    return constraint


def blame_keyword(constraint: Constraint) -> str | None:
    """Name a keyword that keeps one of the constraint's strict schemas from compiling, if there is one."""
    schemas: list[tuple[str, Any]] = []
    if (answer := constraint.answer) and answer.strict:
        _map_schemas(answer, lambda schema: schemas.append(("", schema)))
    for function in constraint.calls.functions if constraint.calls else ():
        if function.is_strict:
            schemas.append((f"in {function.name}, ", function.parameters))
    for owner, schema in schemas:
        trial = _Trial(schema)
        trial.loosen()
        if trial.dropped:
            first = trial.dropped[0]
            advice = "" if _MALFORMED.match(first.reason) else "; remove it, or set strict to false"
            return f"{owner}{first}{advice}"
    return None


def _map_schemas(answer: StructuredOutputs, change: Callable[[Any], Any]) -> StructuredOutputs:
    if answer.json is not None:
        return replace(answer, json=change(parsed_json(answer.json)))
    tags = parsed_json(answer.structural_tag or {})
    if not isinstance(tags, dict) or "structures" not in tags:
        return answer
    structures = [each | {"schema": change(parsed_json(each.get("schema") or {}))} for each in tags["structures"]]
    return replace(answer, structural_tag=tags | {"structures": structures})


def _degrade_answer(schema: Any) -> Any:
    trial = _Trial(schema)
    loosened = trial.loosen()
    for each in trial.dropped:
        if _MALFORMED.match(each.reason):
            raise ValueError(str(each))
    return loosened


def _problem(schema: Any) -> str:
    """Why llguidance refuses a schema. It is empty if it does not."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _map_subschemas(key: str, value: Any, change: Callable[[Any, Path], Any]) -> Any:
    """A keyword's value with each schema in it changed. `change` is also given the path from the keyword on."""
    if key in _MAPS and isinstance(value, dict):
        return {name: change(each, (key, name)) for name, each in value.items()}
    if key in _NESTED and isinstance(value, list):
        return [change(each, (key, index)) for index, each in enumerate(value)]
    return change(value, (key,)) if key in _NESTED and isinstance(value, dict) else value


def _in_order(node: dict[str, Any]) -> list[str]:
    return [key for key in _FIRST if key in node] + [key for key in node if key not in _FIRST]


def _subschemas(node: Any, path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """A schema and all those within it, outermost first."""
    if not isinstance(node, dict):
        return
    yield path, node
    inner: list[tuple[Any, Path]] = []
    for key in _in_order(node):
        _map_subschemas(key, node[key], lambda each, steps: inner.append((each, steps)))
    for each, steps in inner:
        yield from _subschemas(each, path + steps)


class _Trial:
    """The search through one schema."""

    def __init__(self, schema: Any) -> None:
        self.dropped: list[Dropped] = []
        self._schema = schema

    def loosen(self) -> Any:
        """The schema without what cannot be enforced. It allows all that the schema does."""
        if not isinstance(self._schema, dict) or not _problem(self._schema):
            return self._schema
        keywords = [path for place, node in _subschemas(self._schema) for path in self._try_alone(place, node)]
        keywords.sort(key=lambda path: path[-1] == "$ref")  # A reference needs what it refers to.
        for _ in range(_MAX_BISECTIONS):
            if not _problem(self._with_only(keywords)):
                break
            counts = range(1, len(keywords) + 1)
            index = bisect.bisect(counts, False, key=lambda count: bool(_problem(self._with_only(keywords[:count]))))
            self.dropped.append(Dropped(keywords[index], _problem(self._with_only(keywords[: index + 1]))))
            del keywords[index]
        return self._with_only(keywords)

    def _try_alone(self, place: Path, node: dict[str, Any]) -> list[Path]:
        """The keywords of a subschema that can be enforced, if the schemas within it allow anything."""
        shallow = {key: _map_subschemas(key, node[key], lambda *_: {}) for key in _in_order(node)}
        # These two depend on other schemas, so they are judged in company.
        tried = {key: value for key, value in shallow.items() if key not in ("oneOf", "$ref")}
        if "$ref" in node and self._dangles(node["$ref"]):
            self.dropped.append(Dropped((*place, "$ref"), f"Pointer {node['$ref']!r} does not exist"))
            del shallow["$ref"]
        if _problem(tried):
            kept: dict[str, Any] = {}
            for key, value in tried.items():
                if reason := _problem(kept | {key: value}):
                    self.dropped.append(Dropped((*place, key), reason))
                    del shallow[key]
                else:
                    kept[key] = value
        return [(*place, key) for key in shallow]

    def _dangles(self, reference: Any) -> bool:
        """Whether it points at nothing. Bisection would blame the references that lead to it instead."""
        try:
            if isinstance(reference, str) and reference.startswith("#/"):
                resolve(reference, self._schema)
        except ValueError:
            return True
        return False

    def _with_only(self, keywords: list[Path]) -> Any:
        kept = set(keywords)

        def copy(node: Any, path: Path) -> Any:
            if not isinstance(node, dict):
                return node if isinstance(node, bool) else {}
            own = {
                key: _map_subschemas(key, value, lambda each, steps: copy(each, path + steps))
                for key, value in node.items()
                if (*path, key) in kept
            }
            for key, others in _LEFTOVERS.items():
                if any(other in node and other not in own for other in others):
                    own.pop(key, None)
            if "oneOf" in own:  # Only "no more than one" is lost. With keywords gone, its choices may overlap.
                choices = {"anyOf": own.pop("oneOf")}
                own |= {"allOf": [*own.get("allOf", ()), choices]} if "anyOf" in own else choices
            return own

        return copy(self._schema, ())
