"""The flags of `ekiden run-batch`. What runs it is imported only then."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ekiden._cli.flags import with_flags
from ekiden._script.flags import SERVER_FLAGS
from ekiden_engine.config import DEFAULT_MODEL
from ekiden_transport.support.logs import log_options


@with_flags(*SERVER_FLAGS, has_fleet=True)
def run_batch(
    input_file: Annotated[Path, Option("--input-file", "-i", help="A JSON request on each line, as for OpenAI.")],
    output_file: Annotated[
        Path, Option("--output-file", "-o", help="For the results. If it has some, the run goes on.")
    ],
    model: Annotated[str, Argument(help="As for `ekiden serve`.")] = DEFAULT_MODEL,
    progress: Annotated[bool, Option(help="Show a progress bar, on a terminal.")] = True,
    **options: Any,
) -> None:
    """Answer a file of requests, with no server. An interrupted run goes on where it stopped.

    It exits with 0 if every line succeeded, 3 if some failed, 130 if it was interrupted, and 1 if it could not go on.
    """
    from ekiden._batch import run
    from ekiden._launch.serve import read_options

    plan, frontend = read_options(model, **options)
    shows_progress = progress and log_options().format == "text"
    raise typer.Exit(run.run_batch(plan, frontend, input_file, output_file, shows_progress))
