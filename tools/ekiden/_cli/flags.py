"""The flags that several commands share. Most have the type and the default of a config's field."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from ekiden._cli.problems import find_problems
from ekiden._process import configure_logging, exit_with_errors, one_line_errors
from ekiden_engine.config import DEFAULT_KV_CACHE_DIR_SIZE, EngineConfig
from ekiden_frontend.config import FrontendConfig

logger = logging.getLogger("ekiden")

# The key, in a context's `meta`, of what is to be logged about the flags once the log is set up.
NOTES = "ekiden.notes"

# The help for each field of `EngineConfig` that is a flag.
ENGINE_FLAGS = {
    "revision": "The branch, tag or commit of a Hub model. It is resolved once, for every engine.",
    "tokenizer": "A folder or a Hub id whose tokenizer and chat template take the place of the model's.",
    "tokenizer_revision": "The branch, tag or commit of --tokenizer.",
    "download_dir": "Keep what comes from the Hub in this folder. By default, Hugging Face's cache.",
    "generation_config": "Where the defaults for sampling come from: auto is the model, vllm is nowhere, and a "
    "folder is its generation_config.json.",
    "override_generation_config": 'Defaults for sampling that go on top, such as {"temperature": 0.5}.',
    "load_format": "dummy makes seeded random weights from config.json alone, for checks and benchmarks.",
    "device": "Where the model runs. auto is a GPU for each engine, if there is one.",
    "dtype": "What a matmul's inputs may be rounded to. auto is the fastest; float32, on a CPU, the most exact.",
    "device_ids": "The GPU of each engine, such as 0,1. With 0,0, two engines share one.",
    "gpu_memory_utilization": "The share of a GPU's memory that its engines may use between them.",
    "gpu_fallbacks": "GPU variants to do without, such as no-graphs, beside any that fail the self-test.",
    "reproducible": "Keep the same-answer promise on a GPU. Without it, cuBLAS does the matmuls.",
    "tensor_parallel_size": "Share each engine's model out over this many processes, each on a GPU of its own.",
    "allow_mixed_tensor_parallel": "Pair with engines of other such sizes that allow it. Answers may then differ.",
    "threads": "CPU threads for each engine. By default, the engines split the cores that this process may use.",
    "max_model_len": "The most tokens in a prompt and its output. By default, the model's.",
    "max_num_seqs": "The most sequences that run at once.",
    "max_num_batched_tokens": "The most tokens in one step; longer prompts run in chunks. 512 on CPUs, 4096 on GPUs.",
    "max_num_queued_reqs": "The most requests that may be open at once; more are refused.",
    "kv_tokens": "How many tokens each engine's KV pool holds. By default, 4 GiB on CPUs, and what is free on a GPU.",
    "enable_prefix_caching": "Reuse the KV of prompts that start alike.",
    "kv_offloading_size": "Also keep KV in this much host memory, in GiB. All the engines of a host share that.",
    "kv_cache_dir": "Also keep KV in this folder. It outlives the server, and several servers may share it.",
    "kv_cache_dir_size": f"The most that the folder holds, in GiB. By default, {DEFAULT_KV_CACHE_DIR_SIZE:g}.",
    "quantization": "int8 rounds the weights to 8 bits as they load. A quantized checkpoint needs no flag.",
    "speculative": "ngram, or a small model with the same vocabulary, to guess tokens for the model to check.",
    "speculative_revision": "The branch, tag or commit of that small model.",
    "num_speculative_tokens": "Fix the length of those guesses. By default, it adapts.",
    "enable_lora": "Serve LoRA adapters beside the model. A request chooses one by giving its name as the model.",
    "max_loras": "The most adapters in one step. Requests for others wait their turn.",
    "max_lora_rank": "The highest rank that an adapter may have.",
    "enable_weight_updates": "Allow the routes that pause the server, and load weights and adapters from its files.",
    "logprobs_mode": "processed_logprobs are those of the sampling itself, after temperature, top_p and the like.",
    "max_logprobs": "The most alternatives that a request may ask for at each position.",
    "kv_link": "How KV moves. auto is the fastest that reaches. nccl also allows NCCL between hosts.",
    "kv_lease_timeout": "Seconds after which a reservation, or held KV, that nobody claims is freed.",
    "cluster_key": "A file from `ekiden keygen`. It opens handoffs to other hosts that have the same one.",
    "kv_host": "The address at which those hosts reach this one. By default, that of the default route.",
    "kv_port": "The first engine's port for them; the others follow it. 0 picks free ports.",
    "kv_events_config": "Publish changes to the prefix cache over ZeroMQ. It takes vLLM's JSON.",
    "tokens_only": "Load no tokenizer, and serve token ids alone.",
    "enable_debug": "Record a trace, and allow the debug routes and calls.",
}
FRONTEND_FLAGS = {
    "served_model_name": "The model's name in the API. Repeat it for more; replies carry the first. By default, MODEL.",
    "api_key": "Require this key on all but /health, /metrics and the console's files. Repeat it to accept several. "
    "By default, $EKIDEN_API_KEY.",
    "allowed_origins": "The origins whose pages may call the API, separated by commas, or *.",
    "root_path": "The prefix under which a proxy serves this. Every route answers with it and without it.",
    "ssl_certfile": "Serve HTTPS with this certificate, in PEM, followed by any intermediate ones.",
    "ssl_keyfile": "The certificate's key, in PEM, unless it is in the same file.",
    "embedding_model": "A model to serve on /v1/embeddings, beside MODEL.",
    "reranker_model": "A cross-encoder to serve on /v1/rerank and /score, beside MODEL.",
    "lora_modules": 'Adapters to load at the start, each as NAME=FOLDER or {"name": NAME, "path": FOLDER}.',
    "allowed_media_domains": "The hosts that images may be fetched from, separated by commas.",
    "chat_template": "A Jinja file, or a template's text, to use in place of the model's chat template.",
    "tool_call_parser": "The format of the model's tool calls, by vLLM's name. By default, the chat template's.",
    "reasoning_parser": "The format of the model's reasoning, by vLLM's name. By default, the chat template's.",
    "stall_timeout": "Seconds without progress after which an engine is replaced.",
    "request_memory_gib": "Memory that all requests in progress may hold in the frontend, in GiB.",
    "shutdown_timeout": "Seconds that open requests get to finish after SIGTERM.",
    "sse_keep_alive_interval": "Seconds of silence after which a stream gets a keep-alive. 0 sends none.",
}
REPEATED_FLAGS = "api_key", "served_model_name", "lora_modules"
LIVE_FLAGS = "enable_lora", "lora_modules", "max_loras", "max_lora_rank", "enable_weight_updates"  # A router has none.
ROUTER_MODES = "auto, disagg, round-robin, cache-aware or package.module:Class."
BALANCE_FACTOR = "In disagg, the share of a prompt that the decode engine computes."


def _flag(name: str, kind: Any, default: Any, help: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, Option(help=help, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


_FLEET_FLAGS = [
    _flag("engines", int | None, None, "How many engines, each for both prefill and decode."),
    _flag("prefill", int | None, None, "How many prefill engines."),
    _flag("decode", int | None, None, "How many decode engines."),
    _flag(
        "router_mode", str | None, None, f"{ROUTER_MODES} By default, disagg with --prefill, and otherwise cache-aware."
    ),
    _flag("pd_balance_factor", float, 0.0, BALANCE_FACTOR),
    _flag("attach", list[str] | None, None, "Use running engines, each as ADDRESS, prefill=ADDRESS or decode=ADDRESS."),
    _flag("cluster", Literal["ray"] | None, None, "Place the engines on a Ray cluster."),
    _flag("ray_address", str | None, None, "By default, $RAY_ADDRESS, or else a local Ray."),
]
_PROCESS_FLAGS = [
    _flag("log_level", str, "info", "debug, info, warning, error or critical."),
    _flag("log_format", str, "text", "text, or json for one object on each line of standard error."),
    _flag(
        "config",
        Path | None,
        None,
        "A TOML or YAML file whose keys are these flags' names. The command line wins.",
        metavar="FILE",
    ),
    inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
]

Command = Callable[..., None]


def with_flags(*left_out: str, has_fleet: bool = False) -> Callable[[Command], Command]:
    """Gives a command `--config`, the log's flags, and the frontend's and engine's flags other than `left_out`.

    `has_fleet` adds those that say which engines there are. The command receives all these in its `**options`. It runs
    with logging set up, and its errors become one line. Register it as a `ServingCommand`, which reads the file.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(context: typer.Context, config: Path | None, log_level: str, log_format: str, **arguments: Any) -> None:
            with one_line_errors():
                configure_logging(log_level, log_format)
                for note in context.meta[NOTES]:
                    logger.warning("%s", note)
                if problems := find_problems(arguments, context):
                    exit_with_errors(problems)
                command(**arguments)

        *own, _ = inspect.signature(command).parameters.values()
        fields = {**inspect.signature(FrontendConfig).parameters, **inspect.signature(EngineConfig).parameters}
        flags = [*_FLEET_FLAGS] if has_fleet else []
        for name, text in (FRONTEND_FLAGS | ENGINE_FLAGS).items():
            if name not in left_out:
                kind = list[str] | None if name in REPEATED_FLAGS else fields[name].annotation
                flags.append(_flag(name, kind, fields[name].default, text))
        flags += _PROCESS_FLAGS
        run.__dict__["__signature__"] = inspect.Signature([*own, *flags])
        run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
        return run

    return decorate
