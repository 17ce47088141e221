"""The route of OpenAI's Responses API."""

from functools import partial

from starlette.routing import Route

from nanoserve.router.api.blocks.replies import answer_in_blocks
from nanoserve.router.api.http_call import Dialect, FinalBody, HttpCall, post_route
from nanoserve.router.api.openai.errors import error_body
from nanoserve.router.api.responses.replies import ResponsesReply
from nanoserve.router.api.responses.requests import parse_responses_call
from nanoserve.router.core import Caller, Core

_RESPONSES = Dialect(error_body=error_body, names_events=True)


class ResponsesRoutes:
    """Answers POST /v1/responses."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def routes(self) -> list[Route]:
        return [post_route(self._core, "/v1/responses", "generate", self._generate, _RESPONSES)]

    async def _generate(self, http_call: HttpCall, caller: Caller) -> FinalBody:
        call = await http_call.process_body(caller, parse_responses_call)
        make_reply = partial(ResponsesReply, call)
        return await answer_in_blocks(
            self._core, http_call, caller, call.request, make_reply, call.is_streamed
        )
