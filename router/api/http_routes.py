"""The HTTP routes: health, metrics, OpenAI's API, and vLLM's two for tokens."""

import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from nanoserve.common.api import checks
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.http_call import Endpoint, HttpCall
from nanoserve.router.api.openai.replies import Body, Reply, error_body, usage_body
from nanoserve.router.api.openai.requests import CHAT_FIELDS, Call, parse_call, parse_chat
from nanoserve.router.call_record import CallRecord
from nanoserve.router.core import Caller, Core
from nanoserve.router.text.request_state import Answer

Result = TypeVar("Result")


def http_app(is_ready: Callable[[], bool], core: Core, serves_api: bool) -> Starlette:

    async def ready(request: Request) -> PlainTextResponse:
        return PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)

    async def live(request: Request) -> PlainTextResponse:
        return PlainTextResponse("alive\n")

    async def metrics(request: Request) -> Response:
        return Response(core.observer.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    routes = [Route("/health", ready), Route("/health/live", live), Route("/metrics", metrics)]
    routes += _Api(core).routes() if serves_api else []
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})


async def _no_such_route(request: Request, error: Any) -> JSONResponse:
    message = f"there is no route for {request.method} {quote(request.scope['path'])}"
    body = error_body(NanoserveError(Reason.INVALID_FIELD, message))
    return JSONResponse(body, error.status_code, error.headers)


class _Api:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._start_time = int(time.time())

    def routes(self) -> list[Route]:
        table = [
            ("POST", "/v1/chat/completions", "generate", self._generate),
            ("POST", "/v1/completions", "generate", self._generate),
            ("GET", "/v1/models", "model_info", self._models),
            ("GET", "/v1/models/{name:path}", "model_info", self._model),
            ("POST", "/tokenize", "tokenize", self._tokenize),
            ("POST", "/detokenize", "detokenize", self._detokenize),
        ]
        return [
            Route(path, Endpoint(self._core, name, handle), methods=[verb])
            for verb, path, name, handle in table
        ]

    async def _generate(self, http_call: HttpCall, caller: Caller) -> Body | None:
        is_chat = http_call.request.scope["path"].endswith("/chat/completions")
        call, reply = await self._with_body(
            http_call, caller, lambda body: self._parse(body, is_chat, caller.record)
        )
        caller.record.request_id = call.id
        prepared = await self._core.prepare(call.requests, len(http_call.body), caller)
        answers = prepared.answers
        kept: list[list[Completion]] = [[] for _ in answers]
        async with aclosing(self._core.stream(prepared, caller)) as pieces:
            async for index, piece in pieces:
                if not call.is_streamed:
                    kept[index].append(piece)
                    continue
                for chunk in reply.chunks(index, piece):
                    if call.includes_usage or call.has_continuous_usage:
                        chunk["usage"] = _usage_so_far(call, answers)
                    await http_call.send_event(chunk)
        if not call.is_streamed:
            return reply.whole([join(each) for each in kept])
        return reply.usage_chunk([each.usage for each in answers]) if call.includes_usage else None

    def _parse(self, body: object, is_chat: bool, record: CallRecord) -> tuple[Call, Reply]:
        if isinstance(body, dict) and isinstance(given := body.get("request_id"), str):
            record.request_id = given  # for the log, even if the call is refused
        call = parse_call(body, is_chat)
        echoed = [request.prompt for request in call.requests if call.echoes]
        texts = [
            each if isinstance(each, str) else self._core.pipeline.decode(each) for each in echoed
        ]
        return call, Reply(call, call.requests[0].model or self._core.model_name, texts)

    async def _models(self, http_call: HttpCall, caller: Caller) -> Body:
        names = self._core.model_name, *self._core.pipeline.adapter_names
        return {"object": "list", "data": list(map(self._describe, names))}

    async def _model(self, http_call: HttpCall, caller: Caller) -> Body:
        return self._describe(
            self._core.pipeline.check_model(http_call.request.path_params["name"])
        )

    def _describe(self, name: str) -> Body:
        return {
            "id": name,
            "parent": None if name == self._core.model_name else self._core.model_name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "nanoserve",
            "max_model_len": self._core.dispatcher.model().engine.max_seq_len,
        }

    async def _tokenize(self, http_call: HttpCall, caller: Caller) -> Body:
        tokenizer, limit = (
            self._core.pipeline.tokenizer,
            self._core.dispatcher.model().engine.max_seq_len,
        )

        def tokenize(body: object) -> Body:
            is_chat = isinstance(body, dict) and body.get("messages") is not None
            own = CHAT_FIELDS if is_chat else ("prompt",)
            given = self._fields(body, "add_special_tokens", "return_token_strs", *own)
            adds = checks.flag("add_special_tokens", given.get("add_special_tokens", not is_chat))
            if is_chat and adds:
                checks.refuse("add_special_tokens", "false, since the template adds them", adds)
            if is_chat:
                tokens = self._core.pipeline.template.encode(parse_chat(given))
            else:
                tokens = tokenizer.encode(checks.text("prompt", given.get("prompt")), adds)
            reply: Body = {"count": len(tokens), "max_model_len": limit, "tokens": tokens}
            if checks.flag("return_token_strs", given.get("return_token_strs")):
                reply["token_strs"] = [
                    tokenizer.token_name(t).decode(errors="replace") for t in tokens
                ]
            return reply

        return await self._with_body(http_call, caller, tokenize)

    async def _detokenize(self, http_call: HttpCall, caller: Caller) -> Body:
        def detokenize(body: object) -> Body:
            if "tokens" not in (given := self._fields(body, "tokens")):
                checks.refuse("tokens", "a list of integers", None)
            return {"prompt": self._core.pipeline.decode(given["tokens"])}

        return await self._with_body(http_call, caller, detokenize)

    def _fields(self, body: object, *known: str) -> dict[str, Any]:
        given = checks.mapping("the request", body, ("model", *known))
        self._core.pipeline.check_model(given.get("model", ""))
        return given

    async def _with_body(
        self, http_call: HttpCall, caller: Caller, work: Callable[[object], Result]
    ) -> Result:
        body = http_call.body
        return await self._core.heavy_work.run(
            len(body), lambda: work(checks.parse_json("the body", body)), caller.tenant.name
        )


def _usage_so_far(call: Call, answers: list[Answer]) -> Body | None:
    return usage_body([each.usage for each in answers]) if call.has_continuous_usage else None
