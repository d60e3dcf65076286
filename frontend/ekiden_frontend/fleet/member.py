"""One engine of a fleet: its role, the requests that are open on it, and what they say about its load and cache."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ekiden_frontend.fleet.prefixes import PrefixIndex, cache_scope
from ekiden_frontend.fleet.timeline import Stage, Timeline
from ekiden_transport.client.streams import EngineClient, TokenStream
from ekiden_transport.errors import EngineLostError, NotFoundError, RequestFailedError
from ekiden_transport.protocol.messages import EngineMetrics, PrepRecv, RemoteSend, Reservation, Submit, TokenOutput
from ekiden_transport.protocol.validation import resolve_position

Role = Literal["both", "prefill", "decode"]
State = Literal["starting", "ready", "draining", "dead"]


@dataclass
class Incidents:
    restarts: int = 0
    failovers: int = 0  # Requests that had to go on elsewhere after this engine was lost.
    migrations: int = 0  # Those that took their KV with them.


class Member:
    """Requests are known by their ids, which the fleet makes unique. Each stays open until it is released."""

    def __init__(self, id: int, role: Role, client: EngineClient, open_ids: Mapping[str, Timeline]) -> None:
        self.id = id
        self.role = role
        self.incidents = Incidents()
        self.is_isolated = False  # It is kept for one request, which may be what kills engines.
        self.generating: dict[str, TokenStream] = {}
        self._open_ids = open_ids
        self._prefills: dict[str, int] = {}  # The tokens to compute, for each of those that has no output yet.
        self._sends: dict[str, int] = {}
        self.attach(client)

    def attach(self, client: EngineClient) -> None:
        """A replacement keeps the id and the role."""
        self.client = client
        self.pid = client.info.pid  # While it is starting, that of the new process.
        self.prefixes = PrefixIndex(client.info)
        self.metrics = EngineMetrics()  # As of the fleet's last refresh.
        self.is_starting = self.is_draining = False

    @property
    def state(self) -> State:
        if not self.client.is_reachable:
            return "starting" if self.is_starting else "dead"
        return "draining" if self.is_draining else "ready"

    @property
    def is_routable(self) -> bool:
        return self.state == "ready" and not self.is_isolated

    @property
    def num_in_flight(self) -> int:
        return len(self.generating) + len(self._sends)

    @property
    def num_decoding(self) -> int:
        return len(self.generating) - len(self._prefills)

    @property
    def queued_tokens(self) -> int:
        return sum(self._prefills.values()) + sum(self._sends.values())

    def cached_tokens(self, request: Submit) -> int:
        return self.prefixes.match(request.prompt_token_ids[:-1], cache_scope(request))

    def generate(self, request: Submit) -> AsyncIterator[TokenOutput]:
        self._open(request, request, 0)
        self._note("prefill" if request.kv_ticket is None else "receive", request)
        return self.outputs(request)

    async def prep_recv(self, request: Submit, end: int) -> Reservation:
        end = resolve_position("end", end, request)
        return await self._open(PrepRecv(request, end), request, end).reserved()

    @contextlib.contextmanager
    def expecting_send(self, request: Submit, end: int) -> Iterator[None]:
        """Count a send as load, from before it starts if need be, so that a burst does not all choose this engine."""
        self._sends[request.request_id] = max(0, resolve_position("end", end, request) - self.cached_tokens(request))
        try:
            yield
        finally:
            self._sends.pop(request.request_id, None)

    async def remote_send(self, request: Submit, begin: int, end: int, ticket: str) -> None:
        with (
            self.expecting_send(request, end),
            contextlib.closing(self.client.open(RemoteSend(request, begin, end, ticket))) as stream,
        ):
            self.prefixes.add(request.prompt_token_ids[:end], cache_scope(request))
            self._note("prefill", request)
            await stream.sent()
            self._note("handoff", request)

    def start_generate(self, request: Submit, begin: int) -> None:
        if request.request_id not in self.generating:
            raise NotFoundError(f"engine {self.id} has no reservation for this request; call prep_recv first")
        self.generating[request.request_id].start_generate(resolve_position("begin", begin, request))
        self._note("prefill", request)

    async def outputs(self, request: Submit) -> AsyncIterator[TokenOutput]:
        async for output in self.generating[request.request_id]:
            self._prefills.pop(request.request_id, None)
            yield output

    def release(self, request_id: str) -> None:
        self._prefills.pop(request_id, None)
        if stream := self.generating.pop(request_id, None):
            stream.close()

    def _note(self, stage: Stage, request: Submit) -> None:
        if timeline := self._open_ids.get(request.request_id):
            timeline.note(stage, self.id, len(request.output_token_ids))

    def _open(self, message: Submit | PrepRecv, request: Submit, num_received: int) -> TokenStream:
        if request.request_id not in self._open_ids:  # Nothing would ever release it.
            raise RequestFailedError("the router changed request_id, or went on after its request had ended")
        if not self.client.is_reachable:
            raise EngineLostError(f"engine {self.id} is {self.state}")
        self.release(request.request_id)  # A retry replaces the attempt before it.
        stream = self.generating[request.request_id] = self.client.open(message)
        num_spared = max(num_received, self.cached_tokens(request))
        self._prefills[request.request_id] = len(request.token_ids) - num_spared
        self.prefixes.add(request.prompt_token_ids, cache_scope(request))
        return stream
