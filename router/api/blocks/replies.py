"""Runs a request, and cuts its answer into blocks that open, grow and close one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from nanoserve.common.api.completion import Completion, ToolCall
from nanoserve.common.api.request import Request
from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.http_call import Body, FinalBody, HttpCall, LargeBody
from nanoserve.router.core import Caller, Core
from nanoserve.router.text.request_state import RequestState

BlockKind = Literal["reasoning", "text", "tool_call"]

# A reply's first and last events may repeat the request's tools and instructions.
_LARGE_REQUEST_BYTES = 1 << 20


@dataclass
class AnswerBlock:
    """A run of reasoning, a run of text, or one tool call."""

    index: int  # its place among the answer's blocks
    kind: BlockKind
    call_id: str = ""
    tool_name: str = ""
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a tool call, this is the JSON of its arguments."""
        return "".join(self.deltas)


class BlockReply(ABC):
    """The reply to one request. A subclass writes the events and the body of its own API."""

    def __init__(self, state: RequestState, model: str) -> None:
        self._state = state
        self._model = model
        self._blocks: list[AnswerBlock] = []  # only the last one can be open
        self._has_started = False
        self._last_piece: Completion | None = None  # set once the answer has ended

    def events(self, piece: Completion) -> list[Body]:
        """Takes the answer's next piece, and returns the events that a stream sends for it."""
        events: list[Body] = []
        if not self._has_started:
            self._has_started = True
            events += self._start_events()

        # A piece may hold many tokens. The rest of the open call came before all else in it.
        for call in piece.tool_calls:
            if not call.id:
                events += self._extend(call.arguments)
        events += self._add_text("reasoning", piece.reasoning)
        events += self._add_text("text", piece.text)
        for call in piece.tool_calls:
            if call.id:
                events += self._add_call(call)

        if piece.finish_reason and not piece.error:
            if not self._blocks:  # clients read the first block without looking
                events += self._open("text")
            self._last_piece = piece
            events += self._close_events(self._blocks[-1])
            events += self._end_events()
        return events

    def _add_text(self, kind: BlockKind, text: str) -> Iterator[Body]:
        if not text:
            return
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(kind)
        yield from self._extend(text)

    def _add_call(self, call: ToolCall) -> Iterator[Body]:
        yield from self._open("tool_call", call.id, call.name)
        yield from self._extend(call.arguments)

    def _open(self, kind: BlockKind, call_id: str = "", tool_name: str = "") -> Iterator[Body]:
        if self._blocks:
            yield from self._close_events(self._blocks[-1])
        self._blocks.append(AnswerBlock(len(self._blocks), kind, call_id, tool_name))
        yield from self._open_events(self._blocks[-1])

    def _extend(self, delta: str) -> Iterator[Body]:
        if delta:
            self._blocks[-1].deltas.append(delta)
            yield from self._delta_events(self._blocks[-1], delta)

    @abstractmethod
    def error_events(self, error: NanoserveError) -> list[Body]:
        """Returns the last events of a stream that has failed."""

    @abstractmethod
    def body(self) -> Body:
        """Returns the answer so far. At its end, that is the reply to a call without a stream."""

    @abstractmethod
    def _start_events(self) -> Iterator[Body]: ...

    @abstractmethod
    def _open_events(self, block: AnswerBlock) -> Iterator[Body]: ...

    @abstractmethod
    def _delta_events(self, block: AnswerBlock, delta: str) -> Iterator[Body]: ...

    @abstractmethod
    def _close_events(self, block: AnswerBlock) -> Iterator[Body]: ...

    @abstractmethod
    def _end_events(self) -> Iterator[Body]: ...


async def answer_in_blocks(
    core: Core,
    http_call: HttpCall,
    caller: Caller,
    request: Request,
    make_reply: Callable[[RequestState, str], BlockReply],
    is_streamed: bool,
) -> FinalBody:
    """Runs the request, and sends its events or else returns its whole reply."""
    caller.record.request_id = request.request_id
    call = await core.prepare([request], http_call.num_bytes, caller)
    reply = make_reply(call.requests[0], request.model or call.model.name)

    is_large = http_call.num_bytes > _LARGE_REQUEST_BYTES
    if not is_streamed:
        [answer] = await core.complete(call)
        reply.events(answer)
        return LargeBody(reply.body(), http_call.num_bytes) if is_large else reply.body()

    http_call.error_events = reply.error_events
    is_first = True
    async with aclosing(core.stream(call, caller)) as pieces:
        async for _, piece in pieces:
            is_outermost = is_first or piece.finish_reason is not None
            await http_call.send_events(reply.events(piece), is_large and is_outermost)
            is_first = False
    return None
