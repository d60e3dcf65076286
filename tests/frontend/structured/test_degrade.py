"""A keyword that cannot be enforced costs only itself, unless its schema is strict."""

import pytest
from llguidance import LLMatcher

from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_frontend.structured.degrade import blame_keyword, degrade

TEXT, SHORT = {"type": "string"}, {"type": "string", "maxLength": 3}
CASES = [
    ("propertyNames", {"type": "object", "propertyNames": TEXT, "additionalProperties": SHORT}, None),
    ("format", SHORT | {"format": "path"}, None),
    ("pattern", SHORT | {"pattern": "^(?!a)"}, None),
    ("uniqueItems", {"type": "array", "items": SHORT, "uniqueItems": True, "maxItems": 2}, None),
    ("not", SHORT | {"not": {"const": "a"}}, None),
    ("minProperties", {"type": "object", "minProperties": 1, "properties": {"a": SHORT}}, None),
    ("multipleOf", {"type": "number", "minimum": 0, "multipleOf": 1e-12}, None),
    ("$ref", SHORT | {"$ref": "urn:elsewhere"}, None),
    ("oneOf", {"oneOf": [TEXT, SHORT]}, {"anyOf": [TEXT, SHORT]}),
    ("patternProperties", {"patternProperties": {"a": TEXT, "b": SHORT}, "additionalProperties": False}, {}),
]


def around(inner):
    """A schema that refers to `inner`, and has properties that are named like keywords."""
    properties = {"not": {"$ref": "#/$defs/inner"}, "format": {"type": "string", "format": "date"}}
    return {"type": "object", "properties": properties, "required": ["not"], "$defs": {"inner": inner}}


def constraint(schema, strict):
    return Constraint("response_format", StructuredOutputs(json=schema, strict=strict))


@pytest.mark.parametrize(("keyword", "schema", "rest"), CASES, ids=[case[0] for case in CASES])
def test_a_keyword_costs_only_itself(keyword, schema, rest):
    rest = {key: value for key, value in schema.items() if key != keyword} if rest is None else rest
    loosened = degrade(constraint(around(schema), strict=False)).answer.json
    assert loosened == around(rest)
    assert not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(loosened))

    strict = constraint(around(schema), strict=True)
    assert degrade(strict) == strict
    if keyword != "oneOf":  # llguidance names that itself.
        assert f"the keyword {keyword} at #/$defs/inner cannot" in blame_keyword(strict)


def test_each_of_many_is_dropped():
    def schema(extra):
        return {"properties": {str(index): SHORT | extra for index in range(300)}}

    assert degrade(constraint(schema({"format": "path"}), strict=False)).answer.json == schema({})


@pytest.mark.parametrize("inner", [{"type": "city"}, {"$ref": "#/nowhere"}, {"required": True}])
def test_an_answers_schema_that_is_wrong_is_still_an_error(inner):
    with pytest.raises(ValueError, match=r"the keyword .* at #/\$defs/inner"):
        degrade(constraint(around(inner), strict=False))
