"""The receiving end of a handoff."""

import functools
import logging
import secrets
from collections.abc import Callable
from typing import NamedTuple

from ekiden_engine.handoff.context import Context, OtherEnd
from ekiden_engine.handoff.states import RESERVATION_TRANSITIONS, Event
from ekiden_engine.handoff.states import ReservationState as State
from ekiden_engine.scheduling.requests import OpenRequest
from ekiden_engine.scheduling.sequence import Milestone, Sequence
from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import digest_blocks
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol import messages
from ekiden_transport.protocol.messages import Failure, Outputs
from ekiden_transport.protocol.peer_messages import Close, Offer, Outcome, Progress

logger = logging.getLogger(__name__)

_EXPECTING = (State.QUEUED, State.RESERVED, State.RECEIVING)
_OUTCOMES: dict[State, Outcome] = {State.FILLED: "received", State.RELEASED: "declined", State.STARTED: "declined"}
_BYTES_PREPARED_AT_ONCE = 1 << 20
_BLOCKS_COMPARED = 4


class _RunningPull(NamedTuple):
    """A pull that has been started, and the link that carries it."""

    link: KvLink
    pull: Pull


class _Arrival(NamedTuple):
    """A pull that has ended, and awaits the sender's confirmation."""

    link: tuple[str, str]  # Its name, and the sender's source.
    first_block: int
    digest: bytes | None  # Unless the link has proved itself: that of the full blocks, or else of the one that is not.
    has_full_block: bool


