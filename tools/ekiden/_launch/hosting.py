"""What `ekiden serve` and `ekiden router` share: a port, signals, and a frontend over a fleet."""

import asyncio
import contextlib
import errno
import gc
import importlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

import uvloop
from msgspec.structs import replace

from ekiden._process import allow_many_files
from ekiden_engine.checkpoint.files import read_tokenizer_files
from ekiden_engine.config import EngineConfig
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.images.reader import pillow_advice
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import StartupError
from ekiden_transport.net.keys import Keyring
from ekiden_transport.net.sockets import host_and_port

logger = logging.getLogger("ekiden")


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """The port is taken before anything loads. Clients that connect early wait for the server to be ready."""
    if not 0 <= port <= 65535:
        raise StartupError(f"{flag} must be between 0 and 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"port {port} is already in use on {host}; choose another with {flag}") from None
        advice = f"give an address of this machine as the host, and a {flag} above 1023"
        raise StartupError(f"cannot listen on {host} port {port}: {error}; {advice}") from None


def run_until_signal(main: Coroutine[Any, Any, None]) -> None:
    """SIGINT or SIGTERM cancels `main`, with the signal's name. It may hold out for a second one, but no longer."""

    async def supervise() -> None:
        task = asyncio.create_task(main)

        def interrupt(name: str) -> None:
            if not task.cancelling():
                task.cancel(name)

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, interrupt, number.name)
        with contextlib.suppress(asyncio.CancelledError):
            await task
        logger.info("Stopped")

    allow_many_files()
    uvloop.run(supervise())


class Frontend:
    """Made while the engines load, so that its imports and its tokenizer add nothing to the start."""

    def __init__(
        self, config: FrontendConfig, engine: EngineConfig, files: dict[str, bytes], listener: socket.socket
    ) -> None:
        from ekiden_frontend import app
        from ekiden_frontend.service import TextPath
        from ekiden_frontend.text.chat_template import ChatTemplate

        has_text = "tokenizer.json" in files and not engine.tokens_only
        self.text = TextPath(Tokenizer(files), ChatTemplate(files)) if has_text else None
        self._serve_http = app.serve_http
        self._config = replace(config, served_model_name=config.served_model_name or engine.model)
        self._is_debugging = engine.enable_debug
        self._listener = listener
        self._embedding_tokenizer: Tokenizer | None = None

    def read_embedding_tokenizer(self, folder: Path) -> None:
        if "tokenizer.json" in (files := read_tokenizer_files(folder)):
            self._embedding_tokenizer = Tokenizer(files)

    async def serve(
        self,
        fleets: list[Fleet],
        keys: Keyring | None,
        upkeep: Coroutine[Any, Any, None],
        on_ready: Callable[[str], None] | None = None,
        attached: Sequence[tuple[Member, str]] = (),
    ) -> None:
        """Serve until cancelled, or until `upkeep` raises. Requests that are still open then end with an error."""
        from ekiden_frontend.service import Embedder, Service

        embedders = (Embedder(fleet.info.model, fleet, self._embedding_tokenizer) for fleet in fleets[1:])
        service = Service(self._config, fleets[0], self.text, keys, self._is_debugging, next(embedders, None))
        for member, address in attached:
            assert service.attachments is not None
            service.attachments.keep(member, address)
        if service.info.image_format:
            try:  # Now, rather than in the first request that has a picture.
                importlib.import_module("ekiden_frontend.images.tiling")
            except ImportError:
                logger.warning("Serving text alone: %s", pillow_advice())
        gc.freeze()  # Full collections then skip all that the start has made, and streams hardly notice them.
        serving, keeping = asyncio.create_task(self._serve_http(service, self._listener)), asyncio.create_task(upkeep)
        try:
            url = f"http://{host_and_port(*self._listener.getsockname()[:2])}"
            if on_ready is None:
                self._announce(url, can_chat=self.text is not None and not service.info.embedding_size)
            else:
                on_ready(url)
            for ended in (await asyncio.wait([serving, keeping], return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        except asyncio.CancelledError as interruption:
            if interruption.args != ("SIGTERM",) or (task := asyncio.current_task()) is None:
                raise
            logger.info("Finishing the open requests, for up to %g s", self._config.shutdown_timeout)
            task.uncancel()
            await asyncio.gather(*(fleet.stop_admitting(self._config.shutdown_timeout) for fleet in fleets))
        finally:
            keeping.cancel()
            if service.attachments is not None:
                service.attachments.close()
            for fleet in fleets:
                fleet.close()
            await serving

    def _announce(self, url: str, can_chat: bool) -> None:
        print(f"Serving {self._config.served_model_name} at {url}", flush=True)
        command = "chat" if can_chat else "status"
        logger.info("Open %s in a browser for the console, or run `ekiden %s --url %s`", url, command, url)


def require_tokenizer(config: EngineConfig, folder: Path) -> Path:
    if not (config.tokens_only or (folder / "tokenizer.json").is_file()):
        if config.reads_weights:
            raise StartupError(f"{config.model} has no tokenizer.json; --tokens-only serves it in token ids")
        logger.warning("%s has no tokenizer.json, so it is served in token ids alone", config.model)
    return folder


def split_options(model: str, options: dict[str, Any]) -> tuple[FrontendConfig, EngineConfig]:
    own = {name: options.pop(name) for name in FrontendConfig.__struct_fields__ if name in options}
    given = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in options.items()}
    return FrontendConfig(**own), EngineConfig(model=model, **given)
