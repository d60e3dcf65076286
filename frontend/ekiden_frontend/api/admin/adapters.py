"""The routes that load and unload LoRA adapters, in the shapes of vLLM and prime-rl."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ekiden_frontend.config import MAX_ADAPTER_NAME_CHARS, LoraModule
from ekiden_frontend.generation.bounds import FilePath
from ekiden_frontend.http.parsing import read_body
from ekiden_frontend.http.replies import JsonResponse, unless_disconnected
from ekiden_frontend.service import Service

_Name = Annotated[str, Meta(max_length=MAX_ADAPTER_NAME_CHARS)]
_NO_SNIFFING = {"x-content-type-options": "nosniff"}  # These replies repeat a name that the caller chose.


class LoadBody(Struct):
    """A name for an adapter, and the folder in which PEFT has saved it."""

    lora_name: _Name
    lora_path: FilePath
    load_inplace: bool = False


class UnloadBody(Struct):
    """An adapter's name."""

    lora_name: _Name


async def load_adapter(service: Service, request: Request) -> Response:
    """Load an adapter on every engine. A name that is taken needs `load_inplace`."""
    body = await read_body(request, LoadBody)
    await _load(service, request, body, body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.", headers=_NO_SNIFFING)


async def replace_adapter(service: Service, request: Request) -> Response:
    """Load an adapter on every engine, in place of any that has its name."""
    await _load(service, request, await read_body(request, LoadBody), may_replace=True)
    return JsonResponse({"status": "ok"})


async def unload_adapter(service: Service, request: Request) -> Response:
    """Unload an adapter. The requests that are open keep it."""
    name = (await read_body(request, UnloadBody)).lora_name
    service.live_model().adapters.unload(name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.", headers=_NO_SNIFFING)


async def _load(service: Service, request: Request, body: LoadBody, may_replace: bool) -> None:
    module = LoraModule(body.lora_name, body.lora_path)
    await unless_disconnected(request, service.live_model().adapters.load(module, may_replace))
