"""Starts an engine process, and serves HTTP in this one."""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import socket
import threading
from pathlib import Path
from typing import Any

import uvloop

from ekiden._engine_process import start_engine
from ekiden._logs import configure_logging
from ekiden_engine.config import DEFAULT_MODEL, EngineConfig
from ekiden_engine.models.files import locate_model, read_tokenizer_files
from ekiden_transport.errors import EngineUnavailableError, StartupError

logger = logging.getLogger("ekiden")

_CONNECT_TIMEOUT_S = 60
_BACKLOG = 2048


def serve(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: str | None = None,
    **engine_options: Any,
) -> None:
    """Serve a model over HTTP until SIGINT or SIGTERM. The keywords are the flags of `ekiden serve`.

    Raises `StartupError` if it cannot start, and `EngineUnavailableError` if the engine dies.
    """
    configure_logging()
    config = EngineConfig(model=os.fspath(model), **engine_options)
    with contextlib.suppress(KeyboardInterrupt), _bind(host, port) as listener:
        folder = locate_model(config.model)
        if not (folder / "tokenizer.json").is_file():
            raise StartupError(f"{config.model} has no tokenizer.json; `ekiden engine` can serve it in token ids")
        uvloop.run(_run(config, folder, served_model_name or config.model, listener))


def _bind(host: str, port: int) -> socket.socket:
    """The port is taken before anything loads. Clients that connect early wait for the server to be ready."""
    if not 0 <= port <= 65535:
        raise StartupError(f"--port must be between 0 and 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"port {port} is already in use on {host}; choose another with --port") from None
        raise StartupError(f"cannot listen on {host} port {port}: {error}") from None


async def _run(config: EngineConfig, folder: Path, model_name: str, listener: socket.socket) -> None:
    stopping = asyncio.Event()
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    stopped = asyncio.create_task(stopping.wait())

    async with start_engine(config, folder) as process:
        # Imported here, so that it overlaps with the engine's start.
        from ekiden_frontend.app import serve_http
        from ekiden_frontend.service import Service
        from ekiden_frontend.text.chat_template import ChatTemplate
        from ekiden_frontend.text.tokenizer import Tokenizer
        from ekiden_transport.connection import EngineConnection

        files = read_tokenizer_files(folder)
        tokenizer, template = Tokenizer(files["tokenizer.json"]), ChatTemplate(files)
        ready = asyncio.create_task(process.wait_until_ready())
        await asyncio.wait([ready, stopped], return_when=asyncio.FIRST_COMPLETED)
        if stopping.is_set():
            ready.cancel()
            return

        engine = await EngineConnection.connect(ready.result(), _CONNECT_TIMEOUT_S)
        with contextlib.closing(engine):
            service = await Service.create(model_name, engine, tokenizer, template)
            stopped.add_done_callback(lambda _: engine.close("the server is shutting down"))
            print(f"Serving {model_name} at {_url(listener)}", flush=True)
            await serve_http(service, listener)
        if not stopping.is_set():
            raise EngineUnavailableError(f"the engine {await process.describe_exit()}")
    logger.info("Stopped")


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
