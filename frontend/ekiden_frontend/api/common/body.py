"""The body fields that the generating routes share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from msgspec import Meta, Struct, defstruct

from ekiden_frontend.api.common.kv_transfer import KvTransferParams
from ekiden_frontend.generation.bounds import (
    CacheSalt,
    FreeForm,
    GrammarText,
    JsonObject,
    List,
    Name,
    Schema,
    ShortText,
    StructuredOutputsField,
)
from ekiden_frontend.generation.options import Options, SamplingOptions
from ekiden_frontend.http.request_ids import MAX_REQUEST_ID_CHARS
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.support.nulls import without_nulls

RequestId = Annotated[str, Meta(max_length=MAX_REQUEST_ID_CHARS)]


class StreamOptions(Struct):
    """Which chunks of a stream carry its usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class DebugConfig(Struct):
    """MLC's extra options. Its `ignore_eos` turns off every stop, not only the model's own."""

    ignore_eos: bool | None = None
    pinned_system_prompt: bool | None = None
    special_request: Literal["query_engine_metrics"] | None = None


class ResponseFormat(Struct):
    """The form of the reply. OpenAI nests a schema in `json_schema`, and MLC gives it as text, under either key."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] | None = None
    schema: Schema | None = None
    json_schema: JsonObject | GrammarText | None = None
    structures: List[JsonObject] | None = None
    triggers: List[ShortText] | None = None
    strict: bool | None = None

    def structured_outputs(self) -> StructuredOutputs | None:
        if self.type in ("text", None):
            return None
        if self.type == "structural_tag":
            tags = {"structures": self.structures, "triggers": self.triggers} if self.structures else {}
            return StructuredOutputs(structural_tag=tags, strict=bool(self.strict))
        schema: Any = self.schema if self.json_schema is None else self.json_schema
        strict = bool(self.strict)
        if isinstance(self.json_schema, dict) and ("schema" in schema or isinstance(schema.get("name"), str)):
            strict = strict or bool(schema.get("strict"))
            schema = schema.get("schema")
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError("response_format.json_schema.schema is required", "response_format")
        if not isinstance(schema, dict | bool | str | None):
            raise InvalidRequestError("response_format.json_schema.schema must be an object", "response_format")
        return StructuredOutputs(json_object=True) if schema is None else StructuredOutputs(json=schema, strict=strict)


# A field for each of `SamplingOptions`, None unless it is given. Code reads them through `sampling_options`.
if TYPE_CHECKING:
    _OptionFields = Struct
else:
    _fields = [(name, kind | None, None) for name, kind in SamplingOptions.__annotations__.items()]
    _OptionFields = defstruct("_OptionFields", _fields, kw_only=True)


class SamplingFields(_OptionFields, kw_only=True):
    """The fields for sampling, stops and structured output."""

    structured_outputs: FreeForm[StructuredOutputsField | None] = None
    # llama.cpp's and SGLang's spellings.
    json_schema: FreeForm[Schema | None] = None
    grammar: GrammarText | None = None
    ebnf: GrammarText | None = None
    regex: GrammarText | None = None
    n_predict: int | None = None
    repeat_penalty: float | None = None

    def sampling_options(self) -> Options:
        """Those of `SamplingOptions` that the caller gave."""
        own = without_nulls({name: getattr(self, name) for name in SamplingOptions.__annotations__})
        n_predict = -1 if self.n_predict == -2 else self.n_predict  # -2 also means the rest of the context.
        for name, value, idle in (("max_tokens", n_predict, -1), ("repetition_penalty", self.repeat_penalty, 1)):
            # llama.cpp's spelling wins, as it does there, unless a client has only filled in its default.
            if value is not None and (value != idle or name not in own):
                own[name] = value
        return cast(Options, own)


class GenerationBody(SamplingFields, kw_only=True):
    """What every generating route takes beside its prompt."""

    model: Name | None = None
    response_format: FreeForm[ResponseFormat | None] = None
    guided_json: FreeForm[Schema | None] = None
    guided_regex: GrammarText | None = None
    guided_choice: FreeForm[List[GrammarText]] | None = None
    guided_grammar: GrammarText | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    request_id: RequestId | None = None
    priority: int = 0
    cache_salt: CacheSalt | None = None
    debug_config: DebugConfig | None = None
    kv_transfer_params: KvTransferParams | None = None
    vllm_xargs: FreeForm[JsonObject] | None = None  # Older proxies put `kv_transfer_params` in here.

    @property
    def debug(self) -> DebugConfig:
        return self.debug_config or DebugConfig()

    @property
    def speaks_mlc(self) -> bool:
        """Whether it comes from MLC's clients or router, which expect some of MLC's defaults."""
        return self.debug_config is not None

    @property
    def caps_output(self) -> bool:
        """Whether its `max_tokens` gives way to the context, as a default does, instead of being refused."""
        return self.speaks_mlc

    def options(self) -> Options:
        """The builder's options. A route that spells some in its own way extends this."""
        options = self.sampling_options()
        options["priority"] = self.priority
        options["cache_salt"] = self.cache_salt
        if self.debug.ignore_eos:
            options |= {"ignore_eos": True, "stop": (), "stop_token_ids": ()}
        return options

    def constraint(self) -> Constraint | None:
        """What the reply must look like, in whichever of the several spellings the body has."""
        json_schema = None if self.json_schema in ("", False) else self.json_schema
        spellings = {
            "response_format": self.response_format and self.response_format.structured_outputs(),
            "structured_outputs": self.structured_outputs,
            "guided_json": StructuredOutputs(json=self.guided_json),
            "guided_regex": StructuredOutputs(regex=self.guided_regex),
            "guided_choice": StructuredOutputs(choice=self.guided_choice),
            "guided_grammar": StructuredOutputs(grammar=self.guided_grammar),
            # Those servers' clients send an empty text for none.
            "json_schema": StructuredOutputs(json=json_schema, strict=False),
            "grammar": StructuredOutputs(grammar=self.grammar or None),
            "ebnf": StructuredOutputs(grammar=self.ebnf or None),
            "regex": StructuredOutputs(regex=self.regex or None),
        }
        given = [Constraint(name, each) for name, each in spellings.items() if each and each.checked(name)]
        if len(given) > 1:
            raise InvalidRequestError(f"{given[1].field} cannot go with {given[0].field}", given[1].field)
        return given[0] if given else None
