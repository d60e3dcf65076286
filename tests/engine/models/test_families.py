"""The families that depart far from Llama, against transformers in float32.

An ablation takes a checkpoint's folder, and returns transformers' model without one of the departures. The engine must
be out of bounds of that, which shows that the checkpoint would expose an engine that dropped the departure.
"""

import pytest
import torch

from ekiden_engine.backends.reference import ReferenceOps
from tests.engine.models.test_accuracy import INT8_BOUND, is_within_bounds, prompt_logprobs
from tests.support.engines import make_engine, random_tokens
from tests.support.families import (
    DEEPSEEK_V3,
    FAMILIES,
    FULL,
    GEMMA4,
    GPT_OSS,
    MINISTRAL3_ROPE,
    QWEN3_5,
    load_reference,
    save_family,
)
from tests.support.models import next_token_logprobs

PROMPT = random_tokens(0, 700)


def reconfigure(**changes):
    return lambda folder: load_reference(folder, **changes)


def change_tensors(part, change):
    def ablate(folder):
        model = load_reference(folder)
        chosen = [tensor for name, tensor in model.state_dict().items() if part in name]
        assert chosen
        for tensor in chosen:
            change(tensor)
        return model

    return ablate


def reset(part, value):
    return change_tensors(part, lambda tensor: tensor.fill_(value))


def change_modules(suffix, change):
    def ablate(folder):
        model = load_reference(folder)
        chosen = [module for name, module in model.named_modules() if name.endswith(suffix)]
        assert chosen
        for module in chosen:
            change(module)
        return model

    return ablate


def assign(suffix, **attributes):
    def change(module):
        for name, value in attributes.items():
            assert hasattr(module, name)
            setattr(module, name, value)

    return change_modules(suffix, change)


def change_output(suffix, change):
    """Replace each such module's output with `change(its first input, its output)`."""
    return change_modules(
        suffix, lambda module: module.register_forward_hook(lambda _, inputs, output: change(inputs[0], output))
    )


def skip(suffix):
    return change_output(suffix, lambda given, output: given)


def forget_at_token_400(mixer):
    """Start the recurrence again part of the way through, as a lost state would."""
    forward = mixer.forward
    mixer.forward = lambda hidden_states, **_: torch.cat([forward(part) for part in hidden_states.split(400, 1)], 1)


def halve_attention_gates(attention):
    attention.q_proj.weight.data.view(-1, 2, attention.head_dim, attention.q_proj.in_features)[:, 1] = 0


def deinterleave(gate_up):
    gate_up.copy_(torch.cat([gate_up[..., ::2], gate_up[..., 1::2]], -1))


def norm_each_head(norm):
    norm.forward = lambda x: torch.rms_norm(x.unflatten(-1, (-1, 20)), [20], eps=1e-6).flatten(-2) * norm.weight


