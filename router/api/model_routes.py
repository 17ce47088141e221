"""The routes that list and describe the served models, for OpenAI's and Anthropic's clients."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.dialects import dialect_of
from nanoserve.router.api.http_call import Body, Endpoint, HttpCall, HttpHandler
from nanoserve.router.cluster.deployments import Deployment
from nanoserve.router.core import Caller, Core


@dataclass(frozen=True)
class _SharedEndpoint:
    """An endpoint that writes its errors in the dialect of whoever calls it."""

    core: Core
    handler: HttpHandler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint = Endpoint(self.core, "model_info", self.handler, dialect_of(scope))
        await endpoint(scope, receive, send)


class ModelRoutes:
    """Answers GET /v1/models and GET /v1/models/NAME. A reply has the fields of both APIs."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._start_time = int(time.time())

    def routes(self) -> list[Route]:
        def route(path: str, handler: HttpHandler) -> Route:
            return Route(path, _SharedEndpoint(self._core, handler), methods=["GET"])

        return [
            route("/v1/models", self._list_models),
            route("/v1/models/{name:path}", self._get_model),
        ]

    async def _list_models(self, http_call: HttpCall, caller: Caller) -> Body:
        """A model that is down is listed too, so that the list does not change with an outage."""
        models = self._core.models
        if not models.has_started:  # Scripts wait for a server by asking for this list.
            raise NanoserveError(Reason.UNAVAILABLE, "the scheduler or its workers are not ready")
        entries = [
            self._describe_model(model, name)
            for model in models
            for name in caller.models.names_of(model)
        ]
        return {"object": "list", "data": entries, "has_more": False}

    async def _get_model(self, http_call: HttpCall, caller: Caller) -> Body:
        name = http_call.request.path_params["name"]
        try:
            model = caller.models.find(name)
        except NanoserveError:
            # A model that is named by its folder may end in a slash, so that was tried first.
            name = name.removesuffix("/")
            model = caller.models.find(name)
        return self._describe_model(model, name or model.name)

    def _describe_model(self, model: Deployment, name: str) -> Body:
        current = model.versions.current  # None until one of its replicas has been ready
        max_seq_len = current.capabilities.max_seq_len if current else None
        return {
            "id": name,
            "parent": None if name in model.names else model.name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "nanoserve",
            "task": model.task if current else None,
            "max_model_len": max_seq_len,
            # These are Anthropic's.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._start_time, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": max_seq_len,
        }
