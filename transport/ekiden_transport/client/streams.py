"""Open requests on one engine, as streams of tokens. A subclass of `EngineClient` says how messages get there."""

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Self

from msgspec.structs import replace

from ekiden_transport.errors import (
    EngineLostError,
    EngineUnavailableError,
    InvalidRequestError,
    RequestAbortedError,
    RequestMovedError,
)
from ekiden_transport.protocol.messages import (
    Abort,
    DebugName,
    EngineInfo,
    EngineMetrics,
    Migrate,
    Opening,
    Outputs,
    PromptScores,
    ReleaseKv,
    Reservation,
    Snapshot,
    Span,
    StartGenerate,
    Submit,
    ToEngine,
    TokenLogprobs,
    TokenOutput,
    opened_request,
    with_request,
)
from ekiden_transport.protocol.validation import check_queue_room

# A reader that is this many steps behind gets all that a choice has as one output.
_STEPS_BEHIND_TO_MERGE = 8
_NOT_DIRECT = "an engine behind another HTTP server takes weights and adapters only from that server"


class OutputQueue:
    """The outputs of one request, until each choice has finished or an error has ended them all. It has one reader."""

    def __init__(self, request: Submit) -> None:
        self.request = request
        self._open_choices = set(range(request.sampling.n))
        self._inbox: deque[TokenOutput | Exception] = deque()
        self._num_unread = 0  # The tokens in the inbox.
        self._loop = asyncio.get_running_loop()
        self._reader: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TokenOutput:
        while self._open_choices:
            if not self._inbox:
                self._note_caught_up()
                self._reader = self._loop.create_future()
                await self._reader
                continue
            if len(self._inbox) > _STEPS_BEHIND_TO_MERGE * self.request.sampling.n:
                self._inbox = deque(_merged(self._inbox))
            output = self._inbox.popleft()
            if isinstance(output, Exception):
                self._open_choices.clear()
                raise output
            self._num_unread -= len(output.token_ids)
            if output.choice in self._open_choices:
                if output.finish_reason is not None:
                    self._open_choices.remove(output.choice)
                return output
        raise StopAsyncIteration

    def _note_caught_up(self) -> None:
        """Called when the reader has had all that has arrived."""

    def _append(self, news: TokenOutput | Exception) -> None:
        self._inbox.append(news)
        if isinstance(news, TokenOutput):
            self._num_unread += len(news.token_ids)
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def drop_choice(self, choice: int) -> None:
        """Stop one choice, and ignore whatever more arrives for it."""
        self._open_choices.discard(choice)
        self._wake_reader()  # It may have been waiting for this choice alone.

    def close(self) -> None:
        """Abort whatever is unfinished."""
        self._open_choices.clear()


def _merged(inbox: Iterable[TokenOutput | Exception]) -> list[TokenOutput | Exception]:
    """The same news, with each choice's tokens joined into its first output."""
    merged: list[TokenOutput | Exception] = []
    open_choices: dict[int, tuple[int, TokenOutput]] = {}  # Each with its place in the result.
    for news in inbox:
        if isinstance(news, Exception):
            return [*merged, news]
        if news.choice in open_choices and news.token_ids:
            place, first = open_choices[news.choice]
            first.token_ids.extend(news.token_ids)
            (first.logprobs or []).extend(news.logprobs or ())
            if news.finish_reason is not None:
                merged[place] = replace(first, finish_reason=news.finish_reason)
        else:
            first = replace(news, token_ids=news.token_ids.copy(), logprobs=news.logprobs and news.logprobs.copy())
            if news.token_ids:
                open_choices[news.choice] = len(merged), first
            merged.append(first)
    return merged


