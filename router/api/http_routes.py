"""The HTTP apps: the list of every API's routes, and what a request passes on its way to one."""

from collections.abc import Callable, Sequence
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from nanoserve.common.config.settings import Settings
from nanoserve.router.api.anthropic.routes import MessagesRoutes
from nanoserve.router.api.connect.routes import connect_routes
from nanoserve.router.api.cors import AllowedOrigins, CorsPolicy
from nanoserve.router.api.model_routes import ModelRoutes
from nanoserve.router.api.openai.routes import CompletionRoutes
from nanoserve.router.api.origin_check import OriginCheck
from nanoserve.router.api.pooling_routes import PoolingRoutes
from nanoserve.router.api.responses.routes import ResponsesRoutes
from nanoserve.router.api.tokenize_routes import TokenizeRoutes
from nanoserve.router.api.wrong_paths import ExtraSlashes, refuse_path
from nanoserve.router.core import Core
from nanoserve.router.keys.keyring import asks_for_keys


def http_app(is_ready: Callable[[], bool], core: Core, settings: Settings) -> Starlette:
    """Returns the app of the HTTP port."""
    routes = [
        *_probe_routes(is_ready, core),
        Route("/version", _version),
        # The rest go through the core, and so need a key if keys are set.
        *CompletionRoutes(core).routes(),
        *ResponsesRoutes(core).routes(),
        *MessagesRoutes(core).routes(),
        *PoolingRoutes(core).routes(),
        *ModelRoutes(core).routes(),
        *TokenizeRoutes(core, settings.enable_tokenizer_info_endpoint).routes(),
        *connect_routes(core),
    ]
    # CORS comes first, so that an allowed page can read why the origin check refused its Host.
    origins = AllowedOrigins(settings)
    checks = [Middleware(CorsPolicy, origins)]
    if not asks_for_keys(settings):
        checks.append(Middleware(OriginCheck, settings, origins))
    return _make_app(routes, checks)


def probe_app(is_ready: Callable[[], bool], core: Core) -> Starlette:
    """Returns the app of the probe port, which has only the health checks and the metrics."""
    return _make_app(_probe_routes(is_ready, core), checks=())


def _make_app(routes: Sequence[Route], checks: Sequence[Middleware]) -> Starlette:
    # The checks must see the same path as the routing does, so the slashes are dropped before them.
    app = Starlette(
        routes=routes,
        middleware=[Middleware(ExtraSlashes, routes), *checks],
        exception_handlers={404: refuse_path, 405: refuse_path},
    )
    app.router.redirect_slashes = False
    return app


def _probe_routes(is_ready: Callable[[], bool], core: Core) -> list[Route]:
    async def readiness(request: HttpRequest) -> PlainTextResponse:
        if is_ready():
            return PlainTextResponse("ready\n")
        return PlainTextResponse("not ready\n", 503)

    async def liveness(request: HttpRequest) -> PlainTextResponse:
        return PlainTextResponse("alive\n")

    async def metrics(request: HttpRequest) -> Response:
        if not core.access_control.may_read_metrics(request.headers.get("authorization", "")):
            advice = "the metrics need metrics_key; send 'authorization: Bearer KEY'\n"
            return PlainTextResponse(advice, 401, {"www-authenticate": "Bearer"})
        text = await core.siblings.render_all() if core.siblings else core.reporter.metrics.render()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return [
        Route("/health", readiness),
        Route("/health/live", liveness),
        Route("/metrics", metrics),
    ]


async def _version(request: HttpRequest) -> JSONResponse:
    return JSONResponse({"version": version("nanoserve")})
