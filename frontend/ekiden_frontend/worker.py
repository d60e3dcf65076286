"""Puts one HTTP server together over its fleets, and runs it until it is told to stop."""

import asyncio
import contextlib
import gc
import importlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

from ekiden_frontend.api.routes import explain_missing_routes, make_routes
from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.fleet.attachments import Attachments
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.member import Member
from ekiden_frontend.generation.arrivals import Arrivals
from ekiden_frontend.generation.conversation import ChatRenderer
from ekiden_frontend.generation.request import RequestBuilder
from ekiden_frontend.http.app import serve_http
from ekiden_frontend.images.reader import pillow_advice
from ekiden_frontend.monitoring.metrics import Metrics
from ekiden_frontend.monitoring.monitor import Monitor
from ekiden_frontend.monitoring.updates import collect_updates
from ekiden_frontend.service import PoolingModel, Service
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.prompting.flags import check_parsers, read_template
from ekiden_frontend.text.prompting.prompter import Prompter
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_frontend.updates.live import LiveModel
from ekiden_frontend.updates.setup import UpdateSetup
from ekiden_transport.errors import EkidenError, StartupError
from ekiden_transport.net.addresses import host_and_port
from ekiden_transport.net.keys import Keyring
from ekiden_transport.protocol.messages import EngineInfo

logger = logging.getLogger(__name__)

_WHY_NO_TOKENIZER = "this server has none: it runs with --tokens-only, or on a config alone"