class TokenStream(OutputQueue):
    """One request that is open on an engine: its outputs, and the verbs that act on it."""

    def __init__(self, client: "EngineClient", request: Submit, wire_id: str) -> None:
        super().__init__(request)
        self.has_started = False  # Whether it has been in one of the engine's steps.
        self.on_lost: Callable[[EngineLostError], None] | None = None  # Told at once, ahead of the reader.
        self._client = client
        self._wire_id = wire_id
        self._reservation: Reservation | None = None
        self._prompt_logprobs: list[TokenLogprobs] = []  # Those that have come ahead of the first output.
        self._has_news = asyncio.Event()
        self._take_output: Callable[[TokenOutput], None] | None = None

    @property
    def is_lost(self) -> bool:
        """Whether it has failed or been closed."""
        return self._wire_id not in self._client._streams

    async def reserved(self) -> Reservation:
        """Wait for the answer to `PrepRecv`."""
        await self._has_news.wait()
        if self._reservation is None:
            await self.sent()  # Raises whatever ended the request.
        assert self._reservation is not None
        return self._reservation

    async def sent(self) -> None:
        """Wait for the answer to `RemoteSend`. A silent sender is given up on, since the receiver can do the work."""
        timeout_s = self._client.info.silence_timeout_s
        heard_s = self._loop.time()
        while not self._has_news.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(heard_s + timeout_s):
                    await self._has_news.wait()
                break
            if heard_s >= self._client._last_heard_s:
                raise EngineUnavailableError(f"the engine has said nothing for {timeout_s:g} s")
            heard_s = self._client._last_heard_s
        if (await anext(self)).finish_reason == "abort":
            raise RequestAbortedError

    def divert(self, take_output: Callable[[TokenOutput], None]) -> None:
        """Pass each output to a function as it arrives. The reader then gets only an error, or the end."""
        self._take_output = take_output
        backlog, self._inbox, self._num_unread = self._inbox, deque(), 0
        for news in backlog:
            self._put(news)

    def start_generate(self, begin: int) -> None:
        self._client._send(StartGenerate(self._wire_id, begin))

    def migrate(self) -> None:
        """Ask the engine to give the request up. It ends with `RequestMovedError`, unless it finishes first."""
        self._client._send(Migrate(self._wire_id))

    def drop_choice(self, choice: int) -> None:
        if choice in self._open_choices:
            self._client._send(Abort(self._wire_id, choice))
        super().drop_choice(choice)

    def close(self) -> None:
        self._client._streams.pop(self._wire_id, None)
        if self._open_choices:  # Also after an error that was never read, which may have had tickets.
            self._client._send(Abort(self._wire_id))
        super().close()

    def _add_scores(self, scores: PromptScores) -> None:
        self._prompt_logprobs[scores.start :] = scores.logprobs

    def _with_scores(self, output: TokenOutput) -> TokenOutput:
        """The first output, with the prompt logprobs that came ahead of it."""
        logprobs, self._prompt_logprobs = self._prompt_logprobs, []
        return replace(output, prompt_logprobs=logprobs)

    def _put(self, news: Reservation | TokenOutput | Exception) -> None:
        self._has_news.set()
        if isinstance(news, TokenOutput):
            if self._prompt_logprobs and news.prompt_logprobs is not None:
                news = self._with_scores(news)
            if self._take_output is None:
                self._append(news)
            elif news.choice in self._open_choices:
                if news.finish_reason is not None:
                    super().drop_choice(news.choice)
                self._take_output(news)
        elif isinstance(news, Reservation):
            self._reservation = replace(news, request_id=self.request.request_id)
        else:
            self._append(news)


