"""The routes that list and describe the served models."""

import time

from starlette.routing import Route

from nanoserve.router.api.http_call import Body, Endpoint, HttpCall, HttpHandler
from nanoserve.router.api.openai.errors import OPENAI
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
        names = [self._core.model_name, *self._core.pipeline.adapter_names]
        return {"object": "list", "data": [self._describe_model(name) for name in names]}

    async def _get_model(self, http_call: HttpCall, caller: Caller) -> Body:
        name = self._core.pipeline.check_model(http_call.request.path_params["name"])
        return self._describe_model(name)

    def _describe_model(self, name: str) -> Body:
        base_name = self._core.model_name
        return {
            "id": name,
            "parent": None if name == base_name else base_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "nanoserve",
            "max_model_len": self._max_seq_len(),
        }

    def _max_seq_len(self) -> int:
        return self._core.dispatcher.model_for_new_call().capabilities.max_seq_len
