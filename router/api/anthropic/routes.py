"""The routes of Anthropic's Messages API."""

from functools import partial

from starlette.routing import Route

from nanoserve.router.api.anthropic.errors import ANTHROPIC
from nanoserve.router.api.anthropic.replies import MessagesReply
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.blocks.replies import answer_in_blocks
from nanoserve.router.api.http_call import Body, FinalBody, HttpCall, post_route
from nanoserve.router.core import Caller, Core


class MessagesRoutes:
    """Answers POST /v1/messages and POST /v1/messages/count_tokens."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def routes(self) -> list[Route]:
        return [
            post_route(self._core, "/v1/messages", "generate", self._generate, ANTHROPIC),
            post_route(self._core, "/v1/messages/count_tokens", "tokenize", self._count, ANTHROPIC),
        ]

    async def _generate(self, http_call: HttpCall, caller: Caller) -> FinalBody:
        call = await http_call.process_body(caller, parse_messages_call)
        make_reply = partial(MessagesReply, call)
        return await answer_in_blocks(
            self._core, http_call, caller, call.request, make_reply, call.is_streamed
        )

    async def _count(self, http_call: HttpCall, caller: Caller) -> Body:
        def count(body: object) -> Body:
            request = parse_messages_call(body).request
            pipeline = caller.models.find(request.model, "generate").pipeline
            return {"input_tokens": len(pipeline.encode(request.prompt))}

        return await http_call.process_body(caller, count, may_be_slow=True)
