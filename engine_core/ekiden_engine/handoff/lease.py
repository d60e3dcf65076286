"""The sending end of a handoff."""

import secrets
from array import array
from collections.abc import Callable

from msgspec.structs import replace

from ekiden_engine.handoff.context import Context, OtherEnd
from ekiden_engine.handoff.states import LEASE_TRANSITIONS, Event, LeaseState
from ekiden_engine.scheduling.requests import OpenRequest
from ekiden_engine.scheduling.sequence import Milestone, Sequence
from ekiden_transport.kv.pool import digest_blocks
from ekiden_transport.kv.tickets import Peer
from ekiden_transport.protocol.messages import Failure, Outputs, TokenOutput
from ekiden_transport.protocol.peer_messages import Close, Offer, Progress

_EVENTS = {"received": Event.COMPLETE, "declined": Event.DECLINE, "gone": Event.REFUSE}


class Lease:
    """Holds a sequence's blocks from when each is computed until the receiver has copied it.

    A send, which `RemoteSend` makes, knows its receiver from the start. Its request waits for it, and ends with it.
    Any other lease is held for whoever brings its ticket. An export's request waits only until that ticket is issued,
    and then runs on by itself. A migration's request has already ended here.
    """

    def __init__(
        self,
        context: Context,
        opened: OpenRequest,
        sequence: Sequence,
        window: range,
        on_end: Callable[["Lease"], None],
        receiver: OtherEnd | None = None,
    ) -> None:
        self.id = secrets.token_hex(16)
        self.request_id = opened.id
        self.is_send = receiver is not None
        self.peer = receiver.peer if receiver else None
        self._reservation_id = receiver.id if receiver else ""
        self._context = context
        self._opened = opened
        self._sequence = sequence
        self._on_end = on_end
        self._state = LeaseState.OFFERED
        self._has_ticket = False
        self._end = window.stop
        self._ready = window.start  # The KV before this has been computed and offered. See `Context.transfer_end`.
        self._confirmed = window.start  # The receiver has copied the KV before this.
        self._first_block = window.start // context.info.block_size
        self._block_ids: list[int] = []  # Those that it holds, from `_first_block` on.
        self._digest = b""
        self._earliest_state = 0
        self._deadline_s = context.deadline_s(has_peer=True) if receiver else float("inf")
        sequence.is_silent = self.is_send
        sequence.watcher = self._watch
        opened.waits.append(self)

    @property
    def is_in_use(self) -> bool:
        """Whether another engine can be waiting for it. None can while an export's prompt is still to be computed."""
        return self.is_send or self._has_ticket

    def hold(self) -> str:
        """Take the whole window, which has been computed, and return the ticket to it. The request waits no more."""
        context, sequence = self._context, self._sequence
        self._extend(self._end)
        self._deadline_s = context.deadline_s(has_peer=False)
        self._has_ticket = True
        sequence.watcher = None
        self._opened.waits.remove(self)
        context.requests.keep_lease(self.request_id, self)
        request = replace(sequence.request, output_token_ids=array("i", sequence.output_token_ids))  # As it is held.
        return context.issue_ticket("lease", self.id, request, 0, self._end)

    def cancel(self) -> None:
        """Let go of the blocks, and tell any receiver."""
        self.fire(Event.ABORT)

    def send_offer(self) -> None:
        """Tell the receiver, if one is known, what is ready and where it lies."""
        if self.peer is None:
            return
        sources = {link.name: link.source for link in self._context.links if link.source is not None}
        offer = Offer(
            self.id,
            self._reservation_id,
            self._confirmed,
            self._ready,
            self._first_block,
            self._block_ids.copy(),
            sources,
            self._digest,
            self._earliest_state,
        )
        self._context.peers.send(self.peer, offer)

    def handle(self, peer: Peer, message: Progress | Close) -> bool:
        """Act on a message from a receiver. Return False if the lease belongs to another reservation."""
        if self._reservation_id not in ("", message.reservation_id):
            return False
        if isinstance(message, Close):
            self.fire(_EVENTS[message.outcome])
            return True
        self.peer = peer
        self._reservation_id = message.reservation_id
        self.fire(Event.MEET)
        self._deadline_s = self._context.deadline_s(has_peer=True)
        if message.digest_from is not None and self._confirmed < message.copied:  # Otherwise this is a repeat.
            end = max(message.digest_from + 1, message.copied // self._context.info.block_size)
            held = self._block_ids[message.digest_from - self._first_block : end - self._first_block]
            self._digest = digest_blocks(self._context.pool, held) if held else b""
        self._confirmed = max(self._confirmed, min(message.copied, self._ready))
        # A tail is held whole until the end, or else its sequence would take it for its own, and write to it.
        self._release_before(min(self._confirmed // self._context.info.block_size, self._context.num_blocks(self._end)))
        self.send_offer()
        return True

    def beat(self) -> None:
        """Give up if the deadline has passed, or else repeat an offer that has had no answer."""
        if self._context.clock() > self._deadline_s:
            self.fire(Event.BREAK if self.peer else Event.EXPIRE)
        elif self._state is LeaseState.OFFERED:  # Later, the receiver's own repeats draw the offers.
            self.send_offer()

    def fire(self, event: Event) -> None:
        """Make the transition that the table has for this event, if it has one."""
        state = LEASE_TRANSITIONS[self._state].get(event)
        if state is None:
            return
        self._state = state
        if not LEASE_TRANSITIONS[state]:
            self._close()

    def _watch(self, milestone: Milestone) -> None:
        sequence = self._sequence
        size = self._context.info.block_size
        if milestone == "preempted":
            return
        if self.is_send:
            # A block that is still being filled is offered only at the end of the window.
            self._extend(self._end if sequence.num_computed == self._end else sequence.num_computed // size * size)
        elif sequence.num_computed >= sequence.prompt_len:
            sequence.kv_ticket = self.hold()

    def _extend(self, ready: int) -> None:
        if ready <= self._ready:
            return
        context, sequence = self._context, self._sequence
        added = sequence.block_ids[self._first_block + len(self._block_ids) : context.num_blocks(ready)]
        tails = context.scheduler.cache.tails
        if ready == self._end and tails is not None:
            tail_ids, self._earliest_state = tails.lend(sequence, ready)
            added += tail_ids
            ready = context.transfer_end(ready)
        context.scheduler.pool.share(added)
        self._block_ids += added
        self._ready = ready
        self.send_offer()

    def _release_before(self, index: int) -> None:
        self._context.scheduler.pool.release(self._block_ids[: index - self._first_block])
        del self._block_ids[: index - self._first_block]
        self._first_block = index

    def _close(self) -> None:
        self._sequence.watcher = None
        self._release_before(self._first_block + len(self._block_ids))
        self._on_end(self)
        if self._has_ticket:
            self._context.requests.forget_lease(self.request_id, self)
        else:
            self._opened.waits.remove(self)
        if self.peer is not None and self._state in (LeaseState.LAPSED, LeaseState.ABORTED):
            self._context.peers.send(self.peer, Close(self.id, self._reservation_id))
        if self.is_send and self._state is not LeaseState.ABORTED:
            self._context.requests.end(self._opened, self._send_result())

    def _send_result(self) -> Outputs:
        if self._state is LeaseState.DELIVERED:
            return Outputs([TokenOutput(self.request_id, 0, [], finish_reason="length")])
        if self._state is LeaseState.REFUSED:
            message = "kv_addr_info is stale: its reservation has expired, been aborted or been used"
            return Outputs(failures=[Failure(self.request_id, "invalid", message, "kv_addr_info")])
        reason = "is gone or silent"
        if self._state is LeaseState.DECLINED:
            reason = "gave up on the transfer, and will compute the prompt itself at start_generate"
        return Outputs(failures=[Failure(self.request_id, "unavailable", f"the decode engine {reason}")])
