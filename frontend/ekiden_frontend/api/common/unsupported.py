"""The fields of other servers that would change a reply, and that Ekiden refuses rather than ignores.

Each has the values at which it does nothing. One that only tunes another, as `mirostat_tau` does, or that cannot change
an answer here, as `cache_prompt` cannot, needs no entry.
"""

from ekiden_frontend.http.parsing import Unsupported, refusals

_OFF = (False,)

ADAPTERS = refusals("merge the adapter into the model", lora=([],), lora_path=("", []), lora_request=())

_VLLM = refusals(
    best_of=(1,),
    use_beam_search=_OFF,
    length_penalty=(1,),
    prompt_embeds=(),
    logits_processors=([],),
    logprob_token_ids=([],),
    repetition_detection=({},),
    thinking_token_budget=(),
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
    | refusals("penalties cover the whole text, as with -1", repeat_last_n=(-1,))
    | refusals("use n", n_cmpl=(1,))
    | refusals("use logprobs", n_probs=(0,), post_sampling_probs=_OFF)
    | refusals("use return_token_ids", return_tokens=_OFF)
    | refusals("use structured_outputs.structural_tag", grammar_lazy=_OFF, grammar_triggers=([],))
    | refusals("use skip_special_tokens", preserved_tokens=([],))
    | refusals("use max_tokens", t_max_predict_ms=(-1, 0), reasoning_budget=(-1,), thinking_budget_tokens=(-1,))
    | refusals("send pictures as parts of a chat message", image_data=([],), multimodal_data=([],))
    | refusals(
        n_indent=(0,),
        response_fields=([],),
        return_progress=_OFF,
        timings_per_token=_OFF,
        reasoning_format=("auto", "deepseek"),
        thinking_forced_open=_OFF,
        input_prefix=("",),
        input_suffix=("",),
    )
)

_SGLANG = (
    refusals("use max_tokens", max_new_tokens=())
    | refusals("use min_tokens", min_new_tokens=(0,))
    | refusals("use seed", sampling_seed=())
    | refusals("use stop", stop_regex=("", []))
    | refusals("use include_stop_str_in_output", no_stop_trim=_OFF)
    | refusals("use logprobs", return_logprob=_OFF)
    | refusals("use request_id", rid=())
    | refusals("use cache_salt", extra_key=("",))
    | refusals("use the header X-Data-Parallel-Rank", data_parallel_rank=(), routed_dp_rank=())
    | refusals("use kv_transfer_params", bootstrap_host=(), bootstrap_port=(), bootstrap_room=())
    | refusals("send token ids as a completion's prompt", input_ids=())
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
