"""Formats an answer as a response object, and as the events that build one."""

import itertools
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.blocks.replies import AnswerBlock, BlockReply
from nanoserve.router.api.http_call import Body
from nanoserve.router.api.openai.errors import error_body
from nanoserve.router.api.responses.items import REASONING_ID_PREFIX
from nanoserve.router.api.responses.requests import ResponsesCall
from nanoserve.router.api.responses.tools import custom_input
from nanoserve.router.text.request_state import RequestState


class _PartForm(NamedTuple):
    """The names under which an item holds its one part of text, and streams it."""

    type: str
    list_key: str  # the item's list of parts
    part_event: str
    text_event: str


_TEXT = _PartForm("output_text", "content", "content_part", "output_text")
_REASONING = _PartForm("reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _PartForm("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")
_ID_PREFIXES = {"reasoning": REASONING_ID_PREFIX, "text": "msg_", "tool_call": "fc_"}


class ResponsesReply(BlockReply):
    """The reply to one Responses call. Each block of the answer is an output item."""

    def __init__(self, call: ResponsesCall, state: RequestState, model: str) -> None:
        super().__init__(state, model)
        self._call = call
        self._created_at = int(time.time())
        self._item_id_stem = uuid.uuid4().hex
        self._sequence_numbers = itertools.count()
        self._closed_items: list[Body] = []

    def body(self) -> Body:
        state = self._state
        status = self._status()
        return {
            "id": state.request_id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut() else None,
            "output": list(self._closed_items),
            "usage": self._usage() if self._last_piece else None,
            "temperature": state.params.temperature,
            "top_p": state.params.top_p,
            "store": False,
            "previous_response_id": None,
            **self._call.echoed_fields,
            "seed": state.sampling.seed,
            "system_fingerprint": state.fingerprint,
        }

    def error_events(self, error: NanoserveError) -> list[Body]:
        """OpenAI's SDKs raise on the first event, and Codex CLI reads the second."""
        status = error.reason.http_status
        details = {"code": error.reason, "message": error.message, "param": error.field}
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(status, "server_error")
        failure = {"status": "failed", "error": {"code": code, "message": error.message}}
        return [
            self._event("error", **details, **error_body(error, status)),
            self._event("response.failed", response=self.body() | failure),
        ]

    def _start_events(self) -> Iterator[Body]:
        yield self._event("response.created", response=self.body())
        yield self._event("response.in_progress", response=self.body())

    def _open_events(self, block: AnswerBlock) -> Iterator[Body]:
        item = self._item(block, "in_progress")
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "tool_call":
            name = self._part_form(block).part_event
            yield self._block_event(f"{name}.added", block, part=self._part(block))

    def _delta_events(self, block: AnswerBlock, delta: str) -> Iterator[Body]:
        if block.kind != "tool_call":
            yield self._text_event("delta", block, delta=delta)
        elif not self._is_custom(block):  # a custom tool's input is known once its JSON is whole
            yield self._block_event("function_call_arguments.delta", block, delta=delta)

    def _close_events(self, block: AnswerBlock) -> Iterator[Body]:
        item = self._item(block, "incomplete" if self._is_cut() else "completed")
        self._closed_items.append(item)
        if block.kind != "tool_call":
            name = self._part_form(block).part_event
            yield self._text_event("done", block, text=block.text)
            yield self._block_event(f"{name}.done", block, part=self._part(block))
        elif self._is_custom(block):
            yield self._block_event("custom_tool_call_input.delta", block, delta=item["input"])
            yield self._block_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            whole_call = {"name": item["name"], "arguments": block.text}
            yield self._block_event("function_call_arguments.done", block, **whole_call)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _end_events(self) -> Iterator[Body]:
        yield self._event(f"response.{self._status()}", response=self.body())

    def _item(self, block: AnswerBlock, status: str) -> Body:
        item: Body = {"id": self._item_id(block), "status": status}
        if block.kind == "tool_call":
            return item | self._call_fields(block)
        if block.kind == "text":
            item |= {"type": "message", "role": "assistant"}
        else:
            item |= {"type": "reasoning", "summary": []}
        # An item starts without its part, which has an event of its own.
        parts = [] if status == "in_progress" else [self._part(block)]
        return item | {self._part_form(block).list_key: parts}

    def _call_fields(self, block: AnswerBlock) -> Body:
        tool = self._call.toolbox.identities[block.tool_name]
        fields = {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            fields["namespace"] = tool.namespace
        if tool.is_custom:
            return fields | {"type": "custom_tool_call", "input": custom_input(block.text)}
        return fields | {"type": "function_call", "arguments": block.text}

    def _part(self, block: AnswerBlock) -> Body:
        part: Body = {"type": self._part_form(block).type, "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": []}
        return part

    def _part_form(self, block: AnswerBlock) -> _PartForm:
        if block.kind == "text":
            return _TEXT
        return _SUMMARY if self._call.wants_summary else _REASONING

    def _text_event(self, stage: str, block: AnswerBlock, **fields: Any) -> Body:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{self._part_form(block).text_event}.{stage}", block, **fields)

    def _block_event(self, event_name: str, block: AnswerBlock, **fields: Any) -> Body:
        place: Body = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "tool_call":
            place[f"{self._part_form(block).list_key}_index"] = 0
        return self._event(f"response.{event_name}", **place, **fields)

    def _event(self, event_type: str, **fields: Any) -> Body:
        return {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}{self._item_id_stem}{block.index}"

    def _is_custom(self, block: AnswerBlock) -> bool:
        return self._call.toolbox.identities[block.tool_name].is_custom

    def _is_cut(self) -> bool:
        return self._last_piece is not None and self._last_piece.finish_reason == "length"

    def _status(self) -> str:
        if self._last_piece is None:
            return "in_progress"
        return "incomplete" if self._is_cut() else "completed"

    def _usage(self) -> Body:
        usage = self._state.usage
        [choice] = self._state.choices
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.num_reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
