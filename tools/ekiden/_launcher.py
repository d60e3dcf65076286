"""`ekiden serve`: starts engine processes, and serves HTTP in this one."""

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ekiden._child import Launch, start_children
from ekiden._hosting import Frontend, bind, require_tokenizer, run_until_signal, split_options
from ekiden._logs import configure_logging
from ekiden._probe import probe_links
from ekiden._supervisor import ENGINE_MODULE, Supervisor, connect
from ekiden._topology import Topology, plan_embedding_launch, plan_launches
from ekiden_engine.config import DEFAULT_MODEL
from ekiden_engine.models.config import read_model_config
from ekiden_engine.models.files import locate_model
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.router.base import Router
from ekiden_transport.connection import EngineConnection
from ekiden_transport.errors import StartupError
from ekiden_transport.keys import load_keyring
from ekiden_transport.sockets import runtime_folder

_LEAST_START_TIMEOUT_S = 60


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

    Raises `StartupError` if it cannot start, and `EngineUnavailableError` if its engines die and cannot be replaced.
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
        if name := frontend.embedding_model:
            if read_model_config(folder).pooling or not read_model_config(beside := locate_model(name)).pooling:
                raise StartupError("--embedding-model must be an embedding model, and MODEL one that generates")
            launches.append(plan_embedding_launch(name, beside, launches[0], len(launches)))
        run_until_signal(serve_engines(launches, topology, frontend, listener))


async def serve_engines(
    launches: list[Launch],
    topology: Topology,
    config: FrontendConfig,
    listener: socket.socket,
    on_ready: Callable[[str], None] | None = None,
) -> None:
    keys, start_s = load_keyring(runtime_folder(), launches[0].config.cluster_key), time.monotonic()
    async with start_children(ENGINE_MODULE, launches) as children, contextlib.AsyncExitStack() as stack:
        frontend = Frontend(config, launches[0].config, Path(launches[0].folder), listener)
        if config.embedding_model:
            frontend.read_embedding_tokenizer(Path(launches[-1].folder))
        ports: list[EngineConnection] = []
        for child in children:
            ports.append(await connect(child))
            stack.callback(ports[-1].close)
        # A replacement loads beside engines that are busy, and so takes longer.
        start_timeout_s = max(_LEAST_START_TIMEOUT_S, 10 * (time.monotonic() - start_s))
        ids, count = itertools.count(), len(topology.roles)
        fleets = [topology.fleet(ports[:count], 2 * start_timeout_s, ids)]
        fleets += [Topology(["both"], Router).fleet([port], 2 * start_timeout_s, ids) for port in ports[count:]]
        if not fleets[0].info.embedding_size:
            await probe_links(ports[:count], topology.roles)
        supervisor = Supervisor(fleets, children, launches, config.stall_timeout, start_timeout_s)
        await frontend.serve(fleets, keys, supervisor.run(), on_ready)
