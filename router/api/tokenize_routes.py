"""vLLM's routes that turn text into token ids and back, and that describe the tokenizer."""

from array import array
from typing import Any

from starlette.routing import Route

from nanoserve.common.api import checks
from nanoserve.router.api.http_call import (
    Body,
    Endpoint,
    HttpCall,
    LargeBody,
    post_route,
)
from nanoserve.router.api.large_json import LazyList
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.api.openai.requests import CHAT_FIELDS, parse_chat
from nanoserve.router.core import Caller, Core


class TokenizeRoutes:
    """Answers POST /tokenize, POST /detokenize and GET /tokenizer_info."""

    def __init__(self, core: Core, shows_info: bool) -> None:
        """/tokenizer_info shows every caller the chat template, so it needs `shows_info`."""
        self._core = core
        self._shows_info = shows_info

    def routes(self) -> list[Route]:
        routes = [
            post_route(self._core, "/tokenize", "tokenize", self._tokenize, OPENAI),
            post_route(self._core, "/detokenize", "detokenize", self._detokenize, OPENAI),
        ]
        if self._shows_info:
            info = Endpoint(self._core, "model_info", self._describe_tokenizer, OPENAI)
            routes.append(Route("/tokenizer_info", info, methods=["GET"]))
        return routes

    async def _tokenize(self, http_call: HttpCall, caller: Caller) -> LargeBody:
        def tokenize(body: object) -> LargeBody:
            is_chat = isinstance(body, dict) and body.get("messages") is not None
            prompt_fields = CHAT_FIELDS if is_chat else ("prompt",)
            given = self._fields(body, "add_special_tokens", "return_token_strs", *prompt_fields)
            model = caller.models.find(given.get("model")).versions.require_current()
            pipeline = model.pipeline
            max_seq_len = model.capabilities.max_seq_len
            add_special = checks.flag(
                "add_special_tokens", given.get("add_special_tokens", not is_chat)
            )
            prompt = parse_chat(given) if is_chat else checks.text("prompt", given.get("prompt"))
            token_ids = array("I", pipeline.encode(prompt, add_special))

            reply: Body = {"count": len(token_ids), "max_model_len": max_seq_len}
            reply["tokens"] = LazyList(token_ids)
            if checks.flag("return_token_strs", given.get("return_token_strs")):
                names = map(pipeline.tokenizer.token_name, token_ids)
                reply["token_strs"] = LazyList(name.decode(errors="replace") for name in names)
            return LargeBody(reply, len(token_ids) * token_ids.itemsize)

        return await http_call.process_body(caller, tokenize, may_be_slow=True)

    async def _detokenize(self, http_call: HttpCall, caller: Caller) -> LargeBody:
        def detokenize(body: object) -> LargeBody:
            given = self._fields(body, "tokens")
            if "tokens" not in given:
                checks.refuse("tokens", "a list of integers", None)
            pipeline = caller.models.find(given.get("model")).pipeline
            text = pipeline.decode(given["tokens"])
            return LargeBody({"prompt": text}, len(text))

        return await http_call.process_body(caller, detokenize, may_be_slow=True)

    async def _describe_tokenizer(self, http_call: HttpCall, caller: Caller) -> Body:
        """The reply's keys are those of tokenizer_config.json."""
        name = http_call.request.query_params.get("model", "")
        model = caller.models.find(name).versions.require_current()
        return {
            **model.pipeline.tokenizer.named_tokens,
            "chat_template": model.pipeline.template.source,
            "model_max_length": model.capabilities.max_seq_len,
        }

    def _fields(self, body: object, *known: str) -> dict[str, Any]:
        """Returns a body's fields. It may have only the known ones, and `model`."""
        return checks.mapping("the request", body, ("model", *known))