def rotate_as_llama(attention):
    """Give Nemotron's attention the RoPE that it lacks."""
    angles = torch.arange(len(PROMPT))[:, None, None] * 1e4 ** -torch.arange(0, 1, 2 / attention.head_dim)

    def rotate(module, inputs, output):
        pairs = torch.view_as_complex(output.unflatten(-1, (-1, attention.head_dim // 2, 2)))
        return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-3)

    attention.q_proj.register_forward_hook(rotate)
    attention.k_proj.register_forward_hook(rotate)


def share_the_first_layers_kv(model):
    """The shared sliding layer should read the last unshared one."""
    model.layers[0].self_attn.store_full_length_kv = True
    model.layers[2].self_attn.store_full_length_kv = False


def gemma4_global_rope(**changes):
    ropes = GEMMA4["rope_parameters"]
    return reconfigure(rope_parameters=ropes | {FULL: ropes[FULL] | changes})


def rescale(family, **changes):
    return reconfigure(rope_scaling=family["rope_scaling"] | changes)


NO_ROUTER_BIAS = reset("e_score_correction_bias", 0)
NO_SHARED_EXPERT = reset("shared_experts.down_proj", 0)
SIGMOID_ROUTER = [NO_ROUTER_BIAS, reconfigure(norm_topk_prob=False), reconfigure(routed_scaling_factor=1.0)]
ABLATIONS = {
    "qwen3.5": [
        change_tensors("input_layernorm", lambda weight: weight.sub_(1)),
        change_tensors("linear_attn.norm", lambda weight: weight.add_(1)),
        reset("q_norm", 0),
        reset("k_norm", 0),
        reconfigure(rope_parameters=QWEN3_5["rope_parameters"] | {"partial_rotary_factor": 0.5}),
        change_modules("self_attn", halve_attention_gates),
        change_tensors("conv1d.weight", lambda weight: weight[..., 0].zero_()),
        reset("in_proj_a", 0),
        reset("in_proj_b", 0),
        reset("dt_bias", 0),
        reset("A_log", -30),
        change_output("in_proj_z", lambda given, output: torch.ones_like(output)),
        change_modules("linear_attn", forget_at_token_400),
    ],
    "qwen3.5-moe": [reset("shared_expert.down_proj", 0), reset("shared_expert_gate", 0)],
    "qwen3-next": [reset("in_proj_ba", 0), reconfigure(norm_topk_prob=False)],
    "gemma4": [
        change_tensors("input_layernorm", lambda weight: weight.add_(1)),
        skip("v_norm"),
        skip("layers.2.self_attn.v_norm"),
        assign("language_model.layers.0.self_attn", scaling=20**-0.5),
        reconfigure(sliding_window=38),
        gemma4_global_rope(partial_rotary_factor=1.0),
        gemma4_global_rope(rope_theta=5000.0**4),  # The frequencies of Phi-3's partial rotation.
        reset("layer_scalar", 1),
        reset("layers.1.layer_scalar", 1),
        reconfigure(final_logit_softcapping=None),
    ],
    "gemma4-moe": [
        reset("post_feedforward_layernorm_1", 1),
        reset("post_feedforward_layernorm_2", 1),
        reset("pre_feedforward_layernorm_2", 1),
        skip("router.norm"),
        reset("router.scale", 8),
        assign("router", scalar_root_size=1),
        reset("per_expert_scale", 1),
        assign("experts", act_fn=torch.nn.SiLU()),
    ],
    "gemma4-e": [
        reset("embed_tokens_per_layer", 0),
        reset("per_layer_model_projection", 0),
        reset("per_layer_projection_norm", 1),
        reset("post_per_layer_input_norm", 1),
        change_modules("language_model", share_the_first_layers_kv),
        change_tensors("layers.4.mlp.down_proj", lambda weight: weight[:, 106:].zero_()),
    ],
    "gemma4-unified": [reset("layer_scalar", 1), reconfigure(final_logit_softcapping=None)],
    "gpt-oss": [
        reset("sinks", -100),
        reconfigure(sliding_window=38),
        reconfigure(layer_types=[FULL, FULL]),
        *[reset(f"{name}_proj.bias", 0) for name in "qkvo"],
        reset("router.bias", 0),
        reset("gate_up_proj_bias", 0),
        reset("down_proj_bias", 0),
        change_tensors("gate_up_proj", deinterleave),
        reconfigure(swiglu_limit=1000.0),
        reconfigure(swiglu_alpha=1.0),
    ],
    "gpt-oss-mxfp4": [rescale(GPT_OSS, truncate=True)],
    "nemotron-h": [
        change_modules("layers.3.mixer", rotate_as_llama),
        reconfigure(mlp_hidden_act="relu"),
        reset("conv1d.bias", 0),
        reset("mixer.D", 0),
        reset("dt_bias", 0),
        reset("A_log", -30),
        assign("mixer.norm", group_size=120),
        change_modules("layers.0.mixer", forget_at_token_400),
        NO_SHARED_EXPERT,
        *SIGMOID_ROUTER,
    ],
    "nemotron-h-latent": [reset("fc2_latent_proj", 0)],
    "deepseek-v3": [
        reset("q_a_layernorm", 1),
        reset("kv_a_layernorm", 1),
        reconfigure(rope_interleave=False),
        assign("self_attn", scaling=26**-0.5),
        rescale(DEEPSEEK_V3, mscale=0.7),
        reconfigure(topk_group=4),
        NO_SHARED_EXPERT,
        *SIGMOID_ROUTER,
    ],
    "glm4-moe-lite": [reconfigure(rope_interleave=False), NO_ROUTER_BIAS],
    "kimi-k2": [NO_ROUTER_BIAS],
    "qwen3-vl": [reset("q_norm", 1)],
    "qwen3-vl-moe": [reconfigure(num_experts_per_tok=3)],
    "mistral3": [reconfigure(rope_parameters=MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.0})],
    "mistral3-small": [reconfigure(sliding_window=600)],
    "granite": [
        reconfigure(embedding_multiplier=1.0),
        reconfigure(attention_multiplier=12**-0.5),
        reconfigure(residual_multiplier=1.0),
        reconfigure(logits_scaling=1.0),
    ],
    "smollm3": [reconfigure(no_rope_layers=[1, 1])],
    "glm4-moe": [
        reconfigure(rope_parameters={"rope_type": "default", "partial_rotary_factor": 1.0}, partial_rotary_factor=1.0),
        reset("q_norm", 1),
        reset("v_proj.bias", 0),
        NO_SHARED_EXPERT,
        *SIGMOID_ROUTER,
    ],
    "minimax-m2": [
        reconfigure(rotary_dim=20),
        change_modules("q_norm", norm_each_head),
        change_modules("k_norm", norm_each_head),
        NO_ROUTER_BIAS,
    ],
}
ONE_OF_EACH_MECHANISM = [
    "qwen3.5-moe",
    "gemma4-moe",
    "gemma4-e",
    "gpt-oss-mxfp4",
    "nemotron-h",
    "deepseek-v3",
    "mistral3",
    "minimax-m2",
]


def assert_scores_as(model, engine, prompt=PROMPT):
    assert is_within_bounds(prompt_logprobs(engine, prompt), next_token_logprobs(model, prompt))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_transformers_and_needs_each_of_its_departures(tmp_path, name):
    folder = save_family(name, tmp_path)
    model, logprobs = load_reference(folder), prompt_logprobs(make_engine(folder, dtype="float32"), PROMPT)
    # Rounding the KV to float16 can tip a near tie between two experts.
    num_exceptions = 4 * any("experts" in each for each in model.state_dict())
    assert is_within_bounds(logprobs, next_token_logprobs(model, PROMPT), num_exceptions)
    for index, ablate in enumerate(ABLATIONS[name]):
        assert not is_within_bounds(logprobs, next_token_logprobs(ablate(folder), PROMPT), num_exceptions), index


@pytest.mark.parametrize("name", ONE_OF_EACH_MECHANISM)
def test_the_reference_backend_matches_transformers(tmp_path, name):
    folder = save_family(name, tmp_path)
    assert_scores_as(load_reference(folder), make_engine(folder, ReferenceOps()))


def test_mxfp4_loses_little_by_rounding_its_inputs(tmp_path):
    folder = save_family("gpt-oss-mxfp4", tmp_path)
    errors = prompt_logprobs(make_engine(folder), PROMPT) - next_token_logprobs(load_reference(folder), PROMPT)
    assert errors.abs().mean() < INT8_BOUND
