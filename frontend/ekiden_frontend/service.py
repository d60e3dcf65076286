"""Everything that the routes need to serve one model."""

import time
from typing import TYPE_CHECKING

from ekiden_frontend.metrics import Metrics
from ekiden_frontend.router.fleet import Fleet
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError, NotFoundError
from ekiden_transport.keys import Keyring

if TYPE_CHECKING:
    from ekiden_frontend.api.microserving import Reserved


class Service:
    """`keys` are those of its engines. It has none if they belong to other servers."""

    def __init__(
        self, model_name: str, fleet: Fleet, tokenizer: Tokenizer, chat_template: ChatTemplate, keys: Keyring | None
    ) -> None:
        self.model_name = model_name
        self.fleet = fleet
        self.info = fleet.info
        self.tokenizer = tokenizer
        self.chat_template = chat_template
        self.metrics = Metrics(model_name, fleet.members)
        self.created = int(time.time())
        self.reservations: dict[str, Reserved] = {}  # By the id that their router chose.
        self._keys = keys

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise NotFoundError(f"model {name[:200]!r} does not exist; this server has {self.model_name!r}", "model")

    def handoff_keys(self, param: str | None = None) -> Keyring:
        if self._keys is None:
            raise InvalidRequestError("this is a router; drive a handoff on its endpoints themselves", param)
        return self._keys
