"""The `ekiden` command."""

import importlib.metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ekiden._bench.command import bench
from ekiden._cli.command_line import ServingCommand
from ekiden._cli.flags import BALANCE_FACTOR, ENGINE_FLAGS, FRONTEND_FLAGS, LIVE_FLAGS, ROUTER_MODES, with_flags
from ekiden._cli.run_batch import run_batch
from ekiden._process import one_line_errors
from ekiden_engine.config import DEFAULT_MODEL, EngineConfig
from ekiden_engine.devices import assign_devices, choose_device
from ekiden_transport.errors import EkidenError, StartupError
from ekiden_transport.net.keys import create_key

app = typer.Typer(
    help="An LLM inference server that gives the same answer, whatever happens.",
    epilog="Start with `ekiden serve`, then open http://127.0.0.1:8000 or run `ekiden chat`.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short.
)

Model = Annotated[str, Argument(help="A Hugging Face Hub id, OWNER/REPO:QUANT, a folder or a GGUF file.")]
Url = Annotated[str, Option(help="The server's address.", envvar="EKIDEN_URL")]
ApiKey = Annotated[str | None, Option(help="The server's key, if it has one.", envvar="EKIDEN_API_KEY")]
_LOCAL_URL = "http://127.0.0.1:8000"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(importlib.metadata.version("ekiden"))
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, Option("--version", help="Show the version and exit.", callback=_print_version)] = False,
) -> None:
    pass


@app.command(cls=ServingCommand)
@with_flags(has_fleet=True)
def serve(
    model: Model = DEFAULT_MODEL,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free port.")] = 8000,
    **options: Any,
) -> None:
    """Serve a model over HTTP, with the OpenAI API."""
    from ekiden._launch import serve as launcher

    launcher.serve(model, host=host, port=port, **options)


@app.command(cls=ServingCommand)
@with_flags(*FRONTEND_FLAGS)
def engine(
    model: Model,
    address: Annotated[
        str | None,
        Option(
            help="ipc:///path, or tcp://HOST:PORT, which beyond loopback needs --cluster-key. "
            "By default, a new private socket."
        ),
    ] = None,
    **options: Any,
) -> None:
    """Run one engine on a ZeroMQ address. It is for `serve --attach`, or the client library."""
    from ekiden._launch.engine_main import run_engine
    from ekiden_engine.inspection import obtain_model

    (config,) = assign_devices(choose_device(EngineConfig(model=model, **options)), 1)
    run_engine(
        config,
        lambda own: obtain_model(own, [own], needs_tokenizer=False),
        address,
        lambda bound: typer.echo(f"Serving {model} at {bound}"),
    )


@app.command(cls=ServingCommand)
@with_flags("enable_prefix_caching", "tensor_parallel_size", "embedding_model", "reranker_model", *LIVE_FLAGS)
def router(
    model: Model,
    router_host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    router_port: Annotated[int, Option(help="0 picks a free port.")] = 8000,
    endpoint_hosts: Annotated[str | None, Option(help="Separated by commas. By default, all 127.0.0.1.")] = None,
    endpoint_ports: Annotated[list[int], Option(help="Separated by spaces.")] = [8080],  # noqa: B006
    endpoint_num_gpus: Annotated[list[int] | None, Option(help="Separated by spaces. By default, all 1.")] = None,
    enable_prefix_cache: Annotated[bool, Option(help="For the endpoints that the router starts.")] = False,
    model_lib: Annotated[str | None, Option(help="Ignored: there is no library to compile.")] = None,
    router_mode: Annotated[str, Option(help=ROUTER_MODES)] = "disagg",
    prefill: Annotated[int, Option(help="How many of the first endpoints are for prefill.")] = 1,
    pd_balance_factor: Annotated[float, Option(help=BALANCE_FACTOR)] = 0.0,
    **options: Any,
) -> None:
    """Route over separate `ekiden serve` endpoints, with MLC's flags. Those that are not running are started."""
    from ekiden._launch.hosting import split_options
    from ekiden._launch.router import endpoint_addresses, route
    from ekiden._launch.topology import Topology

    own, config = split_options(model, options | {"enable_prefix_caching": enable_prefix_cache})
    addresses = endpoint_addresses(endpoint_hosts, endpoint_ports, endpoint_num_gpus)
    if len(addresses) > prefill:
        topology = Topology.from_flags(None, prefill, len(addresses) - prefill, router_mode, pd_balance_factor)
    elif router_mode == "disagg":
        raise StartupError(f"disagg needs a decode endpoint: give --endpoint-ports more than {prefill} port(s)")
    else:
        topology = Topology.from_flags(len(addresses), None, None, router_mode, pd_balance_factor)
    route(own, config, router_host, router_port, addresses, topology)


app.command(cls=ServingCommand)(run_batch)
app.command()(bench)


@app.command()
def chat(
    prompt: Annotated[str | None, Argument(help="Ask this and exit. Without it, a conversation starts.")] = None,
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. By default, the model's.")] = None,
    top_p: Annotated[float | None, Option(help="By default, the model's.")] = None,
    max_tokens: Annotated[int | None, Option(help="The most tokens in a reply.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None,
) -> None:
    """Chat with a running server. Ctrl-C stops the reply, not the program."""
    from ekiden._cli.chat import Chat
    from ekiden._cli.http import Remote

    sampling = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens, "seed": seed}
    with one_line_errors():
        session = Chat(Remote(url, api_key), system, sampling)
        if prompt is None:
            session.converse()
        else:
            session.ask(prompt)


@app.command()
def status(
    url: Url = _LOCAL_URL,
    api_key: ApiKey = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure, as JSON.")] = False,
) -> None:
    """Show a running server's engines. It fails unless one is ready."""
    from ekiden._cli.http import Remote
    from ekiden._cli.status import show_status

    with one_line_errors():
        if not show_status(Remote(url, api_key), as_json):
            raise EkidenError("no engine is ready; the server's log says why")


@app.command()
def inspect(
    model: Model,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    revision: Annotated[str | None, Option(help="The branch, tag or commit of a Hub model.")] = None,
    tokenizer: Annotated[str | None, Option(help=ENGINE_FLAGS["tokenizer"])] = None,
    tokenizer_revision: Annotated[str | None, Option(help=ENGINE_FLAGS["tokenizer_revision"])] = None,
) -> None:
    """Say whether a model will load, and what it needs. It downloads no weights.

    It fails unless the architecture and the format are supported.
    """
    from ekiden._cli.inspect import show_report
    from ekiden_engine.inspection import inspect_model

    with one_line_errors():
        report = inspect_model(model, revision=revision, tokenizer=tokenizer, tokenizer_revision=tokenizer_revision)
    show_report(report, as_json)
    raise typer.Exit(0 if report.supported else 1)


@app.command()
def keygen(file: Annotated[Path, Argument(help="Where to write the key.")] = Path("cluster.key")) -> None:
    """Create the key by which hosts trust each other's engines."""
    with one_line_errors():
        try:
            create_key(file)
        except FileExistsError:
            raise StartupError(f"{file} exists; remove it first, or name another file") from None
        except OSError as error:
            raise StartupError(f"cannot write {file}: {error.strerror}; name a file in a writable folder") from None
    typer.echo(f"Wrote {file}. Keep it secret, copy it to each host, and pass it as --cluster-key.")
