"""The `ekiden` command."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ekiden._logs import configure_logging
from ekiden_engine.config import DEFAULT_MODEL, EngineConfig
from ekiden_transport.errors import EkidenError

app = typer.Typer(
    help="An LLM inference server that gives the same answer, whatever happens.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_DEFAULTS = EngineConfig(model=DEFAULT_MODEL)


def _engine_option(description: str, *names: str) -> Any:
    return Option(*names, help=description, rich_help_panel="Engine")


Model = Annotated[str, Argument(help="A Hugging Face Hub id, or a folder.")]
Device = Annotated[str, _engine_option("auto, cpu or cuda.")]
Threads = Annotated[int | None, _engine_option("CPU threads. By default, the cores that this process may use.")]
MaxModelLen = Annotated[
    int | None, _engine_option("The most tokens in a prompt and its output. By default, the model's.")
]
MaxNumSeqs = Annotated[int, _engine_option("The most sequences that run at once.")]
MaxNumBatchedTokens = Annotated[int, _engine_option("The most tokens in one step; longer prompts run in chunks.")]
MaxNumQueuedReqs = Annotated[int, _engine_option("The most requests running or waiting; more are refused.")]
KvTokens = Annotated[int | None, _engine_option("The size of the KV pool. By default, about 4 GiB's worth.")]
EnablePrefixCaching = Annotated[bool, _engine_option("Reuse the KV of prompts that start alike.")]


@app.command()
def serve(
    context: typer.Context,
    model: Model = DEFAULT_MODEL,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.")] = 8000,
    served_model_name: Annotated[str | None, Option(help="The model's name in the API. By default, MODEL.")] = None,
    device: Device = _DEFAULTS.device,
    threads: Threads = None,
    max_model_len: MaxModelLen = None,
    max_num_seqs: MaxNumSeqs = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: MaxNumBatchedTokens = _DEFAULTS.max_num_batched_tokens,
    max_num_queued_reqs: MaxNumQueuedReqs = _DEFAULTS.max_num_queued_reqs,
    kv_tokens: KvTokens = None,
    enable_prefix_caching: EnablePrefixCaching = _DEFAULTS.enable_prefix_caching,
) -> None:
    """Serve a model over HTTP, with the OpenAI API."""
    from ekiden import _launcher

    with _one_line_errors():
        _launcher.serve(**context.params)


@app.command()
def engine(
    context: typer.Context,
    model: Model,
    address: Annotated[
        str | None, Option(help="ipc:///path or tcp://127.0.0.1:PORT. By default, a new private socket.")
    ] = None,
    device: Device = _DEFAULTS.device,
    threads: Threads = None,
    max_model_len: MaxModelLen = None,
    max_num_seqs: MaxNumSeqs = _DEFAULTS.max_num_seqs,
    max_num_batched_tokens: MaxNumBatchedTokens = _DEFAULTS.max_num_batched_tokens,
    max_num_queued_reqs: MaxNumQueuedReqs = _DEFAULTS.max_num_queued_reqs,
    kv_tokens: KvTokens = None,
    enable_prefix_caching: EnablePrefixCaching = _DEFAULTS.enable_prefix_caching,
) -> None:
    """Run one engine on a ZeroMQ address, for the client library."""
    from ekiden._engine_main import run_engine
    from ekiden_engine.models.files import locate_model

    with _one_line_errors():
        configure_logging()
        config = EngineConfig(**{name: value for name, value in context.params.items() if name != "address"})
        run_engine(
            config, lambda: locate_model(model), address, lambda bound: typer.echo(f"Serving {model} at {bound}")
        )


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except EkidenError as error:
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        raise typer.Exit(1) from None
