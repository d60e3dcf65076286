"""`ekiden chat`: a conversation in the terminal. Replies go to standard output, and all else to standard error."""

import contextlib
import sys
import time

import typer

from ekiden._cli.http import RESUME_TIMEOUT_S, Json, Remote, printable
from ekiden_transport.errors import EkidenError
from ekiden_transport.support.nulls import without_nulls

_HELP = "Ctrl-C stops a reply. /clear starts again, and /exit or Ctrl-D leaves."


class Chat:
    """A conversation with a running server.

    `sampling` has fields of the request; those that are None keep the model's defaults.
    """

    def __init__(self, remote: Remote, system: str | None, sampling: Json) -> None:
        self._remote = remote
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[Json] = []
        self._fields = without_nulls(sampling)
        self._fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}

    def converse(self) -> None:
        """Read lines from standard input and answer each, until the input ends or the user leaves."""
        _print_note(f"{self._remote.model_name()} at {self._remote.url}\n{_HELP}")
        is_typed = sys.stdin.isatty()
        if is_typed:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 (gives `input` its editing and history)
        while True:
            try:
                line = input("\n> " if is_typed else "")
                if not self._handle_line(line.strip()):
                    return
            except EOFError:
                _print_note("")
                return
            except KeyboardInterrupt:
                _print_note("\nTo leave, type /exit or press Ctrl-D.")
            except EkidenError as error:
                if not is_typed:
                    raise
                hint = " (/clear empties the conversation)" if "too long" in str(error) else ""
                typer.secho(f"error: {error}{hint}", err=True, fg="red")

    def ask(self, prompt: str) -> None:
        """Send one message, and print the reply as it streams.

        A reply that is stopped stays in the conversation, as far as it got.
        """
        question = {"role": "user", "content": prompt}
        body = self._fields | {"messages": [*self._opening, *self._turns, question]}
        reply = _Reply()
        try:
            with contextlib.closing(self._remote.stream("/v1/chat/completions", body, reply.note_loss)) as chunks:
                for chunk in chunks:
                    reply.show(chunk)
        except KeyboardInterrupt:
            reply.ending = "stopped"
        finally:
            if reply.num_tokens or reply.ending:
                print(flush=True)
        if reply.text:
            self._turns += [question, {"role": "assistant", "content": reply.text}]
        _print_note(reply.summary())

    def _handle_line(self, line: str) -> bool:
        """Run a slash command, or send the line as a message. Return whether the conversation goes on."""
        if line == "/clear":
            self._turns.clear()
            _print_note("The conversation is empty.")
        elif line in ("/exit", "/quit"):
            return False
        elif line.startswith("/") and line[1:].isalpha():
            _print_note(_HELP)
        elif line:
            self.ask(line)
        return True


class _Reply:
    """Prints one reply's chunks, and keeps its text and its times."""

    def __init__(self) -> None:
        self.text = self.ending = ""
        self.num_tokens = 0
        self._is_lost = self._was_resumed = False
        self._start_s = self._first_s = self._last_s = time.monotonic()

    def note_loss(self) -> None:
        self._is_lost = True
        _print_note(f"\n[lost the server; waiting up to {RESUME_TIMEOUT_S} s to resume the reply, or until Ctrl-C]")

    def show(self, chunk: Json) -> None:
        self._was_resumed = self._is_lost
        for choice in chunk["choices"]:
            self._last_s = time.monotonic()
            if not self.num_tokens:
                self._first_s = self._last_s
            self.num_tokens = chunk["usage"]["completion_tokens"]
            text = choice["delta"].get("content") or ""
            self.text += text
            if reasoning := choice["delta"].get("reasoning"):
                typer.secho(printable(reasoning), err=True, dim=True, nl=False)
            print(printable(text), end="", flush=True)
            self.ending = {"length": "reached the token limit", "abort": "aborted"}.get(choice["finish_reason"], "")

    def summary(self) -> str:
        parts = ["1 token" if self.num_tokens == 1 else f"{self.num_tokens} tokens"]
        if self.num_tokens:
            parts.append(f"first in {(self._first_s - self._start_s) * 1000:.0f} ms")
        if self.num_tokens > 1 and self._last_s > self._first_s:
            parts.append(f"{(self.num_tokens - 1) / (self._last_s - self._first_s):.1f} tokens/s")
        if self._was_resumed:
            parts.append("resumed")
        if self.ending:
            parts.append(self.ending)
        return f"[{', '.join(parts)}]"


def _print_note(text: str) -> None:
    typer.secho(text, err=True, dim=True)
