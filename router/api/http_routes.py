"""The HTTP app: the health and metrics routes, and the list of every API's routes."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.anthropic.routes import MessagesRoutes
from nanoserve.router.api.dialects import error_response
from nanoserve.router.api.model_routes import ModelRoutes
from nanoserve.router.api.openai.routes import CompletionRoutes
from nanoserve.router.api.pooling_routes import PoolingRoutes
from nanoserve.router.api.responses.routes import ResponsesRoutes
from nanoserve.router.api.tokenize_routes import TokenizeRoutes
from nanoserve.router.core import Core


def http_app(is_ready: Callable[[], bool], core: Core, serves_api: bool) -> Starlette:
    """Without `serves_api`, the app has only the health and metrics routes, for the probe port."""

    async def readiness(request: HttpRequest) -> PlainTextResponse:
        if is_ready():
            return PlainTextResponse("ready\n")
        return PlainTextResponse("not ready\n", 503)

    async def liveness(request: HttpRequest) -> PlainTextResponse:
        return PlainTextResponse("alive\n")

    async def metrics(request: HttpRequest) -> Response:
        return Response(core.reporter.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [
        Route("/health", readiness),
        Route("/health/live", liveness),
        Route("/metrics", metrics),
    ]
    if serves_api:
        # These go through the core, and so need a key if keys are set.
        routes += CompletionRoutes(core).routes()
        routes += ResponsesRoutes(core).routes()
        routes += MessagesRoutes(core).routes()
        routes += PoolingRoutes(core).routes()
        routes += ModelRoutes(core).routes()
        routes += TokenizeRoutes(core).routes()
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: HttpRequest, error: Any) -> JSONResponse:
    message = f"there is no route for {request.method} {quote(request.scope['path'])}"
    refusal = NanoserveError(Reason.INVALID_FIELD, message, field=None)
    response = error_response(request.scope, refusal, error.status_code)
    response.headers.update(error.headers or {})
    return response
