"""Runs a plan in a terminal: progress on standard error, tables on standard output, and the files."""

import asyncio
import contextlib
import os
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ekiden._bench.figures import summarize, tokens_per_s
from ekiden._bench.load import Outcome, Round, run_plan
from ekiden._bench.plan import Case, Plan, Server
from ekiden._bench.plot import as_svg
from ekiden._bench.report import as_json, as_tables
from ekiden._process import allow_many_files
from ekiden_transport.errors import StartupError

_INTERRUPTED = 130


def run(plan: Plan, json_file: Path | None, plot_file: Path | None) -> int:
    """Run the plan, report its results, and return the exit status, which is 1 if any request failed.

    After Ctrl-C, the rounds that had finished are still reported.
    """
    _check_files(json_file, plot_file)
    allow_many_files()
    rounds: list[Round] = []
    is_interrupted = False
    try:
        asyncio.run(_measure(plan, rounds))  # Not uvloop, whose clock counts whole milliseconds.
    except KeyboardInterrupt:
        is_interrupted = True
    if figures := summarize(plan, rounds):
        print(as_tables(plan, figures))
        if json_file:
            _write(json_file, as_json(plan, figures, rounds))
        if plot_file:
            _write(plot_file, as_svg(figures))
    if is_interrupted:
        return _INTERRUPTED
    return 1 if any(each.failed for each in figures) else 0


async def _measure(plan: Plan, rounds: list[Round]) -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    runs_per_case = plan.rounds * len(plan.servers)
    # Drawing takes the interpreter's lock from the timing, so it is rare.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
    task = bar.add_task("Warming up", total=runs_per_case * sum(case.work.requests for case in plan.cases))

    def watch(server: Server, case: Case, _: Outcome) -> None:
        bar.update(task, advance=1, description=f"{case.name}, {case.load}, {server.name}")

    with contextlib.nullcontext() if bar.disable else bar:
        async for each in run_plan(plan, watch):
            rounds.append(each)
            failed = sum(outcome.timing is None for outcome in each.outcomes)
            console.print(
                f"[{len(rounds)}/{runs_per_case * len(plan.cases)}] {each.case.name}, {each.case.load}, "
                f"{each.server.name}: {tokens_per_s(each):.1f} tokens/s" + (f", {failed} failed" if failed else "")
            )


def _check_files(json_file: Path | None, plot_file: Path | None) -> None:
    """Check before the run that its files can be written, so that a typing mistake does not cost its results."""
    if plot_file and plot_file.suffix.lower() != ".svg":
        raise StartupError(f"--plot writes SVG, so its name must end in .svg, not {plot_file.name!r}")
    if json_file and plot_file and json_file.absolute() == plot_file.absolute():
        raise StartupError("--json and --plot name the same file")
    for file in filter(None, (json_file, plot_file)):
        is_new = not os.path.lexists(file)
        try:
            file.open("a").close()
        except OSError as error:
            raise StartupError(f"cannot write {file}: {error.strerror}") from None
        if is_new:
            file.unlink()


def _write(file: Path, text: str) -> None:
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise StartupError(f"cannot write {file}: {error.strerror}") from None
