"""The HTTP routes: health, metrics, OpenAI's API, and vLLM's /tokenize and /detokenize."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from nanoserve.common.api import checks
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.http_call import Endpoint, HttpCall, HttpHandler
from nanoserve.router.api.openai.replies import Body, Reply, error_body, usage_body
from nanoserve.router.api.openai.requests import CHAT_FIELDS, OpenAiCall, parse_call, parse_chat
from nanoserve.router.call_record import CallRecord
from nanoserve.router.core import Caller, Core

Result = TypeVar("Result")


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
        routes += _ApiHandlers(core).routes()
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: HttpRequest, error: Any) -> JSONResponse:
    message = f"there is no route for {request.method} {quote(request.scope['path'])}"
    body = error_body(NanoserveError(Reason.INVALID_FIELD, message))
    return JSONResponse(body, error.status_code, error.headers)


class _ApiHandlers:
    """The handlers of the routes that go through the core, and so need a key if keys are set."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._start_time = int(time.time())

    def routes(self) -> list[Route]:
        def route(method: str, path: str, call_name: str, handler: HttpHandler) -> Route:
            return Route(path, Endpoint(self._core, call_name, handler), methods=[method])

        return [
            route("POST", "/v1/chat/completions", "generate", partial(self._generate, True)),
            route("POST", "/v1/completions", "generate", partial(self._generate, False)),
            route("GET", "/v1/models", "model_info", self._list_models),
            route("GET", "/v1/models/{name:path}", "model_info", self._get_model),
            route("POST", "/tokenize", "tokenize", self._tokenize),
            route("POST", "/detokenize", "detokenize", self._detokenize),
        ]

    async def _generate(self, is_chat: bool, http_call: HttpCall, caller: Caller) -> Body | None:
        parse = partial(self._parse_generate_body, is_chat, caller.record)
        parsed, reply = await self._process_body(http_call, caller, parse)
        caller.record.request_id = parsed.id
        call = await self._core.prepare(parsed.requests, len(http_call.body), caller)

        async with aclosing(self._core.stream(call, caller)) as pieces:
            if not parsed.is_streamed:
                return reply.whole(await _join_by_request(pieces, len(call.requests)))
            async for request_index, piece in pieces:
                for chunk in reply.chunks(request_index, piece):
                    if parsed.has_continuous_usage:
                        chunk["usage"] = usage_body([request.usage for request in call.requests])
                    elif parsed.includes_usage:
                        chunk["usage"] = None  # as OpenAI sends it on all but the last chunk
                    await http_call.send_event(chunk)
        if parsed.includes_usage:
            return reply.usage_chunk([request.usage for request in call.requests])
        return None

    def _parse_generate_body(
        self, is_chat: bool, record: CallRecord, body: object
    ) -> tuple[OpenAiCall, Reply]:
        # The log gets the caller's id even if the rest of the body is refused.
        if isinstance(body, dict) and isinstance(body.get("request_id"), str):
            record.request_id = body["request_id"]
        parsed = parse_call(body, is_chat)
        prompt_texts = []
        if parsed.echoes:
            prompt_texts = [self._text_of(request.prompt) for request in parsed.requests]
        model = parsed.requests[0].model or self._core.model_name
        return parsed, Reply(parsed, model, prompt_texts)

    def _text_of(self, prompt: object) -> str:
        return prompt if isinstance(prompt, str) else self._core.pipeline.decode(prompt)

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

    async def _tokenize(self, http_call: HttpCall, caller: Caller) -> Body:
        pipeline = self._core.pipeline
        max_seq_len = self._max_seq_len()

        def tokenize(body: object) -> Body:
            is_chat = isinstance(body, dict) and body.get("messages") is not None
            prompt_fields = CHAT_FIELDS if is_chat else ("prompt",)
            given = self._fields(body, "add_special_tokens", "return_token_strs", *prompt_fields)
            add_special = checks.flag(
                "add_special_tokens", given.get("add_special_tokens", not is_chat)
            )
            if is_chat:
                if add_special:
                    checks.refuse("add_special_tokens", "false, since the template adds them", True)
                token_ids = pipeline.template.encode(parse_chat(given))
            else:
                prompt = checks.text("prompt", given.get("prompt"))
                token_ids = pipeline.tokenizer.encode(prompt, add_special)

            reply = {"count": len(token_ids), "max_model_len": max_seq_len, "tokens": token_ids}
            if checks.flag("return_token_strs", given.get("return_token_strs")):
                names = map(pipeline.tokenizer.token_name, token_ids)
                reply["token_strs"] = [name.decode(errors="replace") for name in names]
            return reply

        return await self._process_body(http_call, caller, tokenize)

    async def _detokenize(self, http_call: HttpCall, caller: Caller) -> Body:
        def detokenize(body: object) -> Body:
            given = self._fields(body, "tokens")
            if "tokens" not in given:
                checks.refuse("tokens", "a list of integers", None)
            return {"prompt": self._core.pipeline.decode(given["tokens"])}

        return await self._process_body(http_call, caller, detokenize)

    def _fields(self, body: object, *known: str) -> dict[str, Any]:
        """Returns a body's fields. It may have only the known ones, and a `model` that we serve."""
        given = checks.mapping("the request", body, ("model", *known))
        self._core.pipeline.check_model(given.get("model", ""))
        return given

    async def _process_body(
        self, http_call: HttpCall, caller: Caller, process: Callable[[object], Result]
    ) -> Result:
        """Parses the body as JSON and calls `process` on it, on a thread if the body is large."""

        def parse_and_process() -> Result:
            return process(checks.parse_json("the body", http_call.body))

        num_bytes = len(http_call.body)
        return await self._core.text_threads.run(num_bytes, parse_and_process, caller.tenant.name)


async def _join_by_request(
    pieces: AsyncIterator[tuple[int, Completion]], num_requests: int
) -> list[Completion]:
    """Waits for all the pieces, and returns each request's whole answer."""
    by_request: list[list[Completion]] = [[] for _ in range(num_requests)]
    async for request_index, piece in pieces:
        by_request[request_index].append(piece)
    return [join(own_pieces) for own_pieces in by_request]
