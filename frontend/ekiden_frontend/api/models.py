"""GET /v1/models and /v1/models/{name}"""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.replies import JsonResponse
from ekiden_frontend.service import Service


async def list_models(service: Service, request: Request) -> Response:
    """The models that this server has."""
    return JsonResponse({"object": "list", "data": [_card(service)]})


async def retrieve_model(service: Service, request: Request) -> Response:
    """One model, by its id."""
    if not request.path_params["name"]:
        return await list_models(service, request)
    service.check_model(request.path_params["name"])
    return JsonResponse(_card(service))


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.model_name,
        "object": "model",
        "created": service.created,
        "owned_by": "ekiden",
        "root": service.info.model,
        "parent": None,
        "max_model_len": service.info.max_model_len,
        "ekiden_fingerprint": service.info.fingerprint,
    }
