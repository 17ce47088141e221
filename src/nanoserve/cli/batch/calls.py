"""Answers one line of a batch as the HTTP API would, and makes sure that no model changes."""

import asyncio
import logging
import random
import struct
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from nanoserve.cli.batch.plan import EarlierResult
from nanoserve.cli.batch.source import BatchLine
from nanoserve.client import AsyncClient
from nanoserve.common.api import checks
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.pooling import embedding_request_to_proto
from nanoserve.common.api.request import Request
from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.openai.replies import Body, Reply
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.api.pooling_routes import (
    embedding_item,
    parse_embedding_call,
    pooling_reply_fields,
)

Result = TypeVar("Result")

_CHAT_URL = "/v1/chat/completions"
_COMPLETION_URL = "/v1/completions"
_EMBEDDING_URL = "/v1/embeddings"
_MAX_JITTER_SECONDS = 30

log = logging.getLogger("nanoserve")


class BatchCaller:
    """Calls the server over gRPC, and builds the body that its HTTP API would return."""

    def __init__(self, client: AsyncClient, priority: int) -> None:
        self._client = client
        self._default_priority = priority
        self._base_model = ""  # the server's default
        self._base_adapters: set[str] = set()
        self._fingerprints: dict[str, str] = {}  # by the name of a model or of an adapter
        self._has_waited = False
        self._handlers: dict[str, Callable[[Any, str], Awaitable[Body]]] = {
            _CHAT_URL: partial(self._complete, is_chat=True),
            _COMPLETION_URL: partial(self._complete, is_chat=False),
            _EMBEDDING_URL: self._embed,
        }

    async def connect(self) -> None:
        info = await self._retry_while_busy(self._client.model_info)
        self._base_model = info.model
        self._base_adapters = set(info.adapters)
        self._fingerprints[info.model] = info.fingerprint

    async def check_same_model(self, result: EarlierResult) -> None:
        """Rejects a result that another model wrote."""
        name = result.model
        await self._learn_fingerprint(name)
        current = self._fingerprints.get(name)
        base_fingerprint = self._fingerprints[self._base_model]
        if not result.fingerprint:
            # The first release wrote no fingerprints, so only the name can be compared.
            is_same = current is not None
        elif current:
            is_same = result.fingerprint == current
        else:
            # This is the same model under another name, or an adapter that has been removed.
            is_same = without_adapter(result.fingerprint) == base_fingerprint
        if is_same:
            return
        theirs = f"{quote(name)} {quote(result.fingerprint)}" if result.fingerprint else quote(name)
        ours = (
            f"{quote(name if current else self._base_model)} {quote(current or base_fingerprint)}"
        )
        problem = f"is from another model: {theirs}, and not {ours}"
        raise result.address.file.line_error(result.number, problem)

    async def reply(self, line: BatchLine) -> Body:
        """A line is in OpenAI's batch format, with a `url` and a `body`, or is a plain body."""
        request = line.request
        if "url" not in request and "body" not in request:
            url = _CHAT_URL if "messages" in request else _COMPLETION_URL
            return await self._handlers[url](request, line.id)
        given = checks.mapping("the line", request, ("method", "url", "body"))
        if given.get("method", "POST") != "POST":
            checks.refuse("method", "POST", given["method"])
        if given.get("url") not in list(self._handlers):
            checks.refuse("url", " or ".join(self._handlers), given.get("url"))
        return await self._handlers[given["url"]](given.get("body", {}), line.id)

    async def _complete(self, body: Any, line_id: str, is_chat: bool) -> Body:
        call = parse_call(body, is_chat, self._default_priority)
        if call.is_streamed:
            checks.refuse("stream", "false in a batch", True)
        call = replace(call, id=body.get("request_id") or line_id)
        answers = []
        echoed_prompts = []
        for request in call.requests:
            answers.append(await self._retry_while_busy(partial(self._generate, request)))
            if call.echoes:
                text = await self._retry_while_busy(partial(self._prompt_text, request))
                echoed_prompts.append(text)
        model = call.requests[-1].model or self._base_model
        return Reply(call, model, echoed_prompts).whole(answers)

    async def _generate(self, request: Request) -> Completion:
        name = request.model or self._base_model
        base_name = self._base_model if name in self._base_adapters else name
        answer = await self._client.generate(
            request.prompt,
            request.sampling,
            model=request.model,
            request_id=request.request_id,
            priority=request.priority,
            first_token_target_ms=request.first_token_target_ms,
            cache_salt=request.cache_salt,
            fingerprint=without_adapter(self._fingerprints.get(base_name, "")),
        )
        # The server has checked a base model that was known. The rest is checked here.
        self._check_unchanged(name, answer.fingerprint)
        return answer

    async def _prompt_text(self, request: Request) -> str:
        prompt: Any = request.prompt
        if isinstance(prompt, str):
            return prompt
        return await self._client.detokenize(prompt, request.model)

    async def _embed(self, body: Any, line_id: str) -> Body:
        request, is_base64 = parse_embedding_call(body)
        if request.max_input_tokens is not None:  # gRPC has no such field
            checks.refuse("truncate_prompt_tokens", "-1 in a batch", request.max_input_tokens)
        message = embedding_request_to_proto(request)
        message.request_id = request.request_id or line_id
        if body.get("priority") is None:
            message.priority = self._default_priority
        # The client's `embed` would leave out the usage and the fingerprint.
        response = await self._retry_while_busy(partial(self._client._call, "Embed", message))
        self._check_unchanged(response.model, response.fingerprint)
        fields = pooling_reply_fields(
            response.request_id, response.model, response.fingerprint, response.usage.prompt_tokens
        )
        rows = [struct.pack(f"<{len(each.values)}f", *each.values) for each in response.embeddings]
        items = [embedding_item(index, row, is_base64) for index, row in enumerate(rows)]
        return fields | {"data": items}

    def _check_unchanged(self, name: str, fingerprint: str) -> None:
        expected = self._fingerprints.setdefault(name, fingerprint)
        if fingerprint != expected:
            kind = "model" if without_adapter(expected) == expected else "adapter"
            message = f"the {kind} {quote(name)} has changed during the run"
            raise NanoserveError(Reason.MODEL_CHANGED, message)

    async def _learn_fingerprint(self, name: str) -> None:
        """Does nothing for a name that the server does not serve."""
        try:
            info = await self._retry_while_busy(partial(self._client.model_info, name))
            self._fingerprints.setdefault(name, info.fingerprint)
        except NanoserveError as error:
            if error.reason is not Reason.UNKNOWN_MODEL:
                raise

    async def _retry_while_busy(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Many lines get the same `retry_after`, so each adds a jitter that grows every time."""
        max_jitter = 1.0
        while True:
            try:
                return await attempt()
            except NanoserveError as error:
                if error.retry_after is None:
                    raise
                if not self._has_waited:
                    self._has_waited = True
                    log.info("some requests have to wait: %s", error)
                await asyncio.sleep(error.retry_after + random.uniform(0, max_jitter))
                max_jitter = min(2 * max_jitter, _MAX_JITTER_SECONDS)
