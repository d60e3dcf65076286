"""A frontend's options."""

import os

import orjson
from msgspec import Struct

from ekiden_transport.errors import StartupError


class FrontendConfig(Struct, frozen=True, kw_only=True):
    served_model_name: str | None = None
    api_key: str | None = None
    allowed_origins: str | None = None

    def __post_init__(self) -> None:
        if self.key is not None and not (self.key and self.key.isascii() and self.key.isprintable()):
            raise StartupError("--api-key must be printable ASCII, and not empty")
        for origin in self.origins:
            if origin != "*" and ("://" not in origin or origin.count("/") != 2):
                raise StartupError(f"--allowed-origins takes * or origins like https://example.com, not {origin!r}")

    @property
    def key(self) -> str | None:
        key = os.environ.get("EKIDEN_API_KEY") if self.api_key is None else self.api_key
        return key and key.strip()

    @property
    def origins(self) -> list[str]:
        """vLLM's flag is a JSON list. Commas do as well."""
        text = (self.allowed_origins or "").strip()
        try:
            listed = orjson.loads(text) if text.startswith("[") else text.split(",")
        except orjson.JSONDecodeError as error:
            raise StartupError(f"cannot read --allowed-origins: {error}") from None
        return [origin for each in listed if (origin := str(each).strip().rstrip("/").lower())]
