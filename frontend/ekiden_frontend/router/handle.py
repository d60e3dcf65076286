"""One engine, as a router sees it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager
from typing import Literal

from ekiden_transport.protocol.messages import Reservation, Submit, TokenOutput

Role = Literal["both", "prefill", "decode"]
State = Literal["starting", "ready", "draining", "dead"]


class EngineHandle(ABC):
    """What a router may know of one engine, and ask of it.

    Positions count tokens, and a negative `end` or `begin` counts back from the prompt's end.
    """

    @property
    @abstractmethod
    def id(self) -> int:
        """Its number in the fleet, which a replacement keeps."""

    @property
    @abstractmethod
    def role(self) -> Role:
        """What it is meant for. Any engine can both prefill and decode."""

    @property
    @abstractmethod
    def state(self) -> State:
        """Only an engine that is `ready` may be given a request."""

    @property
    @abstractmethod
    def num_in_flight(self) -> int:
        """How many of this router's requests are open on the engine."""

    @property
    @abstractmethod
    def num_decoding(self) -> int:
        """How many of the requests in flight have had a first token."""

    @property
    @abstractmethod
    def queued_tokens(self) -> int:
        """An estimate of the prompt tokens that the engine has yet to compute for the requests in flight."""

    @property
    @abstractmethod
    def cache_intake(self) -> int:
        """How many new blocks the engine's prefix cache has been given so far."""

    @abstractmethod
    def cached_tokens(self, request: Submit) -> int:
        """An estimate of how much of the prompt is in the engine's prefix cache."""

    def tier_tokens(self, request: Submit) -> int:
        """An estimate of how much of the prompt, and of any output so far, it could read from memory or a disk.

        That counts what was computed by the engines with which it shares those tiers.
        """
        return 0

    @abstractmethod
    def generate(self, request: Submit) -> AsyncIterator[TokenOutput]:
        """Run the whole request here."""

    @abstractmethod
    async def prep_recv(self, request: Submit, end: int) -> Reservation:
        """Reserve room for the KV before `end`, waiting for it if memory is short."""

    @abstractmethod
    def expecting_send(self, request: Submit, end: int) -> AbstractContextManager[None]:
        """Count a coming `remote_send` as load here, so that a burst of requests does not all choose this engine."""

    @abstractmethod
    async def remote_send(self, request: Submit, begin: int, end: int, ticket: str) -> None:
        """Compute the KV of [begin, end) here, and return once the ticket's engine has it."""

    @abstractmethod
    def start_generate(self, request: Submit, begin: int) -> AsyncIterator[TokenOutput]:
        """Run a request that `prep_recv` reserved here. Any KV that has not arrived is computed."""