class HttpWorker:
    """The frontend of one server. It is made while the engines load, so that its tokenizer adds nothing to the start.

    `tokenizer_files` is empty if the model is served in token ids alone.
    """

    def __init__(
        self,
        config: FrontendConfig,
        model: str,
        tokenizer_files: dict[str, bytes],
        is_debugging: bool,
    ) -> None:
        check_parsers(config.tool_call_parser, config.reasoning_parser)
        template = None if config.chat_template is None else read_template(config.chat_template)
        has_text = "tokenizer.json" in tokenizer_files
        self.tokenizer = Tokenizer(tokenizer_files) if has_text else None
        self._chat_template = ChatTemplate(tokenizer_files, template) if has_text else None
        self._config = config
        self._model_name = next(iter(config.model_names), model)
        self._is_debugging = is_debugging
        self._side_tokenizers: dict[str, Tokenizer] = {}

    def read_side_tokenizer(self, model: str, files: dict[str, bytes]) -> None:
        """Take the files of an embedding model or a reranker that is served beside the model."""
        if "tokenizer.json" in files:
            self._side_tokenizers[model] = Tokenizer(files)

    async def serve(
        self,
        listener: socket.socket,
        fleets: list[Fleet],
        keys: Keyring | None,
        supervision: Coroutine[Any, Any, None],
        on_ready: Callable[[str], None] | None = None,
        attached: Sequence[tuple[Member, str]] = (),
        setup: UpdateSetup | None = None,
    ) -> None:
        """Serve until cancelled, or until `supervision` raises. Requests that are still open then end with an error.

        The fleets are the model's, and then those beside it. `attached` has the address of each engine that runs
        by itself. A cancellation with the message SIGTERM first lets open requests finish.
        """
        try:
            service = await self._open(fleets, keys, attached, setup)
        except BaseException:
            supervision.close()
            raise
        gc.freeze()  # Full collections then skip all that the start has made, and streams hardly notice them.
        routes = make_routes(self._is_debugging, service.takes_updates)
        serving = asyncio.create_task(serve_http(service, routes, explain_missing_routes(service), listener))
        supervising = asyncio.create_task(supervision)
        try:
            scheme = "https" if self._config.ssl_certfile else "http"
            url = f"{scheme}://{host_and_port(*listener.getsockname()[:2])}{self._config.path_prefix}"
            if on_ready is None:
                self._announce(url, can_chat=self.tokenizer is not None and not service.info.embedding_size)
            else:
                on_ready(url)
            ended, _ = await asyncio.wait([serving, supervising], return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                task.result()
        except asyncio.CancelledError as interruption:
            if interruption.args != ("SIGTERM",):
                raise
            await self._finish_open_requests(fleets)
        finally:
            supervising.cancel()
            await _close(service, fleets)
            await serving

    @contextlib.asynccontextmanager
    async def without_http(
        self, fleets: list[Fleet], keys: Keyring, attached: Sequence[tuple[Member, str]], setup: UpdateSetup | None
    ) -> AsyncIterator[Service]:
        """The parts that `serve` gives its routes, for a caller in this process."""
        service = await self._open(fleets, keys, attached, setup)
        try:
            yield service
        finally:
            await _close(service, fleets)
            await service.builder.close()

    async def _open(
        self,
        fleets: list[Fleet],
        keys: Keyring | None,
        attached: Sequence[tuple[Member, str]],
        setup: UpdateSetup | None,
    ) -> Service:
        service = self._assemble(fleets, keys, setup)
        await self._load_adapters(service)
        for member, address in attached:
            assert service.attachments is not None
            service.attachments.keep(member, address)
        if service.info.image_format:
            _import_image_libraries()
        return service

    def _assemble(self, fleets: list[Fleet], keys: Keyring | None, setup: UpdateSetup | None) -> Service:
        fleet, *others = fleets
        members_by_model = {self._model_name: fleet.members}
        by_task = {fleet.info.task: PoolingModel(self._model_name, fleet, self.tokenizer)}
        for other in others:
            name = other.info.model
            by_task[other.info.task] = PoolingModel(name, other, self._side_tokenizers.get(name))
            members_by_model[name] = other.members
        builder = RequestBuilder(fleet.info, self.tokenizer, _WHY_NO_TOKENIZER, self._config.allowed_media_domains)
        taken_names = [*members_by_model, *self._config.model_names]
        live = None if setup is None else LiveModel(fleet, setup, taken_names, self._config.stall_timeout)
        metrics = Metrics(members_by_model, lambda: collect_updates(self._model_name, fleet, live))
        return Service(
            config=self._config,
            model_name=self._model_name,
            created=int(time.time()),
            builder=builder,
            chat=ChatRenderer(builder, self._prompter(fleet.info)),
            arrivals=Arrivals(),
            fleet=fleet,
            embedder=by_task.get("embed"),
            reranker=by_task.get("rerank"),
            monitor=Monitor(metrics, self._is_debugging),
            live=live,
            keys=keys,
            attachments=None if keys is None else Attachments(fleet, keys.get("cluster"), self._config.stall_timeout),
        )

    async def _load_adapters(self, service: Service) -> None:
        for module in self._config.adapters:
            try:
                await service.live_model().adapters.load(module)
            except EkidenError as error:
                raise StartupError(f"cannot load the adapter {module.name!r}: {error}") from None

    def _prompter(self, info: EngineInfo) -> Prompter | None:
        if self._chat_template is None:
            return None
        parsers = self._config.tool_call_parser, self._config.reasoning_parser
        return Prompter(self._chat_template, info.image_format is not None, *parsers)

    async def _finish_open_requests(self, fleets: list[Fleet]) -> None:
        logger.info("Finishing the open requests, for up to %g s", self._config.shutdown_timeout)
        if task := asyncio.current_task():
            task.uncancel()  # So that a second signal, or in Python 3.11.2 even the timeout, can cut this short.
        await asyncio.gather(*(fleet.stop_admitting(self._config.shutdown_timeout) for fleet in fleets))

    def _announce(self, url: str, can_chat: bool) -> None:
        print(f"Serving {self._model_name} at {url}", flush=True)
        command = "chat" if can_chat else "status"
        logger.info("Open %s in a browser for the console, or run `ekiden %s --url %s`", url, command, url)


async def _close(service: Service, fleets: list[Fleet]) -> None:
    if service.attachments is not None:
        service.attachments.close()
    for fleet in fleets:
        fleet.close()
    if service.live is not None:
        await service.live.close()


def _import_image_libraries() -> None:
    """Pay for the imports now, rather than in the first request that has a picture."""
    try:
        importlib.import_module("ekiden_frontend.images.tiling")
    except ImportError:
        logger.warning("Serving text alone: %s", pillow_advice())
