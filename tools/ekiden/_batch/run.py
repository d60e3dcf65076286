"""One run of a batch: opens its files, keeps the engines fed, and says how it went."""

import asyncio
import contextlib
import gc
import itertools
import logging
import os
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from ekiden._batch.handlers import Handlers, digest_model
from ekiden._batch.lines import OPENS_ARRAY, Line, read_lines
from ekiden._batch.results import Results
from ekiden._batch.scratch import Scratch
from ekiden._launch.hosting import run_until_signal
from ekiden._launch.serve import Plan, prepare_launches
from ekiden._process import quiet_request_log
from ekiden._script.progress import Advance, progress_bar
from ekiden._script.service import batch_window, run_with_service
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.generation.pacing import Pacer
from ekiden_frontend.service import Service
from ekiden_transport.errors import EkidenError, StartupError
from ekiden_transport.support.tasks import run_together

logger = logging.getLogger("ekiden")

SOME_FAILED = 3
INTERRUPTED = 130
_MAX_OPEN_BYTES = 64 << 20  # No more lines are read while the open ones have this much.
_MAX_LOGGED_FAILURES = 20
_FORMAT = (
    "a batch file has one JSON object on each line, with custom_id, url and body "
    "(`jq -c '.[]'` makes that of an array, and `jq -c .` of indented objects)"
)


