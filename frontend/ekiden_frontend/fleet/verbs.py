"""One side of a handoff that somebody outside the fleet is running: MLC's router, or `ekiden router`.

Such a caller sends the three verbs one by one, to two servers. Each runs here as a request of the fleet's, so that it
is counted, can be aborted by name, and survives the loss of its engine.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Any

from msgspec.structs import replace

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.fleet.routed_stream import Routing
from ekiden_transport.errors import EngineLostError, NotFoundError, RequestAbortedError, RequestMovedError
from ekiden_transport.protocol.messages import Reservation, Submit, TokenOutput


class ReservedRequest:
    """The receiving side: `prep_recv` at once, and `start_generate` when the caller says. It must close `stream`."""

    def __init__(self, fleet: Fleet, request: Submit, end: int, names: Collection[str]) -> None:
        fleet.check_available(1)
        self._fleet = fleet
        self._end = end
        self._reservation: asyncio.Future[Reservation] = asyncio.get_running_loop().create_future()
        self._place: tuple[Member, Submit] | None = None  # Its engine, and the request as that engine knows it.
        self._is_started = asyncio.Event()
        self.stream = fleet.start(request, names, fleet.routing_by(self._run, only_generates=self._is_started.is_set))

    @property
    def can_start(self) -> bool:
        """Whether it is reserved, and has neither been started nor ended."""
        return self._reservation.done() and not (self._is_started.is_set() or self.stream.ended.done())

    async def reserved(self) -> Reservation:
        """Wait for room on a decode engine, or raise whatever ends the request first."""
        outcomes: list[asyncio.Future[Any]] = [self._reservation, self.stream.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self._reservation.done():
            await anext(self.stream)  # Raises, unless the request was aborted.
            raise RequestAbortedError
        return self._reservation.result()

    def cancel(self) -> None:
        """Give the reservation up. A caller who still waits in `reserved` gets an error, and closes `stream` itself."""
        self.stream.abort()
        if self._reservation.done():
            self.stream.close()

    def start(self, begin: int) -> None:
        """Start generating. The outputs come from `stream`."""
        if self._place is None or not self.can_start:
            raise NotFoundError("the reservation has ended")
        member, request = self._place
        member.start_generate(request, begin)
        self._is_started.set()

    async def _run(self, request: Submit) -> AsyncIterator[TokenOutput]:
        if self._is_started.is_set():  # It is being resumed, and needs no reservation any more.
            outputs = self._fleet.route(request)
        else:
            member = self._fleet.least_busy("decode")
            self._reservation.set_result(await member.prep_recv(request, self._end))
            self._place = member, request
            outputs = member.outputs(request)
        try:
            async for output in outputs:
                yield output
        except (EngineLostError, RequestMovedError):
            await self._wait_for_start()  # It can still be started, and then goes on on another engine.
            raise

    async def _wait_for_start(self) -> None:
        try:
            async with asyncio.timeout(self._fleet.info.kv_lease_timeout_s):
                await self._is_started.wait()
        except TimeoutError:
            raise NotFoundError("the reservation has expired") from None


async def send_kv(fleet: Fleet, request: Submit, begin: int, end: int, ticket: str, names: Collection[str]) -> None:
    """The sending side: compute the KV of [begin, end), and return once the ticket's engine has it."""

    async def run(attempt: Submit) -> AsyncIterator[TokenOutput]:
        await fleet.least_busy("prefill").remote_send(attempt, begin, end, ticket)
        yield TokenOutput(attempt.request_id, 0, [], finish_reason="length")  # As an engine ends a `RemoteSend`.

    fleet.check_available(1)
    request = replace(request, sampling=replace(request.sampling, n=1))  # A send has no choices.
    with contextlib.closing(fleet.start(request, names, Routing(run, only_generates=lambda: False))) as stream:
        if (await anext(stream)).finish_reason == "abort":
            raise RequestAbortedError
