"""The table of results, and the processes that keep one fault or hang from taking the other checks with it."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

Row = tuple[str, str, str]


class Report:
    """A check that raises has failed, and the next one still runs. A missed aim is shown, but is no failure."""

    def __init__(self, pipe: Connection | None = None) -> None:
        self.rows: list[Row] = []
        self._pipe = pipe

    @property
    def has_failed(self) -> bool:
        return any(status == "FAILED" for _, status, _ in self.rows)

    def check(self, name: str, work: Callable[..., object], *arguments: Any) -> None:
        try:
            self._add((name, "ok", str(work(*arguments) or "")))
        except Exception as error:
            traceback.print_exc()
            self._add((name, "FAILED", " ".join(repr(error).split())[:150]))

    def measure(self, name: str, detail: str, is_met: bool | None = None) -> None:
        self._add((name, {None: "", True: "aim met", False: "aim missed"}[is_met], detail))

    def isolate(self, name: str, timeout_s: float, group: Callable[..., None], *arguments: Any) -> None:
        """Run `group(report, *arguments)` in a new process, since an illegal access spoils a CUDA context for good."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_run_group, args=(theirs, group, arguments))
        process.start()
        theirs.close()
        deadline_s = time.monotonic() + timeout_s
        try:
            while ours.poll(max(0, deadline_s - time.monotonic())):
                if (row := ours.recv()) is None:
                    return
                self._add(row)
            self._add((name, "FAILED", f"not done after {timeout_s:g} s"))
        except EOFError:
            self._add((name, "FAILED", "its process died"))
        finally:
            process.kill()
            process.join()

    def table(self) -> str:
        return "\n".join(f"| {' | '.join(row)} |" for row in [("Check", "Result", "Detail"), ("---",) * 3, *self.rows])

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        if self._pipe is None:
            print(*filter(None, row), sep=": ", file=sys.stderr, flush=True)  # In case the table is never reached.
        else:
            self._pipe.send(row)


def _run_group(pipe: Connection, group: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    group(Report(pipe), *arguments)
    pipe.send(None)
    os._exit(0)  # An abandoned NCCL communicator could hang a normal exit.
