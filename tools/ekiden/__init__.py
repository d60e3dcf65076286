"""Ekiden's public names. Each is imported on first use, so that a client never pays for the server's libraries."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ekiden._client.asynchronous import AsyncClient
    from ekiden._client.blocking import Client
    from ekiden._launch.serve import serve
    from ekiden_frontend.generation.outputs import Output
    from ekiden_frontend.router.base import EngineHandle, Router
    from ekiden_transport.errors import (
        EkidenError,
        EngineUnavailableError,
        InvalidRequestError,
        NotFoundError,
        RequestFailedError,
        StartupError,
    )

__all__ = [
    "AsyncClient",
    "Client",
    "EkidenError",
    "EngineHandle",
    "EngineUnavailableError",
    "InvalidRequestError",
    "NotFoundError",
    "Output",
    "RequestFailedError",
    "Router",
    "StartupError",
    "serve",
]

_HOMES = {
    "AsyncClient": "ekiden._client.asynchronous",
    "Client": "ekiden._client.blocking",
    "EngineHandle": "ekiden_frontend.router.base",
    "Output": "ekiden_frontend.generation.outputs",
    "Router": "ekiden_frontend.router.base",
    "serve": "ekiden._launch.serve",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'ekiden' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES.get(name, "ekiden_transport.errors")), name)
