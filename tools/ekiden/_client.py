"""The client library: text or token ids to an `ekiden engine`, over ZeroMQ."""

import asyncio
import contextlib
import queue
import secrets
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypedDict, TypeVar, Unpack

from msgspec import Struct
from msgspec.structs import asdict, replace

from ekiden_frontend.fields import convert_fields
from ekiden_frontend.generation import Output, TextOptions, TextStream, join_outputs
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.connection import EngineConnection
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError, NotFoundError
from ekiden_transport.messages import (
    EngineInfo,
    EngineMetrics,
    PrepRecv,
    RemoteSend,
    Reservation,
    SamplingParams,
    Submit,
)
from ekiden_transport.streams import TokenStream
from ekiden_transport.validation import accept_request, fit_default_max_tokens, resolve_position, resolve_send_window

T = TypeVar("T")
Prompt = str | Sequence[int]

_CONNECT_TIMEOUT_S = 60.0


class Options(TypedDict, total=False):
    """The keywords of `generate`. One that is left out, or None, takes the model's default."""

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    structured_outputs: dict[str, Any]
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    logprobs: int | None
    prompt_logprobs: int | None
    priority: int
    cache_salt: str | None
    request_id: str


class _TokenPrompt(Struct):
    prompt: list[int]


class _TextOnlyOptions(Struct):
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputs | None = None


