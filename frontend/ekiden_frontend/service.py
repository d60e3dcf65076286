"""Everything that the routes need to serve one model."""

import functools
import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from ekiden_frontend.config import FrontendConfig
from ekiden_frontend.fleet.attachments import Attachments
from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.generation.embedding import EmbeddingWindow
from ekiden_frontend.images.reader import ImageReader
from ekiden_frontend.metrics import Metrics
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.net.keys import Keyring
from ekiden_transport.protocol.messages import Span

if TYPE_CHECKING:
    from ekiden_frontend.api.mlc.microserving import Reserved
    from ekiden_frontend.generation.request import Order

_TRACE_SPANS = 100_000


@dataclass(frozen=True)
class TextPath:
    tokenizer: Tokenizer
    chat_template: ChatTemplate


@dataclass(frozen=True)
class Embedder:
    name: str
    fleet: Fleet
    tokenizer: Tokenizer | None

    @functools.cached_property
    def window(self) -> EmbeddingWindow:
        return EmbeddingWindow(self.fleet.info)


class Service:
    """`keys` are those of its engines. It has none if they belong to other servers."""

    def __init__(
        self,
        config: FrontendConfig,
        fleet: Fleet,
        text: TextPath | None,
        keys: Keyring | None,
        is_debugging: bool,
        embedder: Embedder | None = None,
    ) -> None:
        self.config = config
        self.model_name = config.served_model_name or fleet.info.model
        self.fleet = fleet
        self.info = fleet.info
        self.tokenizer = text.tokenizer if text else None
        self.grammars = GrammarChecker(text.tokenizer.files if text else {}, fleet.info)
        others = {embedder.name: embedder.fleet.members} if embedder else {}
        self.metrics = Metrics({self.model_name: fleet.members} | others)
        self.fleets = [fleet, embedder.fleet] if embedder else [fleet]
        self.embedder = Embedder(self.model_name, fleet, self.tokenizer) if fleet.info.embedding_size else embedder
        self.attachments = None if keys is None else Attachments(fleet, keys.get("cluster"), config.stall_timeout)
        self.images = ImageReader(fleet.info, config.allowed_media_domains)
        self.created = int(time.time())
        self.num_open_jobs = 0
        self.orders: WeakSet[Order] = WeakSet()
        self.reservations: dict[str, Reserved] = {}  # By the id that their router chose.
        self.is_debugging = is_debugging
        self.spans: deque[Span] = deque(maxlen=_TRACE_SPANS)
        self.last_finished_request: dict[str, float] = {}
        self._text = text
        self._keys = keys

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise NotFoundError(f"model {name[:200]!r} does not exist; this server has {self.model_name!r}", "model")

    def text_for(self, field: str) -> TextPath:
        if self._text is None:
            problem = "this server has none: it runs with --tokens-only, or on a config alone"
            raise InvalidRequestError(f"{field} needs a tokenizer, and {problem}", field)
        return self._text

    def handoff_keys(self, param: str | None = None) -> Keyring:
        if self._keys is None:
            raise InvalidRequestError("this is a router; drive a handoff on its endpoints themselves", param)
        return self._keys

    def trace(self, reply_id: str, name: str, start_s: float) -> None:
        """Record something that has just ended."""
        if self.is_debugging:
            self.spans.append(Span(reply_id, name, start_s, time.time()))
