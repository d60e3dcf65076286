"""What the leases and reservations of one engine share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.requests import RequestTable
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_transport.kv.link import KvLink
from ekiden_transport.kv.peers import Peers
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.kv.tickets import Kind, Peer, Ticket, check_ticket, open_ticket, sign_ticket
from ekiden_transport.protocol.cache_key import CacheKey
from ekiden_transport.protocol.messages import EngineInfo, Submit

_JUDGED_LINKS = 1024  # One that has been forgotten is just checked again.


class OtherEnd(NamedTuple):
    """The other end of a handoff: its engine, and the id of its lease or reservation there."""

    peer: Peer
    id: str


@dataclass
class Counters:
    """What the engine has received through handoffs, under the names that `EngineMetrics` gives them."""

    handoffs: int = 0
    handoff_fallbacks: int = 0
    handoff_tokens_wanted: int = 0
    handoff_tokens: int = 0
    handoff_bytes: dict[str, int] = field(default_factory=dict)
    handoff_seconds: float = 0.0


@dataclass
class Context:
    """The parts of an engine that its handoffs work with."""

    info: EngineInfo
    scheduler: Scheduler
    requests: RequestTable
    peers: Peers
    links: list[KvLink]  # Fastest first.
    pool: KvPool
    clock: Callable[[], float]
    trace: Callable[[str, str, float], None]  # As `Recorder.trace`.
    counters: Counters = field(default_factory=Counters)
    # For each link's name and a sender's source: whether the first blocks that it carried arrived as they were sent.
    is_link_sound: dict[tuple[str, str], bool] = field(default_factory=dict)

    def deadline_s(self, has_peer: bool) -> float:
        """When to give up, if nothing happens from now on. A known peer has less time than one still to come."""
        return self.clock() + (self.info.silence_timeout_s if has_peer else self.info.kv_lease_timeout_s)

    def num_blocks(self, num_tokens: int) -> int:
        """How many blocks that many positions take."""
        return ceil_div(num_tokens, self.info.block_size)

    def transfer_end(self, end: int) -> int:
        """Where the transfer of a prefix ends: after the tail, if the model has one, as `peer_messages` counts it."""
        num_tail_blocks = self.scheduler.cache.layout.num_tail_blocks(end) if end else 0
        return (self.num_blocks(end) + num_tail_blocks) * self.info.block_size if num_tail_blocks else end

    def choose_link(self, sources: dict[str, str]) -> KvLink | None:
        """The fastest link that reaches a sender with these sources, and has not been caught changing bytes."""
        for link in self.links:
            source = sources.get(link.name)
            if source is not None and self.is_link_sound.get((link.name, source), True) and link.reaches(source):
                return link
        return None

    def judge_link(self, link: tuple[str, str], is_sound: bool) -> None:
        """Enter a verdict in `is_link_sound`. Each start of a sender has new sources, so the oldest are forgotten."""
        self.is_link_sound[link] = is_sound
        if len(self.is_link_sound) > _JUDGED_LINKS:
            del self.is_link_sound[next(iter(self.is_link_sound))]

    def issue_ticket(self, kind: Kind, id: str, request: Submit, begin: int, end: int) -> str:
        """A signed ticket to a lease or a reservation of this engine, for the request's positions [begin, end)."""
        digest = CacheKey.of(request).prefix_digest(request.token_ids[:end])
        ticket = Ticket(kind, id, begin, end, digest, self.info.fingerprint, self.peers.addresses)
        return sign_ticket(ticket, self.peers.keys)

    def redeem_ticket(self, kind: Kind, text: str, request: Submit) -> tuple[Ticket, OtherEnd]:
        """Read another engine's ticket, or raise `InvalidRequestError` if it is not for this request and model."""
        ticket, peer = open_ticket(text, kind, self.peers.keys)
        check_ticket(ticket, request, self.info.fingerprint)
        return ticket, OtherEnd(peer, ticket.id)
