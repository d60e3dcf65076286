"""The flags of `ekiden bench`. The rest of the package is imported only when it runs."""

import random
from pathlib import Path
from typing import Annotated, cast, get_args

import typer
from typer import Argument, Option

from ekiden._process import one_line_errors
from ekiden_transport.errors import StartupError

_ONE_OR_EACH = "Give it once, or once for each URL."


def bench(
    urls: Annotated[list[str] | None, Argument(help="The servers. By default, http://127.0.0.1:8000.")] = None,
    workload: Annotated[list[str] | None, Option(help="Any of single,batch,long,agents. By default, all.")] = None,
    input_len: Annotated[int | None, Option(help="Tokens in each prompt, in place of a workload.")] = None,
    output_len: Annotated[int | None, Option(help="Tokens in each answer, in place of a workload.")] = None,
    shared_prefix: Annotated[int | None, Option(help="Further tokens, with which all prompts start.")] = None,
    requests: Annotated[int | None, Option(help="Requests in each round. By default, the workload's, or 64.")] = None,
    rate: Annotated[list[str] | None, Option(help="Poisson arrivals per second. 1,2,4 gives a curve.")] = None,
    concurrency: Annotated[list[str] | None, Option(help="The most requests at once. 1,4,16 gives a curve.")] = None,
    rounds: Annotated[int | None, Option(help="Runs of each case. By default, 1, or 4 with several URLs.")] = None,
    target_first_token_ms: Annotated[float, Option(help="For goodput: the most time to the first token.")] = 1000,
    target_per_token_ms: Annotated[float, Option(help="For goodput: the most mean time per later token.")] = 100,
    target_total_ms: Annotated[float | None, Option(help="For goodput: the most time to the last token.")] = None,
    name: Annotated[list[str] | None, Option(help="A server's name in the results. Give one for each URL.")] = None,
    model: Annotated[list[str] | None, Option(help=f"By default, the server's first. {_ONE_OR_EACH}")] = None,
    api_key: Annotated[list[str] | None, Option(help=f"Sent as a bearer token. {_ONE_OR_EACH}")] = None,
    prompts: Annotated[str, Option(help="ids, or for servers that take no token ids, text or chat.")] = "ids",
    vocab_size: Annotated[int | None, Option(help="Keep ids under this, for a vocabulary under 30,000.")] = None,
    ignore_eos: Annotated[bool, Option(help="Ask for answers of full length, and fail shorter ones.")] = True,
    seed: Annotated[int | None, Option(help="For prompts and arrivals. By default, a new one.")] = None,
    timeout: Annotated[float, Option(help="Seconds after which a request counts as failed.")] = 600,
    json: Annotated[Path | None, Option(help="Write the figures and every request's times to this file.")] = None,
    plot: Annotated[Path | None, Option(help="Draw latency against throughput in this SVG file.")] = None,
) -> None:
    """Measure and compare OpenAI-compatible servers. It reports throughput, latency and goodput."""
    from ekiden._bench.plan import Plan, Targets, check_positive, plan_cases, plan_servers
    from ekiden._bench.run import run
    from ekiden._bench.timing import Dialect, PromptForm

    with one_line_errors():
        if prompts not in get_args(PromptForm):
            raise StartupError(f"--prompts takes ids, text or chat, not {prompts!r}")
        check_positive("--vocab-size", vocab_size)
        dialect = Dialect(prompts=cast(PromptForm, prompts), ignore_eos=ignore_eos, vocab_size=vocab_size)
        servers = plan_servers(urls or ["http://127.0.0.1:8000"], name or [], model or [], api_key or [], dialect)
        if rounds is None:
            rounds = 4 if len(servers) > 1 else 1
        plan = Plan(
            servers,
            plan_cases(workload or [], input_len, output_len, shared_prefix, requests, concurrency or [], rate or []),
            seed=random.getrandbits(32) if seed is None else seed,  # A fixed one would find its prompts cached.
            rounds=rounds,
            timeout_s=timeout,
            targets=Targets(target_first_token_ms, target_per_token_ms, target_total_ms),
        )
        raise typer.Exit(run(plan, json, plot))