class EngineClient(ABC):
    """The caller's end of one engine. It opens requests there, and sorts what comes back into their streams."""

    info: EngineInfo
    engine_pid: int | None = None  # Only for another server: that of its first engine, as of the last `metrics`.

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self.on_change: Callable[[], None] = lambda: None  # Told whenever `is_reachable` or `info` may have changed.
        self._close_reason = ""
        self._last_heard_s = 0.0
        self._ids = itertools.count()
        self._streams: dict[str, TokenStream] = {}

    @property
    def is_reachable(self) -> bool:
        return not self.closed.is_set()

    @property
    def is_full(self) -> bool:
        return len(self._streams) >= self.info.max_num_queued_reqs

    def open(self, message: Opening) -> TokenStream:
        """Send a request that `accept_request` has passed. The caller must close the stream."""
        self._check_open()
        check_queue_room(len(self._streams), 1, self.info.max_num_queued_reqs)
        request = opened_request(message)
        # Callers may reuse an id while late outputs of its last use are still on their way.
        wire_id = f"{request.request_id}#{next(self._ids)}"
        # A long prompt's logprobs in one message would hold up the other streams while it is decoded.
        is_scored = request.sampling.prompt_logprobs is not None
        self._send(with_request(message, replace(request, request_id=wire_id, splits_prompt_logprobs=is_scored)))
        stream = self._streams[wire_id] = TokenStream(self, request, wire_id)
        return stream

    def abort(self, request_id: str) -> None:
        """End the open requests with this id. Their streams finish with the reason `abort`."""
        for wire_id, stream in self._streams.items():
            if stream.request.request_id == request_id:
                self._send(Abort(wire_id))

    def evict_all(self) -> None:
        """End every open request with `RequestMovedError`, and keep none of their KV."""
        for wire_id in list(self._streams):
            self._send(Abort(wire_id))
            self._fail(wire_id, RequestMovedError())

    def release_kv(self, ticket: str) -> None:
        """Have the engine tell the ticket's issuer that nobody will pull its KV."""
        self._send(ReleaseKv(ticket))

    def close(self, reason: str = "the connection to the engine is closed") -> None:
        """Disconnect for good. The open requests fail with `EngineLostError`."""
        if not self.closed.is_set():
            self._fail_streams(reason)
            self._close_reason = reason
            self.closed.set()
            self._disconnect(reason)
            self.on_change()

    async def check_health(self) -> float:
        """Return once the engine has answered, with how long it has now been waiting for one step on its GPU.

        An engine answers even between the layers of a long prefill.
        """
        return (await self.metrics()).device_wait_seconds

    def take_incidents(self) -> Counter[str]:
        """What `metrics` has found to have befallen another server's own engines since the last call."""
        return Counter()

    async def check_weights(self, snapshot: Snapshot) -> EngineInfo:
        """The `info` that these weights would give, or an `InvalidRequestError` that says why they do not fit."""
        raise InvalidRequestError(_NOT_DIRECT)

    async def update_weights(self, snapshot: Snapshot) -> EngineInfo:
        """Replace the engine's weights, and return its new `info`. Its open requests fail with `OtherWeightsError`.

        After an `InvalidRequestError` nothing has changed. An engine that fails halfway exits.
        """
        raise InvalidRequestError(_NOT_DIRECT)

    async def load_adapter(self, snapshot: Snapshot) -> None:
        """Let requests name this adapter by the snapshot's digest. The engine then has no more need of the folder."""
        raise InvalidRequestError(_NOT_DIRECT)

    async def unload_adapter(self, digest: str) -> None:
        """Undo `load_adapter`, however often it was called. Open requests keep the adapter."""
        raise InvalidRequestError(_NOT_DIRECT)

    @abstractmethod
    async def metrics(self) -> EngineMetrics: ...

    @abstractmethod
    async def reset(self) -> None: ...

    @abstractmethod
    async def reset_prefix_cache(self, force: bool) -> bool: ...

    @abstractmethod
    async def debug(self, name: DebugName) -> list[Span]: ...

    @abstractmethod
    def _send(self, message: ToEngine) -> None:
        """Send a message without waiting, so that an abort can be sent while a task is being cancelled."""

    @abstractmethod
    def _disconnect(self, reason: str) -> None: ...

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise EngineLostError(self._close_reason)

    def _fail_streams(self, reason: str) -> None:
        # An engine can die before its news of a first step has left it, so no news at all clears nobody.
        has_news = any(stream.has_started for stream in self._streams.values())
        for wire_id, stream in list(self._streams.items()):
            self._send(Abort(wire_id))
            self._fail(wire_id, EngineLostError(reason, "running" if stream.has_started or not has_news else "waiting"))

    def _fail(self, wire_id: str, error: Exception) -> None:
        if stream := self._streams.pop(wire_id, None):
            stream._put(error)
            if isinstance(error, EngineLostError) and error.request_state != "unsent" and stream.on_lost:
                stream.on_lost(error)

    def _deliver(self, outputs: Outputs) -> None:
        self._last_heard_s = asyncio.get_running_loop().time()
        if outputs.info is not None:
            self.info = outputs.info
            self.on_change()
        for wire_id in outputs.started:
            if stream := self._streams.get(wire_id):
                stream.has_started = True
        for scores in outputs.scores:
            if stream := self._streams.get(scores.request_id):
                stream._add_scores(scores)
        news: list[Reservation | TokenOutput] = [*outputs.reservations, *outputs.tokens]
        for each in news:
            if stream := self._streams.get(each.request_id):
                stream._put(each)
        for failure in outputs.failures:
            self._fail(failure.request_id, failure.to_error())
