"""The request fields that the generating routes share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ekiden_frontend.api.vllm.kv_transfer import KvTransferParams
from ekiden_frontend.http.parsing import Unsupported
from ekiden_frontend.structured.constraint import Constraint, Schema, StructuredOutputs
from ekiden_transport.errors import InvalidRequestError

UNSUPPORTED: Unsupported = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "prompt_embeds": (),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "repetition_detection": ({},),
    "thinking_token_budget": (),
    "lora_request": (),
    "guided_decoding": (),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
}


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class DebugConfig(Struct):
    """MLC's extension. Its `ignore_eos` turns off every stop, not only the model's own."""

    ignore_eos: bool | None = None
    pinned_system_prompt: bool | None = None
    special_request: Literal["query_engine_metrics"] | None = None


class ResponseFormat(Struct):
    """OpenAI nests the schema in `json_schema`. MLC gives it as a string, under either key."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] | None = None
    schema: Schema | None = None
    json_schema: dict[str, Any] | str | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[str] | None = None

    def structured_outputs(self) -> StructuredOutputs | None:
        if self.type in ("text", None):
            return None
        if self.type == "structural_tag":
            tags = {"structures": self.structures, "triggers": self.triggers} if self.structures else {}
            return StructuredOutputs(structural_tag=tags)
        schema: Any = self.schema if self.json_schema is None else self.json_schema
        if isinstance(self.json_schema, dict) and ("schema" in schema or isinstance(schema.get("name"), str)):
            schema = schema.get("schema")
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError("response_format.json_schema.schema is required", "response_format")
        if not isinstance(schema, dict | bool | str | None):
            raise InvalidRequestError("response_format.json_schema.schema must be an object", "response_format")
        return StructuredOutputs(json_object=True) if schema is None else StructuredOutputs(json=schema)


class SamplingFields(Struct, kw_only=True):
    """A field that is None takes its default."""

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: list[Annotated[str, Meta(min_length=1)]] | None = None
    bad_words_token_ids: tuple[tuple[int, ...], ...] | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_logprobs: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None


class GenerationBody(SamplingFields, kw_only=True):
    model: str | None = None
    response_format: ResponseFormat | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    debug_config: DebugConfig | None = None
    kv_transfer_params: KvTransferParams | None = None

    @property
    def debug(self) -> DebugConfig:
        return self.debug_config or DebugConfig()

    @property
    def can_stream_prompt_logprobs(self) -> bool:
        return False

    def constraint(self) -> Constraint | None:
        spellings = {
            "response_format": self.response_format and self.response_format.structured_outputs(),
            "structured_outputs": self.structured_outputs,
            "guided_json": StructuredOutputs(json=self.guided_json),
            "guided_regex": StructuredOutputs(regex=self.guided_regex),
            "guided_choice": StructuredOutputs(choice=self.guided_choice),
            "guided_grammar": StructuredOutputs(grammar=self.guided_grammar),
        }
        given = [Constraint(name, each) for name, each in spellings.items() if each and each.checked(name)]
        if len(given) > 1:
            raise InvalidRequestError(f"{given[1].field} cannot go with {given[0].field}", given[1].field)
        return given[0] if given else None
