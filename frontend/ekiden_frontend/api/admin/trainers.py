"""The routes by which TRL and prime-rl ask what the server is and can do."""

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.http.replies import JsonResponse
from ekiden_frontend.service import Service


async def server_info(service: Service, request: Request) -> Response:
    """The settings that trainers check, under vLLM's names."""
    info = service.info
    quantization = info.fingerprint.get("quantization", "none")
    model = {
        "model": info.model,
        "dtype": f"torch.{info.weights_dtype}",
        "max_model_len": info.max_sequence_len,
        "quantization": None if quantization == "none" else quantization,
        "logprobs_mode": info.logprobs_mode,
        "max_logprobs": info.max_logprobs,
        "return_sampling_mask": False,
    }
    config = {
        "model_config": model,
        "lora_config": {"max_loras": info.max_loras, "max_lora_rank": info.max_lora_rank} if info.max_loras else None,
        "parallel_config": {"data_parallel_size": 1},  # An adapter reaches every engine, so to a trainer they are one.
        "weight_transfer_config": {"backend": "nccl" if info.backend.startswith("cuda") else "gloo"},
    }
    return JsonResponse({"vllm_config": config})


async def world_size(service: Service, request: Request) -> Response:
    """How many ranks the server takes in a trainer's group. One receives the tensors for all the engines."""
    return JsonResponse({"world_size": 1})


async def liveness(service: Service, request: Request) -> Response:
    """200 if an engine is ready, or else 503."""
    service.fleet.check_ready()
    return JsonResponse({"status": "ok"})


async def reset_encoder_cache(service: Service, request: Request) -> Response:
    """Does nothing: TRL calls it after an update, which has itself dropped whatever was computed from pictures."""
    return Response()
