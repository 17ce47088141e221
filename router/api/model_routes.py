"""The routes that list and describe the served models."""

import time

from starlette.routing import Route

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.http_call import Body, Endpoint, HttpCall, HttpHandler
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.cluster.deployments import Deployment
from nanoserve.router.core import Caller, Core


class ModelRoutes:
    """Answers GET /v1/models and GET /v1/models/NAME."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._start_time = int(time.time())

    def routes(self) -> list[Route]:
        def route(path: str, handler: HttpHandler) -> Route:
            return Route(path, Endpoint(self._core, "model_info", handler, OPENAI), methods=["GET"])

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
            for name in (model.name, *models.adapters_of(model))
        ]
        return {"object": "list", "data": entries}

    async def _get_model(self, http_call: HttpCall, caller: Caller) -> Body:
        name = http_call.request.path_params["name"]
        model = self._core.models.find(name)
        return self._describe_model(model, name or model.name)

    def _describe_model(self, model: Deployment, name: str) -> Body:
        current = model.versions.current  # None until one of its replicas has been ready
        return {
            "id": name,
            "parent": None if name == model.name else model.name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "nanoserve",
            "task": model.task if current else None,
            "max_model_len": current.capabilities.max_seq_len if current else None,
        }
