"""What the leases and reservations of one engine share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ekiden_engine.rounding import ceil_div
from ekiden_engine.scheduling.scheduler import Scheduler
from ekiden_transport.kv.link import KvLink
from ekiden_transport.kv.peers import Peers
from ekiden_transport.kv.pool import KvPool
from ekiden_transport.kv.tickets import Kind, Peer, Ticket, check_ticket, open_ticket, prefix_digest, sign_ticket
from ekiden_transport.protocol.messages import EngineInfo, Outputs, Submit


@dataclass
class Counters:
    handoffs: int = 0
    handoff_fallbacks: int = 0
    handoff_tokens_wanted: int = 0
    handoff_tokens: int = 0
    handoff_bytes: dict[str, int] = field(default_factory=dict)
    handoff_seconds: float = 0.0


@dataclass
class Context:
    info: EngineInfo
    scheduler: Scheduler
    peers: Peers
    links: list[KvLink]  # Fastest first.
    pool: KvPool
    clock: Callable[[], float]
    report: Callable[[Outputs], None]
    trace: Callable[[str, str, float], None]
    counters: Counters = field(default_factory=Counters)
    # For each link's name and a sender's source: whether the first blocks that it carried arrived as they were sent.
    is_link_sound: dict[tuple[str, str], bool] = field(default_factory=dict)

    def deadline_s(self, has_peer: bool) -> float:
        return self.clock() + (self.info.silence_timeout_s if has_peer else self.info.kv_lease_timeout_s)

    def num_blocks(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.info.block_size)

    def choose_link(self, sources: dict[str, str]) -> KvLink | None:
        """The fastest that reaches a sender with these sources, and has not been caught changing bytes."""
        for link in self.links:
            source = sources.get(link.name)
            if source is not None and self.is_link_sound.get((link.name, source), True) and link.reaches(source):
                return link
        return None

    def issue_ticket(self, kind: Kind, id: str, request: Submit, begin: int, end: int) -> str:
        digest = prefix_digest(request, end)
        ticket = Ticket(kind, id, begin, end, digest, self.info.fingerprint, self.peers.addresses)
        return sign_ticket(ticket, self.peers.keys)

    def redeem_ticket(self, kind: Kind, text: str, request: Submit) -> tuple[Ticket, Peer]:
        ticket, peer = open_ticket(text, kind, self.peers.keys)
        check_ticket(ticket, request, self.info.fingerprint)
        return ticket, peer
