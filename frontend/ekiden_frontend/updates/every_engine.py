"""Makes one call on several engines, any of which may die meanwhile."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from ekiden_frontend.fleet.member import Member
from ekiden_transport.client.streams import EngineClient
from ekiden_transport.errors import EngineLostError, EngineUnavailableError

T = TypeVar("T")


async def ask_each(members: Iterable[Member], call: Callable[[EngineClient], Awaitable[T]]) -> list[T]:
    """The answers of the engines that are alive, once all have answered or died. There is at least one.

    Raises the error of any that refuses. There is no time limit, since the supervisor ends an engine that stalls.
    """
    clients = [member.client for member in members if member.client.is_reachable]
    answers = []
    for outcome in await asyncio.gather(*map(call, clients), return_exceptions=True):
        if not isinstance(outcome, BaseException):
            answers.append(outcome)
        elif not isinstance(outcome, EngineLostError):
            raise outcome
    if not answers:
        raise EngineUnavailableError("no engine is left to check it, so nothing has changed; try again")
    return answers
