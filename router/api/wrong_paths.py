"""Handles paths that are not a route's: it drops extra slashes, or says which route to call."""

from collections.abc import Sequence

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.dialects import error_response
from nanoserve.router.api.inference_methods import SERVICE_NAME

_CHAT = "POST /v1/chat/completions"
_COMPLETIONS = "POST /v1/completions"
_EMBEDDINGS = "POST /v1/embeddings"
_RERANK = "POST /v1/rerank"
_MODELS = "GET /v1/models"
# The paths of other servers' own APIs, and the route that does the same job here.
_EQUIVALENTS = {
    "Ollama": {
        "/api/chat": _CHAT,
        "/api/generate": _CHAT,  # it applies the chat template to its prompt
        "/api/embed": _EMBEDDINGS,
        "/api/embeddings": _EMBEDDINGS,
        "/api/tags": _MODELS,
        "/api/ps": _MODELS,
        "/api/show": _MODELS,
        "/api/version": "GET /version",
    },
    "llama.cpp": {
        "/completion": _COMPLETIONS,
        "/infill": _COMPLETIONS,
        "/embedding": _EMBEDDINGS,
        "/reranking": _RERANK,
        "/v1/reranking": _RERANK,
        "/apply-template": "POST /tokenize",
        "/props": _MODELS,
        "/lora-adapters": _MODELS,
        "/slots": "GET /metrics",
    },
    "vLLM": {
        "/score": _RERANK,
        "/v1/score": _RERANK,
        "/pooling": _EMBEDDINGS,
        "/ping": "GET /health",
        "/load": "GET /metrics",
    },
}
_CHOSEN_AT_START = "models are chosen when the server starts, with `nanoserve serve MODEL`"
_FROM_LORA_DIR = "to add or remove an adapter, change the folder that lora_dir names"
_ADVICE = {
    "/": f"an OpenAI client's base URL ends in /v1, and {_MODELS} lists the models",
    "/v1": f"this is a base URL for clients, and {_MODELS} lists the models",
    "/tokenizer_info": "start the server with --enable-tokenizer-info-endpoint",
    "/api/pull": _CHOSEN_AT_START,
    "/api/create": _CHOSEN_AT_START,
    "/api/delete": _CHOSEN_AT_START,
    "/v1/load_lora_adapter": _FROM_LORA_DIR,
    "/v1/unload_lora_adapter": _FROM_LORA_DIR,
}


class ExtraSlashes:
    """ASGI middleware that serves a path like /v1/models/ or //v1/models as /v1/models.

    A redirect would not do: many clients do not follow one, and behind a proxy it would name the
    wrong scheme.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[Route]) -> None:
        self._app = app
        self._paths = {route.path for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = _without_extra_slashes(scope["path"])
        # Other paths stay as they are, because the slashes may be a part of a model's name.
        if path in self._paths:
            scope["path"] = path
        await self._app(scope, receive, send)


async def refuse_path(request: HttpRequest, error: Exception) -> JSONResponse:
    """Answers a request whose path has no route, or has one only for another method."""
    path = request.scope["path"]
    allowed_methods = (getattr(error, "headers", None) or {}).get("Allow")
    if allowed_methods:
        advice = f"use {min(allowed_methods.split(', '))}"  # GET sorts before HEAD
    else:
        advice = _advice(_without_extra_slashes(path), {route.path for route in request.app.routes})
    message = f"there is no route for {request.method} {quote(path)}"
    if advice:
        message += f"; {advice}"
    refusal = NanoserveError(Reason.INVALID_FIELD, message, field=None)
    response = error_response(request.scope, refusal, 405 if allowed_methods else 404)
    if allowed_methods:
        response.headers["allow"] = allowed_methods
    return response


def _advice(path: str, served_paths: set[str]) -> str:
    """Returns the next step for someone who called this path, or "" if none is known."""
    if "/v1/models" not in served_paths:
        return "this port has only the health checks and the metrics, and the API is on http_port"
    if path in _ADVICE:
        return _ADVICE[path]
    if f"/v1{path}" in served_paths:
        return f"use /v1{path}: this client's base URL must end in /v1"
    if (shorter := path.removeprefix("/v1")) in served_paths:
        return f"use {shorter}: this client's base URL has a /v1 too many"
    for server, equivalents in _EQUIVALENTS.items():
        # That server's client may have been given the base URL that OpenAI's takes.
        if route := equivalents.get(path) or equivalents.get(shorter):
            return f"that is {server}'s own API, and here the route for it is {route}"
    if path.startswith(("/nanoserve.v1.", "/grpc.")) and SERVICE_NAME not in path:
        return f"this port has only {SERVICE_NAME}, and the other services are on grpc_port"
    return ""


def _without_extra_slashes(path: str) -> str:
    return "/" + "/".join(filter(None, path.split("/")))
