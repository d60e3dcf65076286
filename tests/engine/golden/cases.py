"""The models and requests whose exact answers are recorded, chosen so that between them they use every kernel.

All but the first two models are a config with dummy weights, which no library's random numbers can change.
"""

import hashlib
import json
from dataclasses import dataclass, field
from unittest import mock

import msgspec
import torch
from safetensors.torch import save_file

from ekiden_engine.backends.cpu import target
from ekiden_engine.checkpoint.dummy import DummyCheckpoint
from ekiden_engine.checkpoint.files import locate_model
from ekiden_transport.protocol.messages import Image, SamplingParams, Submit
from tests.support.engines import make_engine, run
from tests.support.updates import load_adapter

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# No width fills a vector or a register tile exactly. It is not the other tests' `TINY`, since an edit to that one would
# look like a change in the arithmetic.
TINY = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 106,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}
IMAGE_TOKEN_ID = 300


def tokens(count, seed):
    return [3 + byte for byte in hashlib.shake_128(bytes([seed])).digest(count)]


def generating(name, prompt, **sampling):
    return Submit(name, prompt, SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, **sampling))


# The first prompt spans two of attention's segments.
GREEDY = generating("greedy", tokens(270, 1), temperature=0, seed=0)
SEEDED = generating("seeded", tokens(45, 2), seed=7, n=2, temperature=0.8, top_p=0.9, top_k=50, min_p=0.01)
PENALIZED = generating(
    "penalized",
    tokens(30, 3),
    seed=8,
    prompt_logprobs=2,
    repetition_penalty=1.2,
    frequency_penalty=0.5,
    presence_penalty=0.3,
    logit_bias={5: 3.0},
    allowed_token_ids=tuple(range(3, 200)),
)
EMBEDDED = Submit("embedded", tokens(40, 4), SamplingParams(max_tokens=0))
PICTURED = msgspec.structs.replace(
    generating("pictured", [5, *[IMAGE_TOKEN_ID] * 4, 6, 7], temperature=0, seed=0),
    images=[Image([hashlib.shake_128(b"tile").digest(3 * 32 * 32)], digest=bytes(32))],
)


@dataclass
class Case:
    requests: list
    files: dict | None = None  # The model's JSON files, by name. None is SmolLM2.
    options: dict = field(default_factory=dict)
    adapted: dict | None = None  # The outputs, rank and inputs of each module that the requests' adapter changes.


def config(architecture, **settings):
    return {"config.json": TINY | {"architectures": [architecture]} | settings}


def scaled_rope(kind, **settings):
    return {"rope_type": kind, "original_max_position_embeddings": 128} | settings


LLAMA3_ROPE = scaled_rope("llama3", factor=8, low_freq_factor=1, high_freq_factor=4)
LONG_ROPE = scaled_rope("longrope", short_factor=[1] * 6, long_factor=[1, 1.5, 2, 3, 4, 6])
TOWER = {"hidden_size": 40, "intermediate_size": 52, "num_hidden_layers": 1, "num_attention_heads": 2}
IDEFICS = {
    "config.json": {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "image_token_id": IMAGE_TOKEN_ID,
        "text_config": TINY,
        "vision_config": TOWER | {"image_size": 32, "patch_size": 8},
    },
    "preprocessor_config.json": {"max_image_size": {"longest_edge": 32}},
}
RECURRENT = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 20, "head_dim": 40}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 34}
QWEN3_5 = RECURRENT | EXPERTS | {"linear_value_head_dim": 12, "full_attention_interval": 2}
NEMOTRON = RECURRENT | EXPERTS | {"hybrid_override_pattern": "ME*-", "moe_shared_expert_intermediate_size": 28}
GEMMA4 = EXPERTS | {"enable_moe_block": True, "num_hidden_layers": 4, "sliding_window_pattern": 2, "sliding_window": 21}
GEMMA4 |= {"global_head_dim": 40, "num_kv_shared_layers": 2, "final_logit_softcapping": 6}
GEMMA4 |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 301}
DEEPSEEK = EXPERTS | {"first_k_dense_replace": 1, "n_group": 3, "topk_group": 2, "q_lora_rank": 22, "kv_lora_rank": 38}
DEEPSEEK |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 14}
ADAPTED = {"0.self_attn.k_proj": (24, 5, 72), "0.self_attn.o_proj": (72, 16, 72), "1.mlp.up_proj": (106, 37, 72)}
FOR_TRAINERS = {"enable_lora": True, "max_lora_rank": 40, "logprobs_mode": "processed_logprobs"}

