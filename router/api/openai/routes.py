"""The routes of OpenAI's chat completions and completions."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from starlette.routing import Route

from nanoserve.common.api.completion import Completion, join
from nanoserve.router.api.http_call import Body, HttpCall, post_route
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.api.openai.replies import Reply, usage_body
from nanoserve.router.api.openai.requests import OpenAiCall, parse_call
from nanoserve.router.core import Caller, Core


class CompletionRoutes:
    """Answers POST /v1/chat/completions and POST /v1/completions."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def routes(self) -> list[Route]:
        chat = partial(self._generate, True)
        completion = partial(self._generate, False)
        return [
            post_route(self._core, "/v1/chat/completions", "generate", chat, OPENAI),
            post_route(self._core, "/v1/completions", "generate", completion, OPENAI),
        ]

    async def _generate(self, is_chat: bool, http_call: HttpCall, caller: Caller) -> Body | None:
        parse = partial(self._parse_generate_body, is_chat, caller)
        parsed, reply = await http_call.process_body(caller, parse)
        caller.record.request_id = parsed.id
        call = await self._core.prepare(
            parsed.requests, http_call.num_bytes, caller, repeats_prompt=not is_chat
        )

        async with aclosing(self._core.stream(call, caller)) as pieces:
            if not parsed.is_streamed:
                return reply.whole(await _join_by_request(pieces, len(call.requests)))
            async for request_index, piece in pieces:
                chunks = reply.chunks(request_index, piece)
                for chunk in chunks:
                    if parsed.has_continuous_usage:
                        chunk["usage"] = usage_body([request.usage for request in call.requests])
                    elif parsed.includes_usage:
                        chunk["usage"] = None  # as OpenAI sends it on all but the last chunk
                await http_call.send_events(chunks)
        if parsed.includes_usage:
            return reply.usage_chunk([request.usage for request in call.requests])
        return None

    def _parse_generate_body(
        self, is_chat: bool, caller: Caller, body: object
    ) -> tuple[OpenAiCall, Reply]:
        record = caller.record
        # The log gets the caller's id even if the rest of the body is refused.
        if isinstance(body, dict) and isinstance(body.get("request_id"), str):
            record.request_id = body["request_id"] or record.request_id
        parsed = parse_call(body, is_chat, label=record.header_id)
        name = parsed.requests[0].model
        prompt_texts = []
        if parsed.echoes:
            prompt_texts = [self._text_of(each.prompt, name, caller) for each in parsed.requests]
        model = name or caller.models.find("", "generate").name
        return parsed, Reply(parsed, model, prompt_texts)

    def _text_of(self, prompt: object, model: str, caller: Caller) -> str:
        if isinstance(prompt, str):
            return prompt
        return caller.models.find(model, "generate").pipeline.decode(prompt)


async def _join_by_request(
    pieces: AsyncIterator[tuple[int, Completion]], num_requests: int
) -> list[Completion]:
    """Waits for all the pieces, and returns each request's whole answer."""
    by_request: list[list[Completion]] = [[] for _ in range(num_requests)]
    async for request_index, piece in pieces:
        by_request[request_index].append(piece)
    return [join(own_pieces) for own_pieces in by_request]