class AsyncClient:
    """Use it as `async with AsyncClient(address) as client`, which waits up to `timeout_s` for the engine."""

    def __init__(self, address: str, *, timeout_s: float = _CONNECT_TIMEOUT_S) -> None:
        self._address = address
        self._timeout_s = timeout_s
        self._connection: EngineConnection | None = None
        self._tokenizer: Tokenizer | None = None
        self._grammars: GrammarChecker | None = None
        self._reserved: dict[str, tuple[TokenStream, TextOptions]] = {}
        self._aborted_in_batch: dict[object, set[str]] = {}

    async def __aenter__(self) -> Self:
        self._connection = await EngineConnection.connect(self._address, self._timeout_s)
        try:
            files = await self._connection.tokenizer_files()
            if "tokenizer.json" in files:
                self._tokenizer, self._grammars = Tokenizer(files), GrammarChecker(files, self.info)
        except BaseException:
            self._connection.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._engine.close("the client is closed")
        if self._grammars is not None:
            await self._grammars.close()

    @property
    def info(self) -> EngineInfo:
        """The engine's completed configuration, with the model's generation defaults."""
        return self._engine.info

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Output, None]:
        """Stream the pieces of one request. Closing or cancelling the stream aborts the request."""
        request, text_options = await self._prepare(prompt, dict(options))
        with contextlib.closing(TextStream(self._engine.open(request), self._tokenizer, text_options)) as stream:
            async for output in stream:
                yield output

    async def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        """Run the prompts together, and return each choice whole, in order. If one fails, all are aborted."""
        if isinstance(prompts, str):
            raise InvalidRequestError("prompts must be a list of prompts, not one string", "prompts")
        prepared = [await self._prepare(prompt, dict(options)) for prompt in prompts]
        # Enough to keep the engine full, however long the batch, while leaving room in its queue for others.
        slots = asyncio.Semaphore(max(1, min(2 * self.info.max_num_seqs, self.info.max_num_queued_reqs // 2)))

        async def complete(request: Submit, text_options: TextOptions) -> list[Output]:
            async with slots:
                tokens = self._engine.open(request)
                if request.request_id in aborted_ids:
                    self._engine.abort(request.request_id)
                with contextlib.closing(TextStream(tokens, self._tokenizer, text_options)) as stream:
                    return join_outputs([output async for output in stream])

        tasks = [asyncio.create_task(complete(*each)) for each in prepared]
        aborted_ids = self._aborted_in_batch[slots] = set[str]()  # For the prompts that have not been sent yet.
        try:
            return [output for choices in await asyncio.gather(*tasks) for output in choices]
        finally:
            del self._aborted_in_batch[slots]
            for task in tasks:
                task.cancel()

    async def prep_recv(self, prompt: Prompt, end: int = -1, **options: Unpack[Options]) -> Reservation:
        """Open a request, and reserve room for the KV before `end`. `start_generate` on this client then runs it."""
        request, text_options = await self._prepare(prompt, dict(options))
        end = resolve_position("end", end, request)
        for request_id, (stream, _) in list(self._reserved.items()):
            if stream.is_lost or request_id == request.request_id:
                self._unreserve(request_id)
        stream = self._engine.open(PrepRecv(request, end))
        try:
            reservation = await stream.reserved()
        except BaseException:
            stream.close()
            raise
        self._reserved[request.request_id] = stream, text_options
        return reservation

    async def remote_send(self, prompt: Prompt, begin: int, end: int, ticket: str, **options: Unpack[Options]) -> None:
        """Compute the KV of [begin, end), and return once the engine that issued the ticket has it."""
        request, _ = await self._prepare(prompt, dict(options))
        message = RemoteSend(request, *resolve_send_window(begin, end, request), ticket)
        with contextlib.closing(self._engine.open(message)) as stream:
            await stream.sent()

    async def start_generate(self, request_id: str, begin: int = -1) -> AsyncGenerator[Output, None]:
        """Stream a request that `prep_recv` opened. The engine computes whatever KV has not arrived."""
        if request_id not in self._reserved:
            raise NotFoundError(f"this client has no reservation {request_id!r}; it may have expired", "request_id")
        tokens, text_options = self._reserved[request_id]
        tokens.start_generate(resolve_position("begin", begin, tokens.request))
        del self._reserved[request_id]
        with contextlib.closing(TextStream(tokens, self._tokenizer, text_options)) as stream:
            async for output in stream:
                yield output

    async def abort(self, request_id: str) -> None:
        """End this client's requests and reservations with that id. Streams finish with the reason `abort`."""
        self._unreserve(request_id)
        for aborted_ids in self._aborted_in_batch.values():
            aborted_ids.add(request_id)
        self._engine.abort(request_id)

    async def metrics(self) -> EngineMetrics:
        return await self._engine.metrics()

    async def reset(self) -> None:
        """Abort the requests of every client, and clear the engine's prefix cache and counters."""
        await self._engine.reset()

    @property
    def _engine(self) -> EngineConnection:
        if self._connection is None:
            raise EngineUnavailableError("the client is not connected; use `async with AsyncClient(address) as client`")
        return self._connection

    def _unreserve(self, request_id: str) -> None:
        if request_id in self._reserved:
            self._reserved.pop(request_id)[0].close()

    async def _prepare(self, prompt: Prompt, options: dict[str, Any]) -> tuple[Submit, TextOptions]:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(f"{min(unknown)} is not an option of generate", min(unknown))
        given = {name: value for name, value in options.items() if value is not None}
        text_options = convert_fields(given | {"stop": check_stop_strings(given.get("stop"))}, TextOptions)
        extras = convert_fields(given, _TextOnlyOptions)
        if self._tokenizer is None or self._grammars is None:
            for name, is_used in {
                "prompt": isinstance(prompt, str),
                "stop": text_options.stop,
                **asdict(extras),
            }.items():
                if is_used:
                    raise InvalidRequestError(f"{name} needs a tokenizer, and the engine has no tokenizer.json", name)
        else:
            if isinstance(prompt, str):
                prompt = await self._tokenizer.encode(prompt, True, self.info.max_model_len)
            given["bad_words_token_ids"] = self._tokenizer.spell_words(extras.bad_words or [])
            if answer := extras.structured_outputs and extras.structured_outputs.checked("structured_outputs"):
                given["grammar"] = await self._grammars.grammar_for(Constraint("structured_outputs", answer))

        sampling = convert_fields(asdict(self.info.generation_defaults) | given, SamplingParams)
        token_ids = convert_fields({"prompt": prompt}, _TokenPrompt).prompt
        fields = {"request_id": secrets.token_hex(8), **given, "prompt_token_ids": token_ids}
        request = convert_fields(fields, Submit)
        if "max_tokens" not in given:
            sampling = fit_default_max_tokens(sampling, len(request.prompt_token_ids), self.info)
        return accept_request(replace(request, sampling=sampling), self.info), text_options


class Client:
    """`AsyncClient` for code with no event loop. It connects at once, and several threads may share it."""

    def __init__(self, address: str, *, timeout_s: float = _CONNECT_TIMEOUT_S) -> None:
        self._client = AsyncClient(address, timeout_s=timeout_s)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="ekiden-client", daemon=True)
        self._thread.start()
        try:
            self._wait(self._client.__aenter__())
        except BaseException:
            self._stop_loop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort the open requests and disconnect."""
        if not self._loop.is_closed():
            self._wait(self._client.__aexit__())
            self._stop_loop()

    @property
    def info(self) -> EngineInfo:
        return self._client.info

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Output, None, None]:
        """Stream the pieces of one request. Closing the stream, or dropping it, aborts the request."""
        return self._iterate(self._client.generate(prompt, **options))

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        return self._wait(self._client.generate_batch(prompts, **options))

    def prep_recv(self, prompt: Prompt, end: int = -1, **options: Unpack[Options]) -> Reservation:
        return self._wait(self._client.prep_recv(prompt, end, **options))

    def remote_send(self, prompt: Prompt, begin: int, end: int, ticket: str, **options: Unpack[Options]) -> None:
        self._wait(self._client.remote_send(prompt, begin, end, ticket, **options))

    def start_generate(self, request_id: str, begin: int = -1) -> Generator[Output, None, None]:
        return self._iterate(self._client.start_generate(request_id, begin))

    def abort(self, request_id: str) -> None:
        self._wait(self._client.abort(request_id))

    def metrics(self) -> EngineMetrics:
        return self._wait(self._client.metrics())

    def reset(self) -> None:
        self._wait(self._client.reset())

    def _iterate(self, stream: AsyncGenerator[Output, None]) -> Generator[Output, None, None]:
        outputs: queue.SimpleQueue[Output | None] = queue.SimpleQueue()

        async def pump() -> None:
            async with contextlib.aclosing(stream):
                async for output in stream:
                    outputs.put(output)

        pumping = self._start(pump())
        pumping.add_done_callback(lambda _: outputs.put(None))
        try:
            yield from iter(outputs.get, None)
            pumping.result()
        finally:
            pumping.cancel()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._loop.is_closed():
            work.close()
            raise EngineUnavailableError("the client is closed")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this aborts the work.

    def _run_loop(self) -> None:
        self._loop.run_forever()
        # The connection is closed, so what remains ends at once, and other threads get its errors.
        while tasks := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
