"""Everything that the routes need to serve one model."""

import time
from dataclasses import dataclass, field
from typing import Self

from ekiden_frontend.errors import ModelNotFoundError
from ekiden_frontend.metrics import Metrics
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.connection import EngineConnection


@dataclass(frozen=True)
class Service:
    model_name: str
    engine: EngineConnection
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    metrics: Metrics
    created: int = field(default_factory=lambda: int(time.time()))

    @classmethod
    async def create(
        cls, model_name: str, engine: EngineConnection, tokenizer: Tokenizer, chat_template: ChatTemplate
    ) -> Self:
        return cls(
            model_name, engine, tokenizer, chat_template, Metrics(model_name, engine.info, await engine.metrics())
        )

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            raise ModelNotFoundError(
                f"model {name[:200]!r} does not exist; this server has {self.model_name!r}", "model"
            )
