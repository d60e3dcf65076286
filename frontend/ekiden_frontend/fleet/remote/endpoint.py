"""An engine behind a separate HTTP server: each message becomes a call to its completions or microserving routes."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import orjson

from ekiden_frontend.fleet.failover import PreemptedError
from ekiden_frontend.fleet.remote.endpoint_wire import (
    Json,
    as_longer_prompt,
    completion_body,
    read_error,
    read_events,
    summed,
)
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import (
    EkidenError,
    EngineLostError,
    EngineUnavailableError,
    InvalidRequestError,
    NotFoundError,
    RequestFailedError,
    RequestMovedError,
)
from ekiden_transport.kv.tickets import describe_difference
from ekiden_transport.protocol.messages import (
    Abort,
    DebugName,
    EngineInfo,
    EngineMetrics,
    Migrate,
    Outputs,
    PrepRecv,
    RemoteSend,
    Reservation,
    Span,
    StartGenerate,
    Submit,
    ToEngine,
    TokenOutput,
)

logger = logging.getLogger(__name__)


_CONNECT_TIMEOUT_S = 5
_QUICK = aiohttp.ClientTimeout(total=10)
_CHECKS_PER_SILENCE = 10
_DOWN = "it is down"
_UNREACHABLE = (aiohttp.ClientError, TimeoutError)


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """No call has a time limit of its own, because queues can be long. A failed health check ends them."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),  # Servers commonly close idle ones at 5 s.
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
    )


async def describe_engines(session: aiohttp.ClientSession, url: str) -> list[Json]:
    """The entries of `/admin/engines`. A server of another make has none."""
    try:
        async with session.get(f"{url}/admin/engines", timeout=_QUICK) as response:
            return list((await response.json())["engines"]) if response.ok else []
    except (*_UNREACHABLE, KeyError, ValueError) as error:
        raise EngineUnavailableError(f"cannot read the endpoint {url}: {error!r}") from None


async def read_fingerprint(session: aiohttp.ClientSession, url: str) -> dict[str, str] | None:
    """The health check, since MLC has no /health. None if the server is down, and empty if it is of another make."""
    with contextlib.suppress(*_UNREACHABLE, ValueError):
        async with session.get(f"{url}/v1/models", timeout=_QUICK) as response:
            match orjson.loads(await response.read()) if response.ok else None:
                case {"data": [{"ekiden_fingerprint": dict(fingerprint)}, *_]}:
                    return fingerprint
                case dict():
                    return {}
    return None


@dataclass
class _Exchange:
    body: Json
    task: asyncio.Task[None] | None = None
    has_reservation: bool = False
    has_dropped_choice: bool = False
    ended_choices: set[int] = field(default_factory=set)

    @property
    def has_ended(self) -> bool:
        return len(self.ended_choices) >= int(self.body["n"])


