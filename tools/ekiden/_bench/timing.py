"""Sends one streamed request, times its chunks by the event loop's clock, and checks that the answer is whole."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

import aiohttp
import msgspec

from ekiden._bench.workloads import as_text
from ekiden_transport.errors import EkidenError

PromptForm = Literal["ids", "text", "chat"]

_MAX_EVENT_BYTES = 16 << 20
_MAX_REASON_CHARS = 200


class BrokenStreamError(EkidenError):
    """The server answered 200, and then did not deliver what was asked for."""


@dataclass(frozen=True)
class Dialect:
    """How to word a request for a server."""

    model: str | None = None
    prompts: PromptForm = "ids"
    ignore_eos: bool = True
    vocab_size: int | None = None

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.prompts == "chat" else "/v1/completions"

    def body(self, prompt: list[int], output: int) -> dict[str, Any]:
        body = {"max_tokens": output, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        if self.prompts == "chat":
            body["messages"] = [{"role": "user", "content": as_text(prompt)}]
        elif self.prompts == "text":
            body["prompt"] = as_text(prompt)
        else:
            body["prompt"] = [each % self.vocab_size for each in prompt] if self.vocab_size else prompt
        if self.model is not None:
            body["model"] = self.model
        if self.ignore_eos:
            body["ignore_eos"] = True
        return body


@dataclass(frozen=True)
class Timing:
    """When the chunks of one whole answer arrived, and its counts of tokens."""

    chunks_s: list[float]  # From the start to each chunk that had tokens. Never empty.
    output_tokens: int
    prompt_tokens: int | None = None
    cached_tokens: int | None = None


class _Delta(msgspec.Struct):
    """What one chunk adds to a chat message."""

    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    """A chunk's choice, which has `text` in a completion and `delta` in a chat."""

    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    """The part of the usage that counts cached tokens."""

    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    """The server's own counts of tokens."""

    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    """One event of a stream, with only the fields that are read. Servers differ in which they send."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _Tally:
    """What a stream has delivered so far."""

    def __init__(self) -> None:
        self._with_text_s: list[float] = []
        self._blank_s: list[float] = []  # A special token, or part of a character, has no text.
        self._blank_finish_s: float | None = None
        self._finish_reason: str | None = None
        self._usage = _Usage()

    def add(self, data: bytes, now_s: float) -> None:
        try:
            chunk = _decode_chunk(data)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise BrokenStreamError("the stream had an event that is no completion chunk") from None
        if chunk.error:
            raise BrokenStreamError(f"the stream ended with an error: {_reason(data)}")
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        delta = choice.delta or _Delta()
        if choice.text or delta.content or delta.reasoning or delta.reasoning_content:
            self._with_text_s.append(now_s)
        elif choice.finish_reason:
            self._blank_finish_s = now_s
        elif not (delta.role or self._finish_reason):  # Some servers send the role before they start the prefill.
            self._blank_s.append(now_s)
        self._finish_reason = choice.finish_reason or self._finish_reason

    def finish(self, asked: int, must_reach_length: bool) -> Timing:
        """The timing of the ended stream. Raise `BrokenStreamError` if it did not deliver what was `asked` for."""
        if self._finish_reason is None:
            raise BrokenStreamError("the stream was cut before its finish reason")
        if self._finish_reason not in ("length", "stop"):
            raise BrokenStreamError(f"the stream finished with the reason {self._finish_reason[:40]!r}")
        chunks_s = sorted(self._with_text_s + self._blank_s)
        usage = self._usage
        tokens = usage.completion_tokens
        if tokens is None:
            tokens = asked if self._finish_reason == "length" else len(chunks_s)
        if must_reach_length and tokens != asked:
            hint = "; if it lacks ignore_eos, give --no-ignore-eos" if self._finish_reason == "stop" else ""
            raise BrokenStreamError(f"the server did not generate the {asked} tokens asked for{hint}")
        # A chunk without text may be a token or mere framing. The count of tokens tells which.
        if len(chunks_s) > tokens:
            chunks_s = self._with_text_s
        elif self._blank_finish_s is not None and len(chunks_s) == tokens - 1:
            chunks_s.append(self._blank_finish_s)
        if not chunks_s or tokens < 1:
            raise BrokenStreamError("the stream had no tokens")
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        return Timing(chunks_s, tokens, usage.prompt_tokens, cached)


async def time_stream(
    http: aiohttp.ClientSession,
    url: str,
    dialect: Dialect,
    prompt: list[int],
    output: int,
    start_s: float | None = None,
) -> Timing:
    """Ask for `output` tokens, and time the answer's chunks from `start_s`, or from now.

    This raises `BrokenStreamError`, or aiohttp's errors.
    """
    clock = asyncio.get_running_loop().time
    tally = _Tally()
    body = msgspec.json.encode(dialect.body(prompt, output))
    headers = {"content-type": "application/json"}
    if start_s is None:
        start_s = clock()
    async with http.post(url + dialect.path, data=body, headers=headers, allow_redirects=False) as response:
        if response.status != 200:
            reason = _reason(await response.content.read(_MAX_EVENT_BYTES))
            raise aiohttp.ClientResponseError(response.request_info, (), status=response.status, message=reason)
        if response.content_type == "application/json":
            raise BrokenStreamError("the server did not stream its answer")
        async for data in _events(response.content):
            tally.add(data, clock() - start_s)
    return tally.finish(output, dialect.ignore_eos)


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event, except for `[DONE]`. The space after `data:` is optional."""
    unfinished = b""
    fields: list[bytes] = []
    async for received in content.iter_any():
        *lines, unfinished = (unfinished + received).split(b"\n")
        if len(unfinished) > _MAX_EVENT_BYTES:
            raise BrokenStreamError("the stream had a line without an end")
        for line in lines:
            if line.startswith(b"data:"):
                fields.append(line[5:].strip())
            elif not line.strip():
                data = b"\n".join(fields)
                if data not in (b"", b"[DONE]"):
                    yield data
                fields.clear()


def _reason(body: bytes) -> str:
    """The message in an error's body, as one short line that is safe to print on a terminal."""
    text = body.decode(errors="replace")
    try:
        match msgspec.json.decode(text):
            case {"error": {"message": str(message)} | str(message)} | {"message": str(message)}:
                text = message
    except (msgspec.DecodeError, RecursionError):
        pass
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MAX_REASON_CHARS]
