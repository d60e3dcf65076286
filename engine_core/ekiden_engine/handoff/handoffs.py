"""Keeps an engine's leases and reservations, and passes each verb, peer message and deadline to the right one."""

from dataclasses import asdict
from typing import Any

from msgspec.structs import replace

from ekiden_engine.handoff.context import Context, Counters
from ekiden_engine.handoff.lease import Lease
from ekiden_engine.handoff.reservation import Reservation
from ekiden_engine.handoff.states import Event
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.kv.tickets import Peer, open_ticket
from ekiden_transport.protocol.messages import Outputs, SamplingParams, Submit, TokenOutput
from ekiden_transport.protocol.peer_messages import Close, LinkMessage, Offer, PeerMessage, Progress
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window

_BEATS_PER_TIMEOUT = 10
_BUSY_TICK_S = 0.001


class Handoffs:
    """The requests that it is given have passed `accept_request`."""

    def __init__(self, context: Context) -> None:
        self._beat_interval_s = context.info.silence_timeout_s / _BEATS_PER_TIMEOUT
        self._context = context
        self._leases: dict[str, Lease] = {}
        self._reservations: dict[str, Reservation] = {}
        self._by_request: dict[str, Lease | Reservation] = {}
        self._departed: dict[str, list[Lease]] = {}  # By the id that their request had.
        self._next_beat_s = 0.0

    def submit(self, request: Submit) -> None:
        context = self._context
        if request.kv_ticket is not None:
            if request.export_kv:
                raise InvalidRequestError("a request cannot both import and export KV", "kv_transfer_params")
            ticket, peer = context.redeem_ticket("lease", request.kv_ticket, request)
            self._reserve(request, ticket.end, (peer, ticket.id))
        elif request.export_kv:
            self._lease(request, range(len(request.prompt_token_ids) - 1))
        else:
            context.scheduler.add(request)

    def prep_recv(self, request: Submit, end: int) -> None:
        self._reserve(request, resolve_position("end", end, request))

    def remote_send(self, request: Submit, begin: int, end: int, ticket_text: str) -> None:
        begin, end = resolve_send_window(begin, end, request)
        if begin < end:
            ticket, peer = self._context.redeem_ticket("reservation", ticket_text, request)
            if end != ticket.end:
                raise InvalidRequestError(f"end is {end}, but the reservation ends at {ticket.end}", "end")
            if begin > ticket.begin:
                raise InvalidRequestError(f"begin is {begin}, but the reservation starts at {ticket.begin}", "begin")
            if ticket.begin < end:
                prompt, nothing = request.prompt_token_ids[:end], SamplingParams(max_tokens=0, seed=0)
                prefill = replace(request, prompt_token_ids=prompt, output_token_ids=[], sampling=nothing)
                self._lease(prefill, range(ticket.begin, end), (peer, ticket.id))
                return
        self._context.report(Outputs([TokenOutput(request.request_id, 0, [], finish_reason="length")]))

    def start_generate(self, request_id: str, begin: int) -> None:
        if isinstance(reservation := self._by_request.get(request_id), Reservation):
            reservation.start(resolve_position("begin", begin, reservation.request))
        elif request_id not in self._context.scheduler.requests:  # Otherwise this is a repeat.
            raise NotFoundError("there is no such reservation; it may have expired")

    def release_kv(self, ticket_text: str) -> None:
        ticket, peer = open_ticket(ticket_text, "lease", self._context.peers.keys)
        self._context.peers.send(peer, Close(ticket.id, ""))

    def hold_for_migration(self, request_id: str) -> dict[int, str]:
        """A ticket for each choice that has KV. No step may be in flight, and the caller then ends the request."""
        tickets = {}
        for sequence in self._context.scheduler.requests[request_id].values():
            if (end := min(sequence.num_computed, len(sequence.token_ids) - 1)) > 0:
                lease = Lease(self._context, sequence, range(end), self._forget)
                self._leases[lease.id] = lease
                self._departed.setdefault(request_id, []).append(lease)
                tickets[sequence.choice] = lease.hold()
        return tickets

    def is_pending(self, request_id: str) -> bool:
        """Whether the request's next output depends on a handoff."""
        held = self._by_request.get(request_id)
        return isinstance(held, Reservation) or (held is not None and (held.is_send or not held.is_in_use))

    def abort(self, request_id: str) -> None:
        """End the request's part in a handoff. The caller ends the request."""
        if held := self._by_request.get(request_id):
            held.fire(Event.ABORT)
        for lease in self._departed.get(request_id, []).copy():
            lease.fire(Event.ABORT)

    def request_ids(self) -> list[str]:
        return [*self._by_request, *self._departed]

    def handle(self, peer: Peer, message: PeerMessage | None) -> None:
        """None means that the peer is lost."""
        if message is None:
            for each in self._all():
                if each.peer == peer:
                    each.fire(Event.BREAK)
        elif isinstance(message, LinkMessage):
            for link in self._context.links:
                link.handle(peer, message)
        elif not self._pass_on(peer, message) and not isinstance(message, Close):
            self._context.peers.send(peer, Close(message.lease_id, message.reservation_id))

    def tick(self) -> bool:
        """Call it often, after reading messages, which may renew what looks overdue. Return whether a beat was due."""
        self._context.scheduler.admit_parked()
        for link in self._context.links:
            link.poll()
        if (now_s := self._context.clock()) < self._next_beat_s:
            return False
        self._next_beat_s = now_s + self._beat_interval_s
        for each in self._all():
            each.beat()
        for link in self._context.links:
            link.tidy()
        return True

    @property
    def tick_interval_s(self) -> float:
        """How long an idle engine may go without `tick`."""
        return _BUSY_TICK_S if any(link.is_busy for link in self._context.links) else self._beat_interval_s

    def break_deadlock(self) -> bool:
        """For when nothing can run. Two engines that each send and receive can fill up waiting for the other.

        Giving up a handoff costs only a local prefill. Return whether one was given up.
        """
        scheduler = self._context.scheduler
        if not (scheduler.waiting and (leases := [lease for lease in self._leases.values() if lease.is_in_use])):
            return False
        # An export is of no use until its request has ended, which may need the very blocks that it holds.
        stuck: list[Lease | Reservation] = [
            each for each in leases if not each.is_send and each.request_id in scheduler.requests
        ]
        stuck += [reservation for reservation in self._reservations.values() if reservation.blocks_others]
        if stuck:
            stuck[-1].fire(Event.ABORT if isinstance(stuck[-1], Lease) else Event.PREEMPT)
        return bool(stuck)

    def prepare_memory(self) -> bool:
        """When nothing can run, take page faults now, so that the copies will not. Return whether any were due."""
        return any(reservation.prepare_memory() for reservation in self._reservations.values())

    def reset_counters(self) -> None:
        self._context.counters = Counters()

    def metrics(self) -> dict[str, Any]:
        return asdict(self._context.counters) | {"leases": len(self._leases) + len(self._reservations)}

    def _pass_on(self, peer: Peer, message: Offer | Progress | Close) -> bool:
        if not isinstance(message, Offer) and (lease := self._leases.get(message.lease_id)):
            return lease.handle(peer, message)
        if not isinstance(message, Progress) and (reservation := self._reservations.get(message.reservation_id)):
            return reservation.handle(peer, message)
        return False

    def _all(self) -> list[Lease | Reservation]:
        return [*self._leases.values(), *self._reservations.values()]

    def _lease(self, request: Submit, window: range, receiver: tuple[Peer, str] | None = None) -> None:
        lease = Lease(self._context, self._context.scheduler.add(request), window, self._forget, receiver)
        self._leases[lease.id] = self._by_request[request.request_id] = lease
        lease.send_offer()  # Empty, but a stale ticket is refused before much is computed for it.

    def _reserve(self, request: Submit, end: int, sender: tuple[Peer, str] | None = None) -> None:
        reservation = Reservation(self._context, self._context.scheduler.add(request), end, self._forget, sender)
        self._reservations[reservation.id] = self._by_request[request.request_id] = reservation
        self._context.scheduler.admit_parked()

    def _forget(self, ended: Lease | Reservation) -> None:
        del (self._leases if isinstance(ended, Lease) else self._reservations)[ended.id]
        if self._by_request.get(ended.request_id) is ended:  # An exported lease can outlive the use of its id.
            del self._by_request[ended.request_id]
        elif isinstance(ended, Lease) and ended in (siblings := self._departed.get(ended.request_id, [])):
            siblings.remove(ended)
            if not siblings:
                del self._departed[ended.request_id]
