"""A tiny handoff between each pair of engines before the server is ready.

Mapping a GPU's pool, or opening an NCCL communicator, can take seconds or fail, and no request should meet that.
"""

import contextlib
import itertools
import logging

from ekiden_frontend.router.member import Role
from ekiden_transport.connection import EngineConnection
from ekiden_transport.errors import EkidenError
from ekiden_transport.messages import PrepRecv, RemoteSend, Submit

logger = logging.getLogger("ekiden")

_ATTEMPTS = 5  # Enough for NCCL to connect, or to fail and step aside for the next link.


async def probe_links(engines: list[EngineConnection], roles: list[Role]) -> None:
    for sender, receiver in itertools.permutations(range(len(engines)), 2):
        if roles[sender] == "prefill" and roles[receiver] == "decode":
            link = await _probe(engines[sender], engines[receiver])
            logger.info("KV link from engine %d to %d: %s", sender, receiver, link or "none; prompts stay local")


async def _probe(sender: EngineConnection, receiver: EngineConnection) -> str | None:
    request = Submit("probe", [0, 0])
    try:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(EkidenError), contextlib.closing(receiver.open(PrepRecv(request, 1))) as room:
                with contextlib.closing(sender.open(RemoteSend(request, 0, 1, (await room.reserved()).ticket))) as send:
                    await send.sent()
                return next(iter((await receiver.metrics()).handoff_bytes), None)
        return None
    finally:
        await sender.reset()
        await receiver.reset()
