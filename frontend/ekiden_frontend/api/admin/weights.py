"""The routes by which a trainer pauses the server and gives it new weights, in the shapes of vLLM and prime-rl."""

from typing import Annotated, cast, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.fleet.pause import PauseMode
from ekiden_frontend.generation.bounds import FilePath, totals
from ekiden_frontend.http.parsing import check_supported, convert_body, read_body, read_object, refusals
from ekiden_frontend.http.replies import JsonResponse, unless_disconnected
from ekiden_frontend.service import Service
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.trainer_messages import MAX_TENSORS, InitInfo, UpdateInfo

_Label = Annotated[str, Meta(min_length=1, max_length=256)]


class UpdateBody(Struct):
    """Either a folder of new weights, or the tensors that the trainer is about to broadcast."""

    weight_dir: FilePath | None = None
    weight_version: _Label | None = None
    update_info: Annotated[UpdateInfo | None, totals(5 * MAX_TENSORS, 30_000_000)] = None


class InitBody(Struct):
    """How to join the trainer's group."""

    init_info: InitInfo


class FinishBody(Struct):
    """What replies are to call the new weights."""

    weight_version: _Label | None = None


async def pause(service: Service, request: Request) -> Response:
    """Stop generating. `mode` says whether to `abort` the open requests, `wait` for them, or `keep` them."""
    mode = request.query_params.get("mode", "abort")
    if mode not in get_args(PauseMode):
        raise InvalidRequestError(f"mode must be abort, wait or keep, not {mode[:200]!r}", "mode")
    if request.query_params.get("wait_for_inflight_requests", "false").lower() not in ("false", "0") and mode != "wait":
        # vLLM's older way to say it. To pass over it would abort the very requests that it is meant to spare.
        raise InvalidRequestError("wait_for_inflight_requests is not supported; use /pause?mode=wait", "mode")
    check_supported(await read_object(request), refusals("put it in the query, as in /pause?mode=wait", mode=(mode,)))
    service.fleet.pause.begin(cast(PauseMode, mode))
    if not await unless_disconnected(request, service.fleet.pause.wait_until_quiet()):
        raise HTTPException(409, "the server was resumed before the open requests had ended")
    return JsonResponse({"status": "paused"})


async def resume(service: Service, request: Request) -> Response:
    """End any pause."""
    service.fleet.pause.end()
    return JsonResponse({"status": "resumed"})


async def is_paused(service: Service, request: Request) -> Response:
    """Whether the server is paused."""
    return JsonResponse({"is_paused": service.fleet.pause.mode is not None})


async def update_weights(service: Service, request: Request) -> Response:
    """Give every engine the weights in a folder, or receive some of a trainer's tensors."""
    live = service.live_model()
    is_for_folder = False
    try:
        values = await read_object(request)
        is_for_folder = "weight_dir" in values and values.get("update_info") is None
        body = convert_body(values, UpdateBody, {})
        _check_source(body)
    except BaseException:
        if not is_for_folder:  # A trainer finishes its update even after an error, which would commit a part of it.
            live.trainer.abandon()
        raise
    if body.update_info is not None:
        await unless_disconnected(request, live.trainer.receive(body.update_info))
        return JsonResponse({"message": "Weights updated"})
    assert body.weight_dir is not None
    updating = live.weights.update_from_folder(body.weight_dir, body.weight_version)
    return JsonResponse({"status": "ok", "weight_version": (await unless_disconnected(request, updating)).label})


async def init_weight_transfer(service: Service, request: Request) -> Response:
    """Join a trainer's torch.distributed group, in place of any earlier one."""
    info, live = (await read_body(request, InitBody)).init_info, service.live_model()
    if info.backend is None and service.info.backend.startswith("cuda"):
        # If the GPUs are on other hosts this fails at once, where Gloo would hang.
        info = replace(info, backend="nccl")
    await unless_disconnected(request, live.trainer.join(info, live.setup.gpu_index))
    return JsonResponse({"message": "Weight transfer initialized"})


async def start_weight_update(service: Service, request: Request) -> Response:
    """Begin to receive a trainer's tensors."""
    in_checkpoint_form = refusals("send tensors under their names in the checkpoint", is_checkpoint_format=(True,))
    check_supported(await read_object(request), in_checkpoint_form)
    await service.live_model().trainer.start(service.fleet.version.snapshot)
    return JsonResponse({"message": "Weight update started"})


async def finish_weight_update(service: Service, request: Request) -> Response:
    """Give every engine the tensors that have been received."""
    body, live = await read_body(request, FinishBody, refusals(baseline=())), service.live_model()
    updating = live.weights.update(lambda: live.trainer.finish(service.fleet.version.snapshot), body.weight_version)
    version = await unless_disconnected(request, updating)
    return JsonResponse({"message": "Weight update finished", "weight_version": version.label})


async def weight_info(service: Service, request: Request) -> Response:
    """The current version of the weights, and whether an update is under way."""
    is_updating = service.live_model().weights.is_updating
    return JsonResponse({"weight_version": service.fleet.version.label, "is_updating": is_updating})


def _check_source(body: UpdateBody) -> None:
    if (body.weight_dir is None) == (body.update_info is None):
        raise InvalidRequestError("give either weight_dir or update_info", "weight_dir")
    if body.update_info is not None and body.weight_version is not None:
        raise InvalidRequestError("with update_info, give weight_version to /finish_weight_update", "weight_version")