CASES = {
    "smollm": Case([GREEDY, SEEDED, PENALIZED]),
    "smollm-int8": Case([SEEDED], options={"quantization": "int8", "dtype": "float32"}),
    "llama-int8-inputs": Case([GREEDY], config("LlamaForCausalLM"), {"quantization": "int8"}),
    "llama": Case([GREEDY], config("LlamaForCausalLM", attention_bias=True, mlp_bias=True, rope_scaling=LLAMA3_ROPE)),
    "mistral": Case([GREEDY], config("MistralForCausalLM", sliding_window=21, dtype="float16")),
    "mixtral": Case([GREEDY], config("MixtralForCausalLM", num_local_experts=4)),
    "qwen2": Case([GREEDY], config("Qwen2ForCausalLM", dtype="float32")),
    "qwen3": Case([GREEDY], config("Qwen3ForCausalLM", rope_scaling=scaled_rope("yarn", factor=4))),
    "qwen3-moe": Case([GREEDY], config("Qwen3MoeForCausalLM", num_experts=12, moe_intermediate_size=34)),
    "phi3": Case([GREEDY], config("Phi3ForCausalLM", rope_scaling=LONG_ROPE, original_max_position_embeddings=128)),
    "gemma3": Case([GREEDY], config("Gemma3ForCausalLM", sliding_window=21, sliding_window_pattern=2)),
    "qwen3.5-moe": Case([GREEDY], config("Qwen3_5MoeForCausalLM", **QWEN3_5)),
    "nemotron-h": Case([GREEDY], config("NemotronHForCausalLM", **NEMOTRON)),
    "gemma4": Case([GREEDY], config("Gemma4ForCausalLM", **GEMMA4)),
    "gpt-oss": Case([GREEDY], config("GptOssForCausalLM", num_local_experts=6, sliding_window=21, swiglu_limit=1)),
    "deepseek-v3": Case([GREEDY], config("DeepseekV3ForCausalLM", **DEEPSEEK)),
    "bert": Case([EMBEDDED], config("BertModel", num_key_value_heads=6)),
    "qwen3-embedding": Case([EMBEDDED], config("Qwen3Model")),
    "idefics3": Case([PICTURED], IDEFICS),
    "llama-adapter": Case([SEEDED, PENALIZED], config("LlamaForCausalLM"), FOR_TRAINERS, ADAPTED),
}


@mock.patch.object(target, "HAS_BFLOAT16_DOT", False)  # Those alone give bits that depend on the CPU.
def compute_answers(case, folder):
    """Each choice's answer, by a name such as `seeded/1`. `folder` is an empty one, for the model's files."""
    if case.files is None:
        engine = make_engine(locate_model(SMOLLM), max_model_len=1024, kv_tokens=1024, **case.options)
    else:
        for name, contents in case.files.items():
            (folder / name).write_text(json.dumps(contents))
        engine = make_engine(folder, load_format="dummy", **case.options)
    adapter = load_adapter(engine, save_dummy_adapter(folder, case.adapted), "a") if case.adapted else None
    answers = run(engine, *(msgspec.structs.replace(each, adapter=adapter) for each in case.requests))
    return {f"{name}/{choice}": summarize(answer) for (name, choice), answer in sorted(answers.items())}


def save_dummy_adapter(folder, adapted):
    dummy, tensors = DummyCheckpoint(torch.float32), {}
    for module, (num_outputs, rank, num_inputs) in adapted.items():
        a, b = (f"base_model.model.model.layers.{module}.lora_{matrix}.weight" for matrix in "AB")
        tensors |= {a: dummy.read(a, rank, num_inputs), b: dummy.read(b, num_outputs, rank)}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 7}))
    return folder


def summarize(answer):
    """The tokens and their logprobs in full, so that a change can be read. A digest stands for everything else."""
    rest = answer.logprobs, answer.prompt_logprobs, answer.embedding
    return {
        "tokens": answer.token_ids,
        "logprobs": [each.logprob for each in answer.logprobs],
        "digest": hashlib.sha256(msgspec.msgpack.encode(rest)).hexdigest()[:16],
    }
