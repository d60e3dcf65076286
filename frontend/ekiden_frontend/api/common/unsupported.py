"""The fields of other servers that would change a reply, and that Ekiden refuses rather than ignores.

Each has the values at which it does nothing. One that only tunes another, as `mirostat_tau` does, or that cannot change
an answer here, as `cache_prompt` cannot, needs no entry.
"""

from typing import Any

from ekiden_frontend.http.parsing import Unsupported, refusals, synonyms

_OFF = (False,)
_PENALTIES = {"repeat_penalty": 1, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def _has_no_penalty(_: Any, values: dict[str, Any]) -> bool:
    return all(values.get(name) in (None, idle) for name, idle in _PENALTIES.items())


ADAPTERS = refusals(
    "load the adapter with --lora-modules, and give its name as model",
    lora=([],),
    lora_path=("", [], [None]),
    lora_request=(),
)

_VLLM = refusals(
    best_of=(1,),
    use_beam_search=_OFF,
    prompt_embeds=(),
    logits_processors=([],),
    logprob_token_ids=([],),
    prompt_logprob_token_ids=([],),
    prompt_logprob_start=(0,),
    trace_decode_token_ids=([],),
    repetition_detection=({},),
    thinking_token_budget=(-1,),
    mm_processor_kwargs=({},),
    media_io_kwargs=({},),
    ec_transfer_params=({},),
    return_prompt_text=_OFF,
) | refusals("use structured_outputs", guided_decoding=(), guided_whitespace_pattern=(), structural_tag=())

_LLAMA_CPP = (
    refusals(
        "sample with temperature, top_p, top_k, min_p and the penalties",
        typical_p=(1,),
        tfs_z=(1,),
        top_n_sigma=(-1, 0),
        dynatemp_range=(0,),
        xtc_probability=(0,),
        dry_multiplier=(0,),
        mirostat=(0,),
        adaptive_target=(-1,),
        min_keep=(0, 1),
        samplers=([],),
    )
    | refusals("penalties cover the whole text, as with -1", _has_no_penalty, repeat_last_n=(-1,))
    | synonyms("n", n_cmpl=(1,))
    | refusals("use logprobs", n_probs=(0,), post_sampling_probs=_OFF)
    | synonyms("return_token_ids", return_tokens=_OFF)
    | refusals("use structured_outputs.structural_tag", grammar_lazy=_OFF, grammar_triggers=([],))
    | refusals("use skip_special_tokens", preserved_tokens=([],))
    | refusals("use max_tokens", t_max_predict_ms=(-1, 0), reasoning_budget=(-1,), thinking_budget_tokens=(-1,))
    | refusals("send pictures as parts of a chat message", image_data=([],), multimodal_data=([],))
    | refusals(
        n_indent=(0,),
        response_fields=([],),
        return_progress=_OFF,
        timings_per_token=_OFF,
        reasoning_format=("auto", "deepseek", "parsed"),
        thinking_forced_open=_OFF,
        input_prefix=("",),
        input_suffix=("",),
    )
)

_SGLANG = (
    synonyms("max_tokens", max_new_tokens=())
    | synonyms("min_tokens", min_new_tokens=(0,))
    | synonyms("seed", sampling_seed=())
    | refusals("use stop", stop_regex=("", []))
    | synonyms("include_stop_str_in_output", no_stop_trim=_OFF)
    | refusals("use logprobs", return_logprob=_OFF)
    | synonyms("request_id", rid=("",))
    | synonyms("cache_salt", extra_key=("",))
    | refusals("use the header X-Data-Parallel-Rank", data_parallel_rank=(), routed_dp_rank=())
    | refusals("use kv_transfer_params", bootstrap_host=("",), bootstrap_port=(), bootstrap_room=())
    | refusals("send token ids as a completion's prompt", input_ids=([],))
    | refusals(
        custom_logit_processor=("",),
        custom_params=({},),
        session_params=({},),
        images_config=({},),
        watermark=({},),
        return_hidden_states=_OFF,
        return_routed_experts=_OFF,
        separate_reasoning=(True,),
        stream_reasoning=(True,),
    )
)

# On every route that generates. Only MLC's verbs take a suffix, which they append to the text.
UNSUPPORTED: Unsupported = ADAPTERS | _VLLM | _LLAMA_CPP | _SGLANG | refusals(suffix=("",))
# Each of these is one route's own field, and is refused on the others.
STOP_SEQUENCES = synonyms("stop", stop_sequences=([],))
MAX_OUTPUT_TOKENS = synonyms("max_tokens", max_output_tokens=())
