"""Runs an engine in this process: for `ekiden engine`, or as a child of the launcher."""

import contextlib
import gc
import os
import signal
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ekiden._launch.child import Launch, run_as_child
from ekiden_engine.checkpoint.gguf.model import forget_headers
from ekiden_engine.config import EngineConfig
from ekiden_engine.served_files import read_served_tokenizer
from ekiden_transport.kv.events import KvEventPublisher, KvEventsConfig
from ekiden_transport.net.keys import read_key
from ekiden_transport.net.sockets import listen

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_engine(
    config: EngineConfig,
    obtain: Callable[[EngineConfig], tuple[EngineConfig, Path]],
    address: str | None,
    on_ready: Callable[[str], None],
    engines_on_host: int = 1,
) -> None:
    """Serve until SIGINT or SIGTERM. Addresses are bound first, so that a bad one fails before anything loads.

    `obtain` gives what `obtain_model` does.
    """
    # Read once, when numpy is imported. Nothing here uses its BLAS, whose pool would ignore a cgroup quota.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from ekiden_engine.handoff.links import open_peer_sockets
    from ekiden_engine.server import EngineServer
    from ekiden_engine.startup import create_engine

    is_on_tcp = address is not None and address.startswith("tcp://")
    key = read_key(config.cluster_key) if config.cluster_key and is_on_tcp else None
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as sockets:

        def exit_now(*_: object) -> None:
            # The compiler's callbacks would swallow an exception, and nothing has been served yet.
            sockets.close()
            os._exit(0)

        _on_stop_signals(signal.default_int_handler)
        router, bound = sockets.enter_context(listen(address, key))
        if key is not None and not config.kv_host:  # Other engines can reach whatever the frontends can.
            config = replace(config, kv_host=bound.removeprefix("tcp://").rpartition(":")[0].strip("[]"))
        peers = sockets.enter_context(open_peer_sockets(config))
        events = KvEventsConfig.parse(config.kv_events_config)
        publisher = sockets.enter_context(KvEventPublisher(events, config.engine_id)) if events else None
        _on_stop_signals(exit_now)
        config, folder = obtain(config)
        gc.disable()  # Start-up makes many objects that all survive; scanning them is wasted time, then and later.
        engine = create_engine(config, folder, peers, engines_on_host=engines_on_host)
        files = read_served_tokenizer(config, folder)
        server = EngineServer(engine, router, peers, files, publisher, config.enable_debug)
        forget_headers()
        gc.freeze()
        gc.enable()
        _on_stop_signals(signal.default_int_handler)
        on_ready(bound)
        server.run()


def _on_stop_signals(handler: Callable[..., object]) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def _run(launch: Launch, on_ready: Callable[[str], None]) -> None:
    run_engine(
        launch.config, lambda config: (config, Path(launch.folder)), launch.address, on_ready, launch.engines_on_host
    )


if __name__ == "__main__":
    run_as_child(_run)
