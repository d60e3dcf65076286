"""Who may call a route: the API key, and the rule that keeps other sites' pages from operating the server."""

import hmac
import ipaddress
from typing import Literal

from starlette.exceptions import HTTPException
from starlette.requests import Request

from ekiden_frontend.config import FrontendConfig

Access = Literal["open", "client", "operator"]


class Gate:
    """Refuses a request that lacks the key, or that another site's page has sent to an operator's route."""

    def __init__(self, config: FrontendConfig) -> None:
        self._keys = config.keys
        self._origins = set(config.origins)

    def check(self, request: Request, access: Access) -> None:
        if access != "open" and self._keys and not any(_has_key(request, key) for key in self._keys):
            raise HTTPException(
                401, "the API key is missing or wrong; send `Authorization: Bearer KEY`", {"www-authenticate": "Bearer"}
            )
        # Browsers let any page send a POST, so CORS alone would only hide the answer. `*` does not count here.
        origin = request.headers.get("origin", "").lower()
        if access == "operator" and origin and origin not in self._origins and not self._is_own(origin, request):
            raise HTTPException(403, "pages of that origin may not use this route; see --allowed-origins")

    def _is_own(self, origin: str, request: Request) -> bool:
        """Whether the page is this server's own. Anyone can point a name here, so a name counts only with a key."""
        scheme, _, host = origin.partition("://")
        if scheme not in ("http", "https") or host != request.headers.get("host", "").lower():
            return False
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        try:
            return bool(self._keys or name == "localhost" or ipaddress.ip_address(name))
        except ValueError:
            return False


def _has_key(request: Request, key: str) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    offered = (bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(each.strip().encode(), key.encode()) for each in offered)
