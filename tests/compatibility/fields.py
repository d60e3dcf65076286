"""Names the fields of JSON values and schemas by their paths, such as `choices[].message.content`.

`[]` stands for a list's items, `*` for a key that depends on the data, and `=` comes before a fixed value.
"""

# The objects whose keys are data: tokens, ids, batch sizes, or whatever the caller or the model's files put there.
_KEYED_BY_DATA = (
    "prompt_logprobs[]",
    "logprobs.top_logprobs[]",
    "sampling_params.logit_bias",
    "tools[].parameters",
    "content[].input",
    "_time_by_batch_size",
    "accepted_by_position",
    "decode_steps",
    "handoff_bytes",
    "histograms",
    "generation_defaults",
    "results[].errors",
    "fingerprint",  # Its keys have lines of their own.
)


def value_paths(value, path=""):
    """The paths in a JSON value. Clients switch on `type` and `object`, so the values of those are included."""
    if isinstance(value, list):
        for item in value:
            yield from value_paths(item, f"{path}[]")
    elif isinstance(value, dict) and path.endswith(_KEYED_BY_DATA):
        yield f"{path}.*"
        for item in value.values():
            if isinstance(item, dict) and not path.endswith(("parameters", "generation_defaults")):
                yield from value_paths(item, f"{path}.*")
    elif isinstance(value, dict):
        for key, item in value.items():
            field = _join(path, key)
            yield f"{field}={item}" if key in ("type", "object") else field
            yield from value_paths(item, field)


def body_lines(route, schema, definitions):
    """A line for each public field of a route's JSON schema. `definitions` has the schemas that it refers to."""
    for path in _schema_paths(schema, definitions, path="", enclosing=()):
        yield f"body {route} {path}"


def _schema_paths(schema, definitions, path, enclosing):
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in enclosing:  # A block of content may hold further blocks.
            yield from _schema_paths(definitions[name], definitions, path, (*enclosing, name))
    for alternative in schema.get("anyOf", ()):
        yield from _schema_paths(alternative, definitions, path, enclosing)
    for value in schema.get("enum", ()):
        if value is not None:
            yield f"{path}={value}"
    if isinstance(schema.get("items"), dict):
        yield from _schema_paths(schema["items"], definitions, f"{path}[]", enclosing)
    for key, inner in schema.get("properties", {}).items():
        field = _join(path, key)
        yield field
        yield from _schema_paths(inner, definitions, field, enclosing)


def _join(path, key):
    return f"{path}.{key}" if path else key
