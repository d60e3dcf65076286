"""A small handoff from each prefill engine to each decode engine, before the server is ready.

Mapping a GPU's pool, or opening an NCCL communicator, can take seconds or fail, and no request should meet that. The
receiver compares the first full blocks that a link brings with the sender's, so the probe carries some.
"""

import contextlib
import itertools
import logging

from ekiden_frontend.router.handle import Role
from ekiden_transport.client.connection import EngineConnection
from ekiden_transport.errors import EkidenError
from ekiden_transport.protocol.messages import PrepRecv, RemoteSend, Submit

logger = logging.getLogger("ekiden")

_BLOCKS = 2
_ATTEMPTS = 5  # Enough for NCCL to connect, or to fail and step aside for the next link.


async def probe_links(engines: list[EngineConnection], roles: list[Role]) -> None:
    for sender, receiver in itertools.permutations(range(len(engines)), 2):
        if roles[sender] == "prefill" and roles[receiver] == "decode":
            link = await _probe(engines[sender], engines[receiver])
            logger.info("KV link from engine %d to %d: %s", sender, receiver, link or "none; prompts stay local")


async def _probe(sender: EngineConnection, receiver: EngineConnection) -> str | None:
    """Hand a few blocks over, and return the name of the link that carried them, if any did."""
    infos = sender.info, receiver.info
    length = min(_BLOCKS * infos[0].block_size + 1, *(each.max_sequence_len - 1 for each in infos))
    request = Submit("probe", [at % infos[0].vocab_size for at in range(length)], cache_salt="probe")
    for _ in range(_ATTEMPTS):
        try:
            with contextlib.suppress(EkidenError), contextlib.closing(receiver.open(PrepRecv(request, -1))) as room:
                ticket = (await room.reserved()).ticket
                with contextlib.closing(sender.open(RemoteSend(request, 0, -1, ticket))) as send:
                    await send.sent()
                return next(iter((await receiver.metrics()).handoff_bytes), None)
        finally:
            for engine in (sender, receiver):
                await engine.reset(keeps_tiers=True)
    return None