class Reservation:
    """Keeps a sequence parked while the KV before `end` is pulled into its blocks.

    For `PrepRecv` it waits for whoever brings its ticket, and then for `start`. For a request that brought a ticket
    itself, the sender is known, and it starts as soon as the transfer is over.
    """

    def __init__(
        self,
        context: Context,
        opened: OpenRequest,
        sequence: Sequence,
        end: int,
        on_end: Callable[["Reservation"], None],
        sender: OtherEnd | None = None,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.peer = sender.peer if sender else None
        self._lease_id = sender.id if sender else ""
        self._context = context
        self._opened = opened
        self._sequence = sequence
        self._on_end = on_end
        self._starts_itself = sender is not None
        self._state = State.QUEUED
        self._end = end
        can_use_kv = sequence.prompt_logprobs is None and not context.info.needs_whole_prompts
        self._needed = end if can_use_kv else 0  # To start with less KV than this counts as a fallback.
        self._transfer_end = context.transfer_end(end)
        self._copied = 0  # This and the next go on beyond `end`, through the tail.
        self._adopted = 0  # Copies beyond this await the sender's confirmation.
        self._block_ids: list[int] = []  # Those that the transfer fills: the prefix's, and then the tail's.
        self._num_resident_blocks = 0
        self._pull: _RunningPull | None = None
        self._arrival: _Arrival | None = None
        self._deadline_s = context.deadline_s(has_peer=True) if sender else float("inf")
        sequence.is_parked = True
        sequence.handoff_end = self._needed
        sequence.watcher = self._watch
        opened.waits.append(self)

    @property
    def blocks_others(self) -> bool:
        """Whether it keeps blocks, here or on its sender, while it waits for something."""
        return self._state in _EXPECTING and (self._state is not State.QUEUED or self.peer is not None)

    def start(self, begin: int) -> None:
        """Let the request run with whatever KV has arrived. The client expects that to reach `begin`."""
        self._needed = min(self._needed, begin)
        self.fire(Event.START)

    def cancel(self) -> None:
        """Stop pulling, and tell any sender."""
        self.fire(Event.ABORT)

    def prepare_memory(self) -> bool:
        """Touch a few of the blocks that still await KV, and return whether there were any."""
        context = self._context
        first = max(self._num_resident_blocks, context.num_blocks(self._copied))
        block_ids = self._block_ids[first : first + 1 + _BYTES_PREPARED_AT_ONCE // context.pool.block_bytes]
        self._num_resident_blocks = first + len(block_ids)
        return bool(block_ids) and context.pool.make_resident(block_ids)

    def send_progress(self) -> None:
        """Tell the sender, if one is known, how much has been copied. It answers with an offer."""
        if self.peer is not None:
            digest_from = self._arrival.first_block if self._arrival and self._arrival.digest else None
            self._context.peers.send(self.peer, Progress(self._lease_id, self.id, self._copied, digest_from))

    def handle(self, peer: Peer, message: Offer | Close) -> bool:
        """Act on a message from a sender. Return False if the reservation belongs to another lease."""
        if self._state not in _EXPECTING:
            if isinstance(message, Offer):
                self._send_close(peer, message.lease_id)
        elif self._lease_id not in ("", message.lease_id):
            return False
        elif isinstance(message, Close):
            self.fire(Event.BREAK)
        else:
            self._take_offer(peer, message)
        return True

    def beat(self) -> None:
        """Give up if the deadline has passed, or else repeat the progress."""
        if self._context.clock() > self._deadline_s:
            self.fire(Event.BREAK if self.peer else Event.EXPIRE)
        else:
            self.send_progress()

    def fire(self, event: Event) -> None:
        """Make the transition that the table has for this event, if it has one."""
        state = RESERVATION_TRANSITIONS[self._state].get(event)
        if state is None:
            return
        self._state = state
        if state not in _EXPECTING:
            self._leave_sender()
        if state is State.RESERVED:
            self._announce()
        elif state in (State.FILLED, State.RELEASED):
            self._await_start()
        elif not RESERVATION_TRANSITIONS[state]:
            self._close()

    def _watch(self, milestone: Milestone) -> None:
        self.fire(Event.ADMIT if milestone == "admitted" else Event.PREEMPT)

    def _announce(self) -> None:
        context = self._context
        sequence = self._sequence
        self._copied = self._adopted = min(sequence.num_computed, self._end) if self._needed else self._end
        context.counters.handoff_tokens_wanted += self._end - self._copied
        if not self._starts_itself:
            self._deadline_s = context.deadline_s(has_peer=False)
            ticket = context.issue_ticket("reservation", self.id, self._opened.request, self._copied, self._end)
            context.requests.report(Outputs(reservations=[messages.Reservation(self._opened.id, ticket, self._copied)]))
        if self._copied == self._end:
            self.fire(Event.COMPLETE)
        else:
            self._block_ids = [*sequence.block_ids[: context.num_blocks(self._end)], *sequence.tail.block_ids]
            self.send_progress()

    def _take_offer(self, peer: Peer, offer: Offer) -> None:
        context, sequence = self._context, self._sequence
        self.peer = peer
        self._lease_id = offer.lease_id
        self.fire(Event.MEET)
        if self._pull is not None:
            return  # The deadline stands: a sender that talks but does not deliver must not hold the blocks.
        self._deadline_s = context.deadline_s(has_peer=True)
        if self._state is not State.RECEIVING:
            return
        if self._adopted < self._copied <= offer.confirmed:
            if not self._arrived_unchanged(offer):
                self.fire(Event.BREAK)
                return
            self._adopted = self._copied
            num_computed = min(self._adopted, self._end)
            context.counters.handoff_tokens += num_computed - sequence.num_computed
            context.scheduler.cache.advance(sequence, num_computed)
        if self._adopted == self._transfer_end:
            context.scheduler.cache.adopt_tail(sequence, offer.earliest_state)
            context.counters.handoffs += 1
            self.fire(Event.COMPLETE)
        elif self._adopted == self._copied < offer.ready:
            self._start_pull(peer, offer)

    def _start_pull(self, peer: Peer, offer: Offer) -> None:
        context = self._context
        size = context.info.block_size
        link = context.choose_link(offer.sources)
        if link is None:
            logger.warning("No KV link reaches the sender, which offers %r; see --kv-link", list(offer.sources))
            self.fire(Event.BREAK)
            return
        source = offer.sources[link.name]
        most_blocks = link.blocks_per_pull(context.pool)
        if (link.name, source) not in context.is_link_sound:
            most_blocks = min(most_blocks, _BLOCKS_COMPARED)
        end = min(self._transfer_end, offer.ready, self._copied + size * most_blocks)
        first, last = self._copied // size, context.num_blocks(end)
        source_block_ids = offer.block_ids[first - offer.first_block : last - offer.first_block]
        if first < offer.first_block or len(source_block_ids) != last - first:
            self.fire(Event.BREAK)
            return
        on_done = functools.partial(self._finish_pull, end, context.clock())
        pull = Pull(peer, source, source_block_ids, self._block_ids[first:last], on_done)
        self._pull = _RunningPull(link, pull)
        link.start(pull)

    def _finish_pull(self, end: int, start_s: float, has_arrived: bool) -> None:
        assert self._pull is not None
        link, pull = self._pull
        self._pull = None
        context = self._context
        if not has_arrived:
            if link.reaches(pull.source):
                self.fire(Event.BREAK)
            else:  # This link cannot reach the sender after all. Ask for a new offer, and pull it by the next link.
                self.send_progress()
            return
        key = link.name, pull.source
        first = self._copied // context.info.block_size
        num_full = end // context.info.block_size - first
        compared = pull.target_block_ids[: max(1, num_full)]
        digest = None if context.is_link_sound.get(key) else digest_blocks(context.pool, compared)
        self._arrival = _Arrival(key, first, digest, has_full_block=num_full > 0)
        num_bytes = len(pull.target_block_ids) * context.pool.block_bytes
        context.counters.handoff_bytes[link.name] = context.counters.handoff_bytes.get(link.name, 0) + num_bytes
        context.counters.handoff_seconds += context.clock() - start_s
        context.trace(self._opened.id, "kv_receive", context.clock() - start_s)
        self._copied = end
        self._deadline_s = context.deadline_s(has_peer=True)
        self.send_progress()

    def _arrived_unchanged(self, offer: Offer) -> bool:
        """Whether to trust the pull that this offer confirms. A link that fails once is dropped for that sender."""
        assert self._arrival is not None
        arrival = self._arrival
        self._arrival = None
        if self._context.is_link_sound.get(arrival.link) is False:  # Another request's pull has shown that meanwhile.
            return False
        is_same = arrival.digest in (None, offer.digest)
        # The sender may still be writing to a block that is not full, so that one says nothing about the link.
        if arrival.digest is not None and arrival.has_full_block:
            self._context.judge_link(arrival.link, is_same)
            if not is_same:
                logger.error("The KV link %s changed the bytes that it carried, so the next is used", arrival.link[0])
        return is_same

    def _leave_sender(self) -> None:
        if self._pull is not None:
            link, pull = self._pull
            self._pull = None
            link.cancel(pull)
        if self.peer is not None:
            self._send_close(self.peer, self._lease_id)
            self.peer = None

    def _send_close(self, peer: Peer, lease_id: str) -> None:
        self._context.peers.send(peer, Close(lease_id, self.id, _OUTCOMES.get(self._state, "gone")))

    def _await_start(self) -> None:
        if self._starts_itself:
            self.fire(Event.START)
            return
        self._deadline_s = self._context.deadline_s(has_peer=False)
        if self._state is State.RELEASED:
            self._block_ids = []
            self._context.scheduler.withdraw(self._sequence)

    def _close(self) -> None:
        context = self._context
        self._sequence.watcher = None
        self._on_end(self)
        self._opened.waits.remove(self)
        if self._state is State.STARTED:
            if self._sequence.num_computed < self._needed or (self._needed and self._sequence.tail.is_awaited):
                context.counters.handoff_fallbacks += 1
            context.scheduler.unpark(self._sequence)
        elif self._state is State.EXPIRED:
            message = f"the reservation expired: nobody claimed it within {context.info.kv_lease_timeout_s:g} s"
            context.requests.end(self._opened, Outputs(failures=[Failure(self._opened.id, "not_found", message)]))
