"""Looks into a tool's JSON schema, for the formats whose arguments are not JSON."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_SCHEMA_STEPS = 256  # References may form a cycle, and unions within unions multiply.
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
    for _ in range(MAX_SCHEMA_STEPS):
        if not pending:
            return found
        each = pending.pop()
        if not isinstance(each, dict):
            found += [] if each is False else [{}]
        elif (simpler := _unfold(each, root)) is None:
            found.append(each)
        else:
            pending += reversed(simpler)
    raise ValueError(f"an argument has more than {MAX_SCHEMA_STEPS} references and alternatives")


def argument_types(parameters: Schema, key: str) -> set[str]:
    """The types that a tool allows for one argument. The set is empty if it does not say."""
    try:
        schemas = [_property(each, key) for each in branches(parameters, parameters)]
        allowed = [each for schema in schemas for each in branches(schema, parameters)]
    except ValueError:
        return set()
    types = {str(each.get("type")) for each in allowed}
    return types if types <= set(_TYPES.values()) else set()


def _property(schema: Schema, key: str) -> Any:
    properties = schema.get("properties")
    if isinstance(properties, dict) and key in properties:
        return properties[key]
    return schema.get("additionalProperties", False)


def _unfold(schema: Schema, root: Schema) -> list[Any] | None:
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
            return [_both(rest, each) for each in schema[keyword][:MAX_SCHEMA_STEPS]]
    if isinstance(schema.get("type"), list):
        return [schema | {"type": each} for each in schema["type"][:MAX_SCHEMA_STEPS]]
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
    for keyword, kind in (("properties", dict), ("required", list), ("allOf", list)):
        one, other = first.get(keyword), second.get(keyword)
        if isinstance(one, kind) and isinstance(other, kind):
            merged[keyword] = one | other if kind is dict else one + other  # type: ignore[operator]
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