class Endpoint(EngineClient):
    """It is left out of routing while it is down, or has been replaced by one with another fingerprint."""

    def __init__(
        self, url: str, rank: int, session: aiohttp.ClientSession, info: EngineInfo, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__()
        self.info = info
        self.url = url
        self._rank = rank
        self._session = session
        self._tokenizer = tokenizer
        self._problem = ""
        self.note_up()
        self._exchanges: dict[str, _Exchange] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._watch_health())

    @property
    def is_reachable(self) -> bool:
        return not self._problem and super().is_reachable

    @property
    def down_for_s(self) -> float:
        return time.monotonic() - self._answered_s if self._problem == _DOWN else 0

    def note_up(self) -> None:
        self._answered_s = time.monotonic()

    async def metrics(self) -> EngineMetrics:
        total: Json = {}
        for engine in await describe_engines(self._session, self.url):
            total = summed(total, {name: engine[name] for name in EngineMetrics.__struct_fields__ if name in engine})
        return msgspec.convert(total, EngineMetrics, str_keys=True)

    async def reset(self) -> None:
        await self._operate("/debug/reset_engine")

    async def reset_prefix_cache(self, force: bool) -> bool:
        return bool((await self._operate(f"/reset_prefix_cache?reset_running_requests={force}"))["success"])

    async def debug(self, name: DebugName) -> list[Span]:
        """An endpoint keeps a trace of its own, under its own request ids."""
        if name != "read_trace":
            await self._operate(f"/debug/cuda_profiler_{name.removesuffix('_profile')}")
        return []

    async def _operate(self, path: str) -> Any:
        try:
            async with self._session.post(self.url + path, json={"model": None}, timeout=_QUICK) as reply:
                if reply.status != 200:
                    raise NotFoundError(f"the endpoint {self.url} answered {path} with status {reply.status}")
                return await reply.json()
        except _UNREACHABLE as error:
            raise self._explain(error) from None

    def _send(self, message: ToEngine) -> None:
        match message:
            case Submit(id) if self.info.embedding_size:
                self._exchanges[id] = _Exchange({"input": message.prompt_token_ids, "encoding_format": "base64"})
                self._run(id, self._embed(id))
            case Submit(id):
                self._exchanges[id] = _Exchange(self._body(message))
                self._run(id, self._generate(id, "/v1/completions", {}))
            case PrepRecv(request, end):
                self._exchanges[request.request_id] = _Exchange(self._body(request), has_reservation=True)
                self._run(request.request_id, self._prep_recv(request.request_id, end))
            case RemoteSend(request, begin, end, ticket):
                self._exchanges[request.request_id] = _Exchange(self._body(request))
                self._run(request.request_id, self._remote_send(request.request_id, begin, end, ticket))
            case StartGenerate(id, begin) if id in self._exchanges:
                self._run(id, self._generate(id, "/microserving/start_generate", {"begin": begin}))
            case Migrate(id) if id in self._exchanges:  # No route exports a running request's KV.
                self._abandon(id)
                self._fail(id, RequestMovedError())
            case Abort(id, None):
                self._abandon(id)
            case Abort(id, int(choice)) if exchange := self._exchanges.get(id):
                exchange.ended_choices.add(choice)  # One choice cannot be stopped alone over HTTP.
                exchange.has_dropped_choice = True
                self._hang_up_if_unwanted(id)

    def _disconnect(self, reason: str) -> None:
        for task in self._tasks:
            task.cancel()

    def _body(self, request: Submit) -> Json:
        return completion_body(request if self.info.fingerprint else as_longer_prompt(request))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _run(self, id: str, work: Coroutine[Any, Any, None]) -> None:
        def settle(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._abandon(id)
                self._fail(id, self._explain(error))

        task = self._exchanges[id].task = self._spawn(work)
        task.add_done_callback(settle)

    def _abandon(self, id: str) -> None:
        """Hanging up aborts an open call. A reservation between calls has to be aborted by name."""
        if exchange := self._exchanges.pop(id, None):
            if exchange.task is not None:
                exchange.task.cancel()
            if exchange.has_reservation:
                self._spawn(self._abort_by_name(exchange.body["user"]))

    def _hang_up_if_unwanted(self, id: str) -> None:
        if (exchange := self._exchanges.get(id)) and exchange.has_dropped_choice and exchange.has_ended:
            self._abandon(id)

    def _explain(self, error: BaseException) -> EkidenError:
        if isinstance(error, EkidenError):
            return error
        if isinstance(error, _UNREACHABLE):
            return self._lose(f"is unreachable: {error!r}")
        return RequestFailedError(f"cannot read the reply of the endpoint {self.url}: {error!r}")

    def _lose(self, problem: str) -> EngineLostError:
        """It is left out until its next health check."""
        self._problem = self._problem or _DOWN
        return EngineLostError(f"the endpoint {self.url} {problem}")

    async def _is_accepting(self) -> bool:
        """An Ekiden server refuses new requests while it replaces its engine or shuts down."""
        with contextlib.suppress(*_UNREACHABLE):
            async with self._session.get(f"{self.url}/health", timeout=_QUICK) as response:
                return response.status != 503
        return False

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(self.info.silence_timeout_s / _CHECKS_PER_SILENCE)
            fingerprint = await read_fingerprint(self._session, self.url)
            if fingerprint is not None:
                self.note_up()
            problem = _DOWN if fingerprint is None else describe_difference(self.info.fingerprint, fingerprint)
            is_lost = bool(problem)
            if not is_lost and not await self._is_accepting():
                problem = "it takes no new requests"
            if problem != self._problem:
                logger.warning("The endpoint %s %s", self.url, f"is left out: {problem!r}" if problem else "is back")
            self._problem = problem
            if is_lost:
                self._fail_streams(f"the endpoint {self.url} is left out: {problem}")
            else:
                self._deliver(Outputs())

    @contextlib.asynccontextmanager
    async def _post(self, id: str, path: str, fields: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        data = orjson.dumps(self._exchanges[id].body | fields, option=orjson.OPT_NON_STR_KEYS)
        async with self._session.post(
            self.url + path, data=data, headers={"content-type": "application/json"}
        ) as reply:
            if reply.status == 503 and not await self._is_accepting():
                raise self._lose("takes no new requests")
            if reply.status != 200:
                raise read_error(reply.status, await reply.read())
            yield reply

    async def _abort_by_name(self, user: str) -> None:
        with contextlib.suppress(*_UNREACHABLE):
            async with self._session.post(f"{self.url}/abort_requests", json={"request_ids": [user]}, timeout=_QUICK):
                pass

    async def _embed(self, id: str) -> None:
        async with self._post(id, "/v1/embeddings", {}) as response:
            vector = base64.b64decode((await response.json())["data"][0]["embedding"])
        del self._exchanges[id]
        self._deliver(Outputs([TokenOutput(id, 0, [], finish_reason="length", embedding=vector)]))

    async def _prep_recv(self, id: str, end: int) -> None:
        async with self._post(id, "/microserving/prep_recv", {"end": end}) as response:
            reply = await response.json()
        ticket = f"{self._rank}:{reply['kv_append_metadata']}"  # MLC's senders are told the receiver's rank.
        self._deliver(Outputs(reservations=[Reservation(id, ticket, reply["prefix_matched_length"])]))

    async def _remote_send(self, id: str, begin: int, end: int, ticket: str) -> None:
        rank, _, ticket = ticket.partition(":")
        fields = {"begin": begin, "end": end, "kv_addr_info": ticket, "recv_rank": int(rank)}
        async with self._post(id, "/microserving/remote_send", fields) as reply:
            await reply.read()
        del self._exchanges[id]
        self._deliver(Outputs([TokenOutput(id, 0, [], finish_reason="length")]))

    async def _generate(self, id: str, path: str, fields: Json) -> None:
        exchange = self._exchanges[id]
        async with self._post(id, path, fields) as response:
            exchange.has_reservation = False
            async for chunk in read_events(response):
                if error := chunk.get("error"):
                    code = error.get("code")
                    raise self._lose(f"has stopped: {error}") if code == 503 else read_error(code, orjson.dumps(chunk))
                for choice in chunk["choices"]:
                    output = await self._read_choice(id, exchange.body, choice)
                    self._deliver(Outputs([output]))
                    if output.finish_reason is not None:
                        exchange.ended_choices.add(output.choice)
                        self._hang_up_if_unwanted(id)
        if not exchange.has_ended:
            raise self._lose("ended its stream early")
        self._exchanges.pop(id, None)

    async def _read_choice(self, id: str, body: Json, choice: Json) -> TokenOutput:
        fields = {"request_id": id, "choice": choice.get("index", 0), "finish_reason": choice.get("finish_reason")}
        if fields["finish_reason"] == "preempt":
            raise PreemptedError("the request was preempted; retry later")
        if "engine_output" in choice:
            return msgspec.convert(choice["engine_output"] | fields, TokenOutput)
        # A server of another make sends only text, and hides the token that stopped it.
        for name in ("logprobs", "prompt_logprobs", "structured_outputs", "bad_words_token_ids"):
            if body[name] not in (None, ()):
                raise InvalidRequestError(f"{name} needs Ekiden endpoints, and {self.url} is not one", name)
        if self._tokenizer is None:
            raise RequestFailedError(f"{self.url} sends only text, and this router runs with --tokens-only")
        token_ids = await self._tokenizer.encode(choice["text"], False, self.info.max_model_len)
        if fields["finish_reason"] == "stop":
            token_ids.append(min(self.info.eos_token_ids, default=0))
        return msgspec.convert(fields | {"token_ids": token_ids}, TokenOutput)
