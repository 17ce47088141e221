"""The routes of OpenAI's chat completions and completions."""

from contextlib import aclosing
from functools import partial
from typing import Any

from starlette.routing import Route

from nanoserve.router.api.http_call import Body, FinalBody, HttpCall, LargeBody, post_route
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.api.openai.replies import Reply, usage_body
from nanoserve.router.api.openai.requests import OpenAiCall, parse_call
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.core import Caller, Core
from nanoserve.router.text.pipeline import TextPipeline

# A call that is within the limits must not be refused for its reply, if its key has no others.
_MAX_CHARGED_BYTES = 64 << 20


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

    async def _generate(self, is_chat: bool, http_call: HttpCall, caller: Caller) -> FinalBody:
        parse = partial(_parse_body, is_chat, caller.record)
        parsed = await http_call.process_body(caller, parse)
        caller.record.request_id = parsed.id
        call = await self._core.prepare(
            parsed.requests, http_call.num_bytes, caller, repeats_prompt=not is_chat
        )
        prompt_texts = []
        if parsed.echoes:
            decode = partial(_prompt_texts, parsed, call.model.pipeline)
            text_threads = self._core.text_threads
            prompt_texts = await text_threads.run(http_call.num_bytes, decode, caller.tenant.name)
        model = parsed.requests[0].model or call.model.name
        reply = Reply(parsed, model, prompt_texts, is_lazy=True)

        if parsed.is_streamed:
            return await self._stream(parsed, call, reply, http_call, caller)
        answers = await self._core.complete(call)
        body = reply.whole(answers)
        is_small = len(answers) == 1 and not reply.is_large(0, answers[0])
        return body if is_small else LargeBody(body, _num_bytes_held(call, prompt_texts))

    async def _stream(
        self, parsed: OpenAiCall, call: ModelCall, reply: Reply, http_call: HttpCall, caller: Caller
    ) -> Body | None:
        usages = [request.usage for request in call.requests]
        async with aclosing(self._core.stream(call, caller)) as pieces:
            async for index, piece in pieces:
                is_large = reply.is_large(index, piece)
                if is_large:
                    write = partial(reply.chunks, index, piece)
                    chunks = await self._core.text_threads.write_reply(write, caller.tenant.name)
                else:
                    chunks = reply.chunks(index, piece)
                for chunk in chunks:
                    if parsed.has_continuous_usage:
                        usages[index] = call.requests[index].usage
                        chunk["usage"] = usage_body(usages)
                    elif parsed.includes_usage:
                        chunk["usage"] = None  # as OpenAI sends it on all but the last chunk
                await http_call.send_events(chunks, is_large)
        if parsed.includes_usage:
            return reply.usage_chunk([request.usage for request in call.requests])
        return None


def _parse_body(is_chat: bool, record: CallRecord, body: object) -> OpenAiCall:
    # The log gets the caller's id even if the rest of the body is refused.
    if isinstance(body, dict) and isinstance(body.get("request_id"), str):
        record.request_id = body["request_id"] or record.request_id
    return parse_call(body, is_chat, label=record.header_id)


def _prompt_texts(parsed: OpenAiCall, pipeline: TextPipeline) -> list[str]:
    """The pipeline must have checked the prompts' ids."""
    prompts: list[Any] = [request.prompt for request in parsed.requests]
    pipeline.check_text_size("prompt", [each for each in prompts if not isinstance(each, str)])
    return [each if isinstance(each, str) else pipeline.tokenizer.decode(each) for each in prompts]


def _num_bytes_held(call: ModelCall, prompt_texts: list[str]) -> int:
    """Estimates the memory of a finished call. A packed logprob takes 8 bytes, and a token 64."""
    num_bytes = sum(map(len, prompt_texts))
    for request in call.requests:
        usage = request.usage
        num_bytes += usage.prompt_tokens * 8 * (1 + (request.params.prompt_logprobs or 0))
        num_bytes += usage.completion_tokens * (64 + 8 * (request.params.logprobs or 0))
    return min(num_bytes, _MAX_CHARGED_BYTES)
