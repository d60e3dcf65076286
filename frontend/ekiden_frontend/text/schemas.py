"""Looks into a tool's JSON schema, for the formats whose arguments are not JSON."""

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_SCHEMA_STEPS = 1024  # References may form a cycle, and unions within unions multiply.
MAX_SCHEMA_ENTRIES = 1 << 18  # Each step copies a schema's keywords, properties and requirements.
_ADDED_UP = "properties", "required", "allOf"
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}


def type_of(value: Any) -> str:
    """JSON Schema's name for a value's type."""
    return _TYPES[type(value)]


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with no reference or union at its top, and with at most one `type`.

    `root` is the schema that references point into. Raises `ValueError` if there are too many to follow.
    """
    found: list[Schema] = []
    pending = [schema]
    num_steps = num_entries = 0
    while pending:
        each = pending.pop()
        if not isinstance(each, dict):
            found += [] if each is False else [{}]
        elif (simpler := _unfold(each, root)) is None:
            found.append(each)
        else:
            place = len(pending)
            for alternative in simpler:
                pending.insert(place, alternative)
                num_steps += 1
                num_entries += _count_entries(each) + _count_entries(alternative)
                if num_steps > MAX_SCHEMA_STEPS or num_entries > MAX_SCHEMA_ENTRIES:
                    raise ValueError("an argument has too many references and alternatives")
    return found


def argument_types(parameters: Schema, key: str) -> set[str]:
    """The types that a tool allows for one argument. The set is empty if it does not say."""
    try:
        schemas = [_property(each, key) for each in branches(parameters, parameters)]
        allowed = branches({"anyOf": schemas}, parameters)
    except ValueError:
        return set()
    types = {str(each.get("type")) for each in allowed}
    return types if types <= set(_TYPES.values()) else set()


def _property(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties", False)


def _count_entries(schema: Any) -> int:
    if not isinstance(schema, dict):
        return 0
    held = (schema.get(keyword) for keyword in (*_ADDED_UP, "enum"))
    return len(schema) + sum(len(each) for each in held if isinstance(each, dict | list))


def _unfold(schema: Schema, root: Schema) -> Iterable[Any] | None:
    """The alternatives that are left when one reference or union is taken out. None if the schema has none."""

    def without(keyword: str) -> Schema:
        return {name: value for name, value in schema.items() if name != keyword}

    if isinstance(schema.get("$ref"), str):
        return [_both(without("$ref"), resolve(schema["$ref"], root))]
    if isinstance(parts := schema.get("allOf"), list):
        rest = without("allOf") | ({"allOf": parts[1:]} if parts[1:] else {})
        return [_both(rest, parts[0] if parts else True)]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            rest = without(keyword)
            return (_both(rest, each) for each in schema[keyword])
    if isinstance(schema.get("type"), list):
        return (schema | {"type": each} for each in schema["type"])
    if "const" in schema:
        return [without("const") | {"enum": [schema["const"]]}]
    if "type" not in schema and isinstance(schema.get("enum"), list):
        return [schema | {"type": name} for name in dict.fromkeys(map(type_of, schema["enum"]))]
    if "type" not in schema and "properties" in schema:
        return [schema | {"type": "object"}]
    return None


def _both(first: Schema, second: Any) -> Any:
    """One schema with the keywords of two. Properties and requirements add up; otherwise the second's win."""
    if not isinstance(second, dict):
        return second and first
    merged = first | second
    for keyword in _ADDED_UP:
        one, other = first.get(keyword), second.get(keyword)
        if isinstance(one, list) and isinstance(other, list):
            merged[keyword] = one + other
        elif isinstance(one, dict) and isinstance(other, dict):
            shared = {name: {"allOf": [one[name], other[name]]} for name in one.keys() & other.keys()}
            merged[keyword] = one | other | shared
    return merged


def resolve(reference: str, root: Schema) -> Any:
    """What a JSON pointer names within a schema. Raises `ValueError` if that is nothing."""
    anchor, *steps = unquote(reference).split("/")
    try:
        target: Any = {"#": root}[anchor]
        for step in steps:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"$ref {reference!r} points at nothing") from None
    return target
