"""One engine of a fleet: its role, the requests that are open on it, and what they say about its load and cache."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass

from ekiden_frontend.fleet.prefixes import PrefixIndex
from ekiden_frontend.fleet.timeline import Stage, Timeline
from ekiden_frontend.router.handle import Role, State
from ekiden_transport.client.streams import EngineClient, TokenStream
from ekiden_transport.errors import EngineLostError, NotFoundError, RequestFailedError
from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import EngineMetrics, PrepRecv, RemoteSend, Reservation, Submit, TokenOutput
from ekiden_transport.protocol.validation import resolve_position


@dataclass
class Incidents:
    """Counts of what has befallen one engine."""

    restarts: int = 0
    failovers: int = 0  # Requests that had to go on elsewhere after this engine was lost.
    migrations: int = 0  # Those that took their KV with them.


class Member:
    """A place in the fleet, and the engine that now fills it. A replacement keeps the id, the role and the incidents.

    Requests are known by their ids, which the fleet makes unique. Each stays open here until it is released. The names
    that it shares with `EngineHandle` are described there.
    """

    def __init__(self, id: int, role: Role, client: EngineClient, open_attempts: Mapping[str, Timeline]) -> None:
        self.id = id
        self.role = role
        self.incidents = Incidents()
        self.is_isolated = False  # It is kept for one request, which may be what kills engines.
        self.generating: dict[str, TokenStream] = {}
        self._open_attempts = open_attempts
        # The prompt tokens still to compute, by request: for those that await a first output, and for sends of KV.
        self._prefills: dict[str, int] = {}
        self._sends: dict[str, int] = {}
        self.attach(client)

    def attach(self, client: EngineClient) -> None:
        """Put an engine in this place, and forget what was known of the one before."""
        self.client = client
        self.pid = client.info.pid  # While a replacement is starting, that of its process.
        self.prefixes = PrefixIndex(client.info)
        self.metrics = EngineMetrics()  # As of the fleet's last refresh.
        self.is_starting = False
        self.is_draining = False

    @property
    def health(self) -> State:
        """The state that operators see."""
        if not self.client.is_reachable:
            return "starting" if self.is_starting else "dead"
        return "draining" if self.is_draining else "ready"

    @property
    def state(self) -> State:
        """The state that routers see: an isolated engine is healthy, but must get no other request."""
        health = self.health
        return "draining" if self.is_isolated and health == "ready" else health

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
        return self.prefixes.match(request.prompt_token_ids[:-1], CacheKey.of(request))

    def generate(self, request: Submit) -> AsyncIterator[TokenOutput]:
        self._open(request, request, num_received=0)
        self._record("prefill" if request.kv_ticket is None else "receive", request)
        return self.outputs(request)

    async def prep_recv(self, request: Submit, end: int) -> Reservation:
        end = resolve_position("end", end, request)
        return await self._open(PrepRecv(request, end), request, num_received=end).reserved()

    @contextlib.contextmanager
    def expecting_send(self, request: Submit, end: int) -> Iterator[None]:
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
            self.prefixes.add(request.prompt_token_ids[:end], CacheKey.of(request))
            self._record("prefill", request)
            await stream.sent()
            self._record("handoff", request)

    def start_generate(self, request: Submit, begin: int) -> None:
        """Run a request that `prep_recv` reserved here. The caller reads its `outputs`."""
        if request.request_id not in self.generating:
            raise NotFoundError(f"engine {self.id} has no reservation for this request; call prep_recv first")
        self.generating[request.request_id].start_generate(resolve_position("begin", begin, request))
        self._record("prefill", request)

    async def outputs(self, request: Submit) -> AsyncIterator[TokenOutput]:
        """The outputs of a request that is open here."""
        async for output in self.generating[request.request_id]:
            self._prefills.pop(request.request_id, None)
            yield output

    def release(self, request_id: str) -> None:
        """Forget a request, and abort whatever the engine still has of it. An unknown one is ignored."""
        self._prefills.pop(request_id, None)
        if stream := self.generating.pop(request_id, None):
            stream.close()

    def _record(self, stage: Stage, request: Submit) -> None:
        if timeline := self._open_attempts.get(request.request_id):
            timeline.note(stage, self.id, len(request.output_token_ids))

    def _open(self, message: Submit | PrepRecv, request: Submit, num_received: int) -> TokenStream:
        """Send the message. The KV of the first `num_received` tokens will come from another engine."""
        if request.request_id not in self._open_attempts:  # Nothing would ever release it.
            raise RequestFailedError("the router changed request_id, or went on after its request had ended")
        if not self.client.is_reachable:
            raise EngineLostError(f"engine {self.id} is {self.health}")
        self.release(request.request_id)  # A router's retry replaces its try before.
        stream = self.generating[request.request_id] = self.client.open(message)
        num_spared = max(num_received, self.cached_tokens(request))
        self._prefills[request.request_id] = len(request.token_ids) - num_spared
        self.prefixes.add(request.prompt_token_ids, CacheKey.of(request))
        return stream
