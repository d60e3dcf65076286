"""Keeps an engine's leases and reservations, and passes each verb, peer message and deadline to the right one."""

from dataclasses import asdict
from typing import Any

from msgspec.structs import replace

from ekiden_engine.handoff.context import Context, Counters, OtherEnd
from ekiden_engine.handoff.lease import Lease
from ekiden_engine.handoff.reservation import Reservation
from ekiden_engine.handoff.states import Event
from ekiden_engine.scheduling.held_request import hold
from ekiden_engine.scheduling.requests import OpenRequest
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.kv.tickets import Peer, open_ticket
from ekiden_transport.protocol.messages import Outputs, SamplingParams, TokenOutput
from ekiden_transport.protocol.peer_messages import Close, LinkMessage, Offer, PeerMessage, Progress
from ekiden_transport.protocol.validation import resolve_position, resolve_send_window

_BEATS_PER_TIMEOUT = 10
_BUSY_TICK_S = 0.001


class Handoffs:
    """Starts the requests that take part in a handoff, and drives their leases and reservations.

    A method that is given an open request either schedules it or ends it, or else raises `InvalidRequestError`.
    """

    def __init__(self, context: Context) -> None:
        self._beat_interval_s = context.info.silence_timeout_s / _BEATS_PER_TIMEOUT
        self._context = context
        self._leases: dict[str, Lease] = {}  # Both are by their own ids, which peers use.
        self._reservations: dict[str, Reservation] = {}
        self._next_beat_s = 0.0

    def export_kv(self, opened: OpenRequest) -> None:
        """Run the request, and hold its prompt's KV for whoever brings the ticket in its first output."""
        request = opened.request
        # A resumed request's tail has moved on from its prompt, so it has nothing of use to hold.
        has_moved_on = request.output_token_ids and self._context.scheduler.cache.layout.has_tail
        self._lease(opened, range(0 if has_moved_on else len(request.prompt_token_ids) - 1))

    def import_kv(self, opened: OpenRequest, ticket_text: str) -> None:
        """Pull the KV that another engine holds under this ticket, and then run the request."""
        if opened.request.export_kv:
            raise InvalidRequestError("a request cannot both import and export KV", "kv_transfer_params")
        ticket, sender = self._context.redeem_ticket("lease", ticket_text, opened.request)
        self._reserve(opened, ticket.end, sender)

    def prep_recv(self, opened: OpenRequest, end: int) -> None:
        """Reserve room for the KV before `end`, and report a ticket to it. The request waits for `start_generate`."""
        self._reserve(opened, resolve_position("end", end, opened.request))

    def remote_send(self, opened: OpenRequest, begin: int, end: int, ticket_text: str) -> None:
        """Compute the KV of [begin, end), and offer the reservation that the ticket names whatever it lacks of that."""
        request = opened.request
        begin, end = resolve_send_window(begin, end, request)
        if begin < end:
            ticket, receiver = self._context.redeem_ticket("reservation", ticket_text, request)
            if end != ticket.end:
                raise InvalidRequestError(f"end is {end}, but the reservation ends at {ticket.end}", "end")
            if begin > ticket.begin:
                raise InvalidRequestError(f"begin is {begin}, but the reservation starts at {ticket.begin}", "begin")
            if ticket.begin < end:
                prefix = replace(
                    request,
                    prompt_token_ids=request.prompt_token_ids[:end],
                    output_token_ids=[],
                    sampling=SamplingParams(max_tokens=0, seed=0),
                )
                opened.request = hold(prefix, self._context.info)
                self._lease(opened, range(ticket.begin, end), receiver)
                return
        nothing_to_send = TokenOutput(opened.id, 0, [], finish_reason="length")
        self._context.requests.end(opened, Outputs([nothing_to_send]))

    def start_generate(self, request_id: str, begin: int) -> None:
        """Run a request that `prep_recv` has parked, or raise `InvalidRequestError`. A repeat is ignored."""
        opened = self._context.requests.get(request_id)
        if opened is None or not opened.sequences:
            raise NotFoundError("there is no such reservation; it may have expired")
        for reservation in [wait for wait in opened.waits if isinstance(wait, Reservation)]:
            reservation.start(resolve_position("begin", begin, opened.request))

    def release_kv(self, ticket_text: str) -> None:
        """Tell the engine that issued this ticket to a lease that nobody will pull its KV."""
        ticket, peer = open_ticket(ticket_text, "lease", self._context.peers.keys)
        self._context.peers.send(peer, Close(ticket.id, ""))

    def hold_for_migration(self, opened: OpenRequest) -> dict[int, str]:
        """Lease the KV of each choice that has any, and return their tickets.

        No step may be in flight, and the caller then ends the request.
        """
        tickets = {}
        for choice, sequence in opened.sequences.items():
            end = min(sequence.num_computed, sequence.num_tokens - 1)
            if end > 0 and not sequence.is_parked:  # One that is being read from a tier may have a blank tail.
                lease = Lease(self._context, opened, sequence, range(end), self._forget)
                self._leases[lease.id] = lease
                tickets[choice] = lease.hold()
        return tickets

    def handle(self, peer: Peer, message: PeerMessage | None) -> None:
        """Act on a message from another engine. None means that the peer is lost."""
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
        """Poll the links, and if a heartbeat is due, repeat messages and enforce deadlines. Return whether one was.

        Call it often, and after reading messages, which may renew what looks overdue.
        """
        self._context.scheduler.admit_parked()
        for link in self._context.links:
            link.poll()
        now_s = self._context.clock()
        if now_s < self._next_beat_s:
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
        """Give up one handoff if nothing can run for want of blocks, and return whether one was given up.

        Two engines that each send and receive can fill up waiting for the other. Giving up costs only a local prefill.
        """
        leases = [lease for lease in self._leases.values() if lease.is_in_use]
        if not (leases and self._context.scheduler.waiting):
            return False
        reservations = [each for each in self._reservations.values() if each.blocks_others]
        if reservations:
            reservations[-1].fire(Event.PREEMPT)
            return True
        # An export is of no use until its request has ended, which may need the very blocks that it holds.
        exports = [each for each in leases if not each.is_send and each.request_id in self._context.requests]
        if exports:
            exports[-1].fire(Event.ABORT)
        return bool(exports)

    def prepare_memory(self) -> bool:
        """When nothing can run, take page faults now, so that the copies will not. Return whether any were due."""
        return any(reservation.prepare_memory() for reservation in self._reservations.values())

    def reset_counters(self) -> None:
        self._context.counters = Counters()

    def metrics(self) -> dict[str, Any]:
        """Its fields of `EngineMetrics`."""
        return asdict(self._context.counters) | {"leases": len(self._leases) + len(self._reservations)}

    def _pass_on(self, peer: Peer, message: Offer | Progress | Close) -> bool:
        """Give the message to the lease or the reservation that it is for. Return False if there is none."""
        if isinstance(message, Progress | Close) and message.lease_id in self._leases:
            return self._leases[message.lease_id].handle(peer, message)
        if isinstance(message, Offer | Close) and message.reservation_id in self._reservations:
            return self._reservations[message.reservation_id].handle(peer, message)
        return False

    def _all(self) -> list[Lease | Reservation]:
        return [*self._leases.values(), *self._reservations.values()]

    def _lease(self, opened: OpenRequest, window: range, receiver: OtherEnd | None = None) -> None:
        sequence = self._context.requests.schedule(opened)
        lease = Lease(self._context, opened, sequence, window, self._forget, receiver)
        self._leases[lease.id] = lease
        lease.send_offer()  # Empty, but a stale ticket is refused before much is computed for it.

    def _reserve(self, opened: OpenRequest, end: int, sender: OtherEnd | None = None) -> None:
        sequence = self._context.requests.schedule(opened)
        reservation = Reservation(self._context, opened, sequence, end, self._forget, sender)
        self._reservations[reservation.id] = reservation
        self._context.scheduler.admit_parked()

    def _forget(self, ended: Lease | Reservation) -> None:
        if isinstance(ended, Lease):
            del self._leases[ended.id]
        else:
            del self._reservations[ended.id]