def run_batch(plan: Plan, config: FrontendConfig, source: Path, target: Path, shows_progress: bool) -> int:
    """Answer the lines of `source` that `target` has no result for yet, and return the exit status."""
    with contextlib.ExitStack() as stack:
        try:
            batch = _open_batch(source, target, shows_progress, stack)
        except OSError as error:
            raise StartupError(f"cannot use {error.filename or target}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise StartupError(_describe_scratch_error(error)) from None
        if not logger.isEnabledFor(logging.DEBUG):
            quiet_request_log()  # It would bury the lines that fail.
        with contextlib.suppress(KeyboardInterrupt), prepare_launches(plan, config) as plan:
            run_until_signal(run_with_service(plan, config, batch.run))
        print(batch.summary(target), file=sys.stderr)
        return batch.exit_status


def _open_batch(source: Path, target: Path, shows_progress: bool, stack: contextlib.ExitStack) -> "_Batch":
    """Find all that can be wrong with the two files, before any model is loaded."""
    for path in (source, target):
        if path.exists() and not path.is_file():
            raise StartupError(f"{path} must be a plain file, so that an interrupted run can go on")
    file = stack.enter_context(source.open(encoding="utf-8-sig", errors="surrogateescape"))
    if target.exists() and os.path.samestat(os.fstat(file.fileno()), target.stat()):
        raise StartupError(f"{target} is the input; name another file for the output")
    num_lines = _count_lines(source, file)
    scratch = stack.enter_context(contextlib.closing(Scratch()))
    results = Results(target, stack.enter_context(target.open("a+b")), scratch)
    results.read_earlier(read_lines(file))
    return _Batch(file, num_lines, results, scratch, shows_progress)


def _count_lines(path: Path, file: TextIO) -> int:
    """Raise if no line is a request, as in a file of another format or encoding."""
    first = next(read_lines(file), None)
    if first and first.problem == OPENS_ARRAY:  # Its last item has no comma, and so would pass for a request.
        raise StartupError(f"{path} is a JSON array; {_FORMAT}")
    num_lines, has_requests = 0, False
    for line in read_lines(file):
        num_lines += 1
        has_requests = has_requests or not line.problem
    if first and not has_requests:
        raise StartupError(f"{path} has no usable request; {first.name}: {first.problem}; {_FORMAT}")
    return num_lines


def check_models(lines: Iterable[Line], served: list[str]) -> None:
    """Raise if every request names a model that is not here, as those of a file that was written for OpenAI do."""
    missing = ""
    for line in lines:
        if line.problem:
            continue
        if not line.model or line.model in served:
            return
        missing = missing or line.model[:200]
    if missing:
        advice = f"to have {served[0]!r} answer, add --served-model-name {missing!r}"
        raise StartupError(f"every request names a model that is not here; {advice}")


def _describe_scratch_error(error: sqlite3.Error) -> str:
    return f"cannot write a temporary file: {error}; set TMPDIR to a folder that has room"


class _Batch:
    """The lines that remain. Each starts as soon as any other has ended."""

    def __init__(self, file: TextIO, num_lines: int, results: Results, scratch: Scratch, shows_progress: bool) -> None:
        self._file = file
        self._num_lines = num_lines
        self._results = results
        self._scratch = scratch
        self._shows_progress = shows_progress
        self._num_earlier = results.num_written
        self._num_open_bytes = 0
        self._num_logged = 0
        self._duration_s: float | None = None  # Once it has finished.

    @property
    def exit_status(self) -> int:
        if self._duration_s is None:
            return INTERRUPTED
        return SOME_FAILED if self._results.num_failed else 0

    def summary(self, target: Path) -> str:
        num_written, num_failed = self._results.num_written, self._results.num_failed
        if self._duration_s is None:
            return f"Interrupted: {self._how_far()}"
        earlier = f", of which {self._num_earlier:,} were there already" if self._num_earlier else ""
        counts = f"{num_written - num_failed:,} succeeded and {num_failed:,} failed"
        return f"Finished in {self._duration_s:.2f} s: {counts}. {target} has {num_written:,} results{earlier}."

    async def run(self, service: Service) -> None:
        start_s = time.monotonic()
        gc.freeze()  # As in a server: full collections then skip all that the start has made.
        try:
            check_models(read_lines(self._file), [*service.model_names, *service.side_models, *service.adapters])
            self._results.begin(digest_model(service))
            if self._num_earlier:
                logger.info("Going on after the %d results of an earlier run", self._num_earlier)
            with progress_bar("Requests", self._num_lines, self._shows_progress, self._num_earlier) as advance:
                await self._answer_all(service, advance)
            self._results.sync()
        except StartupError:
            raise
        except sqlite3.Error as error:
            raise EkidenError(f"{_describe_scratch_error(error)}; {self._how_far()}") from None
        except (EkidenError, OSError) as error:
            raise EkidenError(f"{error}; {self._how_far()}") from None
        self._duration_s = time.monotonic() - start_s

    def _how_far(self) -> str:
        done = f"{self._results.num_written:,} of {self._num_lines:,} results are written"
        return f"{done}, and the same command goes on from there"

    async def _answer_all(self, service: Service, advance: Advance) -> None:
        handlers, pacer = Handlers(service), Pacer()
        lines: Iterator[tuple[int, Line]] = itertools.islice(enumerate(read_lines(self._file)), self._num_earlier, None)
        has_room = asyncio.Event()

        async def work() -> None:
            while True:
                while self._num_open_bytes > _MAX_OPEN_BYTES:
                    has_room.clear()
                    await has_room.wait()
                if not await self._answer_next(lines, handlers):
                    return
                has_room.set()
                advance()
                await pacer.pause()  # A line that fails at once gives no other task a turn.

        await run_together(*(work() for _ in range(batch_window(service))))

    async def _answer_next(self, lines: Iterator[tuple[int, Line]], handlers: Handlers) -> bool:
        """Return whether there was a line left."""
        place, line = next(lines, (0, None))
        if line is None:
            return False
        self._num_open_bytes += len(line.body)
        status, body = await handlers.answer(self._scratch.claim_id(line))
        self._num_open_bytes -= len(line.body)
        if failure := self._results.add(place, line, status, body):
            self._log_failure(failure)
        return True

    def _log_failure(self, message: str) -> None:
        self._num_logged += 1
        if self._num_logged <= _MAX_LOGGED_FAILURES:
            logger.warning("Failed: %s", "".join(each if each.isprintable() else " " for each in message))
        elif self._num_logged == _MAX_LOGGED_FAILURES + 1:
            logger.warning("More lines have failed. The output has the error of each")
