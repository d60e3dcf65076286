"""A model that has been found, on this host or on the Hub, and whose weights may still have to be downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FoundModel:
    """A model whose settings and tokenizer can be read at `path`."""

    name: str  # As the user gave it.
    path: Path  # A folder, a GGUF file, or the summary of one.
    weight_bytes: int = 0  # Of its weights' files, wherever they are.
    lacking: tuple[str, ...] = ()  # The weights' files that are neither here nor on the Hub.
    download_bytes: int = 0
    download: Callable[[], Path] | None = None  # Fetches the weights, and gives the path that has them.
    commit: str | None = None  # Of a model from the Hub.

    def with_weights(self) -> Path:
        return self.path if self.download is None else self.download()
