"""The client library: text or token ids to an `ekiden engine`, over ZeroMQ."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any, Self, Unpack

from ekiden._client.prompts import Prompt, read_prompt, token_ids_of
from ekiden_frontend.generation.embedding import EmbeddingWindow, embedding_requests
from ekiden_frontend.generation.fields import convert_fields
from ekiden_frontend.generation.options import Options
from ekiden_frontend.generation.outputs import Output, TextOptions, TextStream, join_outputs
from ekiden_frontend.generation.request import RequestBuilder, RequestSpec
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.client.connection import EngineConnection
from ekiden_transport.client.streams import TokenStream
from ekiden_transport.errors import EngineUnavailableError, InvalidRequestError, NotFoundError
from ekiden_transport.net.keys import read_key
from ekiden_transport.protocol.messages import (
    EngineInfo,
    EngineMetrics,
    PrepRecv,
    RemoteSend,
    Reservation,
    Submit,
    TokenOutput,
)
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window
from ekiden_transport.snapshots import SnapshotStore
from ekiden_transport.support.tasks import run_together

CONNECT_TIMEOUT_S = 60.0
_LEAST_STALL_TIMEOUT_S = 2  # A timeout that is meant for a quick connection must not cut a slow step short.


class AsyncClient:
    """Talks to one engine from asyncio code.

    Use it as `async with AsyncClient(address) as client`, which waits up to `timeout_s` for the engine. Later, a call
    raises `EngineUnavailableError` once the engine has given no sign of life for that long. None waits for ever.
    """

    def __init__(
        self,
        address: str,
        *,
        timeout_s: float | None = CONNECT_TIMEOUT_S,
        cluster_key: str | os.PathLike[str] | None = None,
    ) -> None:
        self._key = None if cluster_key is None else read_key(cluster_key)
        self._address = address
        self._timeout_s = timeout_s
        self._connection: EngineConnection | None = None
        self._tokenizer: Tokenizer | None = None
        self._window: EmbeddingWindow | None = None
        self._reserved: dict[str, tuple[TokenStream, TextOptions]] = {}
        self._aborted_in_batch: dict[object, set[str]] = {}

    async def __aenter__(self) -> Self:
        self._connection = await EngineConnection.connect(self._address, self._timeout_s, self._key)
        try:
            if self._timeout_s is not None:
                self._connection.time_out_after(max(self._timeout_s, _LEAST_STALL_TIMEOUT_S))
            files = await self._connection.tokenizer_files()
            self._tokenizer = Tokenizer(files) if "tokenizer.json" in files else None
            self._builder = RequestBuilder(self.info, self._tokenizer, "the engine has no tokenizer.json")
        except BaseException:
            self._connection.close()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._engine.close("the client is closed")
        await self._builder.close()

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
        slots = asyncio.Semaphore(self.info.batch_window)

        async def complete(request: Submit, text_options: TextOptions) -> list[Output]:
            async with slots:
                tokens = self._engine.open(request)
                if request.request_id in aborted_ids:
                    self._engine.abort(request.request_id)
                with contextlib.closing(TextStream(tokens, self._tokenizer, text_options)) as stream:
                    return join_outputs([output async for output in stream])

        aborted_ids = self._aborted_in_batch[slots] = set[str]()  # For the prompts that have not been sent yet.
        try:
            completed = await run_together(*(complete(*each) for each in prepared))
            return [output for choices in completed for output in choices]
        finally:
            del self._aborted_in_batch[slots]

    async def embed(
        self,
        inputs: Iterable[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> list[list[float]]:
        """A vector for each text or list of token ids, from an embedding model."""
        if isinstance(inputs, str):
            raise InvalidRequestError("inputs must be a list of inputs, not one string", "inputs")
        given = [each if isinstance(each, str) else token_ids_of(each) for each in inputs]
        requests = await embedding_requests("embed", given, truncate_prompt_tokens, self._tokenizer, self.info)

        async def run(request: Submit) -> TokenOutput:
            with contextlib.closing(self._engine.open(request)) as stream:
                return await anext(stream)

        if self._window is None:
            self._window = EmbeddingWindow(self.info)
        return [vector.tolist() for vector in await self._window.embed_all(requests, run, dimensions)]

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

    async def load_adapter(self, path: str | os.PathLike[str]) -> str:
        """Load the LoRA adapter in a folder, until this client closes. The result is for the option `adapter`."""
        engine = self._engine
        with contextlib.closing(SnapshotStore()) as store:
            snapshot = await asyncio.to_thread(store.take_adapter, os.fspath(path))
            await engine.load_adapter(snapshot)
        return snapshot.digest

    async def unload_adapter(self, adapter: str) -> None:
        """Undo `load_adapter`. The requests that are open keep the adapter."""
        await self._engine.unload_adapter(adapter)

    async def metrics(self) -> EngineMetrics:
        """The engine's gauges and counters."""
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
        _ = self._engine  # Raises if it is not connected.
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(f"{min(unknown)} is not an option of generate", min(unknown))
        checked = convert_fields(options, Options)
        spec = RequestSpec(prompts=[await read_prompt(self._builder, prompt)], options=checked)
        prepared = await self._builder.build(spec)
        return prepared.submits[0], prepared.text
