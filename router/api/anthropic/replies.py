"""Formats an answer as Anthropic's message object, and as the events that build one."""

from collections.abc import Iterator

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.anthropic.errors import anthropic_error_body
from nanoserve.router.api.anthropic.requests import MessagesCall
from nanoserve.router.api.anthropic.signatures import make_signature
from nanoserve.router.api.blocks.replies import AnswerBlock, BlockReply
from nanoserve.router.api.http_call import Body
from nanoserve.router.api.large_json import to_json
from nanoserve.router.text.request_state import RequestState


class MessagesReply(BlockReply):
    """The reply to one Messages call. Each block of the answer is a content block."""

    def __init__(self, call: MessagesCall, state: RequestState, model: str) -> None:
        super().__init__(state, model)
        self._call = call

    def body(self) -> Body:
        return {
            "id": self._state.request_id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [self._content_block(block) for block in self._blocks],
            **self._stop_fields(),
            "usage": self._usage(),
            "seed": self._state.sampling.seed,
            "system_fingerprint": self._state.fingerprint,
        }

    def error_events(self, error: NanoserveError) -> list[Body]:
        return [anthropic_error_body(error, error.reason.http_status)]

    def _start_events(self) -> Iterator[Body]:
        yield {"type": "message_start", "message": self.body()}

    def _open_events(self, block: AnswerBlock) -> Iterator[Body]:
        content_block = self._content_block(block)
        if block.kind == "reasoning":
            content_block["signature"] = ""  # it comes in the block's last delta
        yield {"type": "content_block_start", "index": block.index, "content_block": content_block}

    def _delta_events(self, block: AnswerBlock, delta: str) -> Iterator[Body]:
        """A delta that is held back is sent empty, to tell the client that the stream is alive."""
        if block.kind == "text":
            yield _delta_event(block, type="text_delta", text=delta)
        elif block.kind == "tool_call":
            shown = "" if self._holds_input(block) else delta
            yield _delta_event(block, type="input_json_delta", partial_json=shown)
        else:
            shown = "" if self._call.hides_thinking else delta
            yield _delta_event(block, type="thinking_delta", thinking=shown)

    def _close_events(self, block: AnswerBlock) -> Iterator[Body]:
        if block.kind == "reasoning":
            signature = self._content_block(block)["signature"]
            yield _delta_event(block, type="signature_delta", signature=signature)
        elif self._holds_input(block):
            whole_input = to_json(_parse_arguments(block.text))
            yield _delta_event(block, type="input_json_delta", partial_json=whole_input)
        yield {"type": "content_block_stop", "index": block.index}

    def _end_events(self) -> Iterator[Body]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _holds_input(self, block: AnswerBlock) -> bool:
        """Whether this is a call whose input is sent only once it is whole.

        Anthropic's SDK raises on invalid JSON, and takes JSON that was cut off for a whole input.
        """
        return block.kind == "tool_call" and block.tool_name not in self._call.eager_tool_names

    def _content_block(self, block: AnswerBlock) -> Body:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "tool_call":
            call = {"type": "tool_use", "id": block.call_id, "name": block.tool_name}
            return call | {"input": _parse_arguments(block.text)}
        if self._call.hides_thinking:
            return {"type": "thinking", "thinking": "", "signature": make_signature(block.text)}
        return {"type": "thinking", "thinking": block.text, "signature": make_signature("")}

    def _stop_fields(self) -> Body:
        reason = self._stop_reason()
        piece = self._last_piece
        matched = piece.stop_reason if piece and reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": matched}

    def _stop_reason(self) -> str | None:
        piece = self._last_piece
        if piece is None:
            return None
        sampling = self._call.request.sampling
        if piece.finish_reason == "tool_calls":
            return "tool_use"
        if piece.finish_reason == "length":
            has_used_all = self._state.usage.completion_tokens == self._state.params.max_tokens
            return "max_tokens" if has_used_all else "model_context_window_exceeded"
        # A stop string of the model's own is an ordinary end.
        return "stop_sequence" if piece.stop_reason in list(sampling.stop or ()) else "end_turn"

    def _usage(self) -> Body:
        """Unlike OpenAI's, these `input_tokens` leave out the cached ones."""
        usage = self._state.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            # Some clients add the count in a stream's first event to that in its last.
            "output_tokens": usage.completion_tokens if self._last_piece else 0,
        }


def _delta_event(block: AnswerBlock, **delta: str) -> Body:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _parse_arguments(arguments: str) -> Body:
    """A call's input must be an object, even if the model was cut off or wrote invalid JSON.

    An empty one could make the client run the tool with its defaults, so the text is kept.
    """
    try:
        return checks.json_object("input", arguments or "{}")
    except NanoserveError:
        return {"invalid_json": arguments}
