"""The table of routes."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend import console
from ekiden_frontend.api.admin import operations
from ekiden_frontend.api.anthropic import messages
from ekiden_frontend.api.anthropic.messages_input import CountTokensBody, MessagesBody
from ekiden_frontend.api.mlc import debug, microserving
from ekiden_frontend.api.openai import chat, completions, embeddings, models, responses
from ekiden_frontend.api.openai.responses_input import ResponsesBody
from ekiden_frontend.api.vllm import tokenization, tokens
from ekiden_frontend.generation.conversation import ChatBody
from ekiden_frontend.http.access import Access
from ekiden_frontend.service import Service


class Route(NamedTuple):
    """The handler's docstring and the body's type describe it in /openapi.json."""

    method: str
    path: str
    handler: Callable[[Service, Request], Awaitable[Response]]
    body: type | None = None
    access: Access = "client"


ROUTES = [
    Route("POST", "/v1/chat/completions", chat.create_chat_completion, ChatBody),
    Route("POST", "/v1/completions", completions.create_completion, completions.CompletionBody),
    Route("POST", "/v1/responses", responses.create_response, ResponsesBody),
    Route("POST", "/v1/messages", messages.create_message, MessagesBody),
    Route("POST", "/v1/messages/count_tokens", messages.count_tokens, CountTokensBody),
    Route("POST", "/v1/embeddings", embeddings.create_embeddings, embeddings.EmbeddingBody),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{name:path}", models.retrieve_model),
    Route("POST", "/inference/v1/generate", tokens.generate, tokens.TokensBody),
    Route("POST", "/tokenize", tokenization.tokenize, tokenization.TokenizeBody),
    Route("POST", "/detokenize", tokenization.detokenize, tokenization.DetokenizeBody),
    Route("POST", "/v1/completions/render", tokenization.render_completion, completions.CompletionBody),
    Route("POST", "/v1/chat/completions/render", tokenization.render_chat_completion, ChatBody),
    Route("POST", "/microserving/prep_recv", microserving.prep_recv, microserving.PrepRecvBody),
    Route("POST", "/microserving/remote_send", microserving.remote_send, microserving.RemoteSendBody),
    Route("POST", "/microserving/start_generate", microserving.start_generate, microserving.StartGenerateBody),
    Route("POST", "/abort_requests", operations.abort_requests, operations.AbortBody),
    Route("POST", "/inference/v1/abort_requests", operations.abort_requests, operations.AbortBody),
    Route("GET", "/health", operations.health, access="open"),
    Route("GET", "/metrics", operations.metrics, access="open"),
    Route("GET", "/load", operations.load),
    Route("GET", "/version", operations.version),
    Route("POST", "/reset_prefix_cache", operations.reset_prefix_cache, access="operator"),
    Route("GET", "/admin/engines", operations.list_engines, access="operator"),
    Route("POST", "/admin/engines", operations.attach_engine, operations.AttachBody, "operator"),
    Route("DELETE", "/admin/engines/{id}", operations.detach_engine, access="operator"),
    Route("POST", "/admin/engines/{id}/role", operations.set_role, operations.RoleBody, "operator"),
    Route("POST", "/admin/engines/{id}/drain", operations.drain_engine, access="operator"),
    Route("POST", "/admin/engines/{id}/resume", operations.resume_engine, access="operator"),
    Route("GET", "/admin/timelines/{id:path}", operations.read_timeline, access="operator"),
    Route("GET", "/", console.page, access="open"),
    Route("GET", "/console/{name}", console.asset, access="open"),
]
DEBUG_ROUTES = [
    Route("POST", "/debug/reset_engine", debug.reset_engine, debug.DebugBody, "operator"),
    Route("POST", "/debug/dump_engine_metrics", debug.dump_engine_metrics, debug.DebugBody, "operator"),
    Route("POST", "/debug/dump_event_trace", debug.dump_event_trace, debug.DebugBody, "operator"),
    Route("POST", "/debug/cuda_profiler_start", debug.start_profiler, access="operator"),
    Route("POST", "/debug/cuda_profiler_stop", debug.stop_profiler, access="operator"),
]
