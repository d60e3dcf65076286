"""`ekiden serve`: starts engine processes, and serves HTTP in this one."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ekiden._child import Child, Launch, start_children
from ekiden._hosting import Frontend, bind, require_tokenizer, run_until_signal, split_options
from ekiden._logs import configure_logging
from ekiden._probe import probe_links
from ekiden._topology import Topology, plan_launches
from ekiden_engine.config import DEFAULT_MODEL
from ekiden_engine.models.files import locate_model
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.router.base import Router
from ekiden_transport.connection import EngineConnection
from ekiden_transport.errors import EngineUnavailableError, StartupError
from ekiden_transport.keys import load_keyring
from ekiden_transport.sockets import runtime_folder

logger = logging.getLogger("ekiden")

_CONNECT_TIMEOUT_S = 60


def serve(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    engines: int | None = None,
    prefill: int | None = None,
    decode: int | None = None,
    router_mode: str | None = None,
    router_type: type[Router] | None = None,
    pd_balance_factor: float = 0.0,
    **options: Any,
) -> None:
    """Serve a model over HTTP until SIGINT or SIGTERM. The keywords are the flags of `ekiden serve`.

    Raises `StartupError` if it cannot start, and `EngineUnavailableError` if every engine dies.
    """
    configure_logging()
    if router_mode and router_type:
        raise StartupError("give either router_mode or router_type")
    frontend, config = split_options(os.fspath(model), options)
    topology = Topology.from_flags(engines, prefill, decode, router_type or router_mode, pd_balance_factor)
    with contextlib.suppress(KeyboardInterrupt), bind(host, port) as listener:
        folder = require_tokenizer(config, locate_model(config.model))
        labels = [f"engine {id}" for id in range(len(topology.roles))] if len(topology.roles) > 1 else [""]
        launches = plan_launches(config, folder, labels)
        run_until_signal(serve_engines(launches, topology, frontend, listener))


async def serve_engines(
    launches: list[Launch],
    topology: Topology,
    config: FrontendConfig,
    listener: socket.socket,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    keys = load_keyring(runtime_folder(), launches[0].config.cluster_key)
    async with start_children("ekiden._engine_main", launches) as children, contextlib.AsyncExitStack() as stack:
        frontend = Frontend(config, launches[0].config, Path(launches[0].folder), listener)
        ports: list[EngineConnection] = []
        for child in children:
            ports.append(await EngineConnection.connect(await child.wait_until_ready(), _CONNECT_TIMEOUT_S))
            stack.callback(ports[-1].close)
            if len(children) > 1:
                stack.callback(asyncio.create_task(_log_exit(child)).cancel)
        fleet = topology.fleet(ports)
        await probe_links(ports, topology.roles)
        await frontend.serve(fleet, keys, on_ready)
        raise EngineUnavailableError(", and ".join([await child.describe_exit() for child in children]))


async def _log_exit(child: Child) -> None:
    logger.error("%s, and gets no more requests", await child.wait_for_exit())
