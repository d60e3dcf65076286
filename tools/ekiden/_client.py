"""The client library: text or token ids to an `ekiden engine`, over ZeroMQ."""

import asyncio
import contextlib
import queue
import secrets
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypedDict, TypeVar, Unpack

from msgspec.structs import asdict, replace

from ekiden_frontend.fields import convert_fields
from ekiden_frontend.generation import Output, TextOptions, TextStream, join_outputs
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.connection import EngineConnection
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError
from ekiden_transport.messages import EngineInfo, EngineMetrics, SamplingParams, Submit
from ekiden_transport.validation import accept_request, fit_default_max_tokens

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


class AsyncClient:
    """Use it as `async with AsyncClient(address) as client`, which waits up to `timeout_s` for the engine."""

    def __init__(self, address: str, *, timeout_s: float = _CONNECT_TIMEOUT_S) -> None:
        self._address = address
        self._timeout_s = timeout_s
        self._connection: EngineConnection | None = None
        self._tokenizer: Tokenizer | None = None

    async def __aenter__(self) -> Self:
        self._connection = await EngineConnection.connect(self._address, self._timeout_s)
        try:
            files = await self._connection.tokenizer_files()
            if "tokenizer.json" in files:
                self._tokenizer = Tokenizer(files["tokenizer.json"])
        except BaseException:
            self._connection.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._engine.close("the client is closed")

    @property
    def info(self) -> EngineInfo:
        """The engine's completed configuration, with the model's generation defaults."""
        return self._engine.info

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Output, None]:
        """Stream the pieces of one request. Closing or cancelling the stream aborts the request."""
        request, text_options = await self._prepare(prompt, dict(options))
        with contextlib.closing(TextStream(self._engine, self._tokenizer, request, text_options)) as stream:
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
                with contextlib.closing(TextStream(self._engine, self._tokenizer, request, text_options)) as stream:
                    return join_outputs([output async for output in stream])

        tasks = [asyncio.create_task(complete(*each)) for each in prepared]
        try:
            return [output for choices in await asyncio.gather(*tasks) for output in choices]
        finally:
            for task in tasks:
                task.cancel()

    async def abort(self, request_id: str) -> None:
        """End this client's open requests with that id. Their streams finish with the reason `abort`."""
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

    async def _prepare(self, prompt: Prompt, options: dict[str, Any]) -> tuple[Submit, TextOptions]:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(f"{min(unknown)} is not an option of generate", min(unknown))
        given = {name: value for name, value in options.items() if value is not None}
        text_options = convert_fields(given | {"stop": check_stop_strings(given.get("stop"))}, TextOptions)
        if self._tokenizer is None and (isinstance(prompt, str) or text_options.stop):
            name = "stop" if text_options.stop else "prompt"
            raise InvalidRequestError(f"{name} cannot be text, because the model has no tokenizer.json", name)
        if isinstance(prompt, str) and self._tokenizer is not None:
            prompt = await self._tokenizer.encode(prompt, True, self.info.max_model_len)

        sampling = convert_fields(asdict(self.info.generation_defaults) | given, SamplingParams)
        token_ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt  # numpy and torch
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
        outputs: queue.SimpleQueue[Output | None] = queue.SimpleQueue()

        async def pump() -> None:
            async with contextlib.aclosing(self._client.generate(prompt, **options)) as stream:
                async for output in stream:
                    outputs.put(output)

        pumping = self._start(pump())
        pumping.add_done_callback(lambda _: outputs.put(None))
        try:
            yield from iter(outputs.get, None)
            pumping.result()
        finally:
            pumping.cancel()

    def generate_batch(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Output]:
        return self._wait(self._client.generate_batch(prompts, **options))

    def abort(self, request_id: str) -> None:
        self._wait(self._client.abort(request_id))

    def metrics(self) -> EngineMetrics:
        return self._wait(self._client.metrics())

    def reset(self) -> None:
        self._wait(self._client.reset())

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
