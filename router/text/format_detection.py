"""Finds out from a chat template how the model writes reasoning and tool calls."""

from collections.abc import Sequence

from nanoserve.common.api.chat import Chat
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.answer_format import (
    END_THINK,
    THINK,
    TOOL_CALL_FORMATS,
    AnswerFormat,
    ReasoningMode,
    detect_tool_call_format,
)
from nanoserve.router.text.chat_template import ChatTemplate
from nanoserve.router.text.tokenizer import Tokenizer

# This many tokens at the end of a prompt are searched for a reasoning marker.
_NUM_TAIL_TOKENS = 8


class ModelFormats:
    """The formats in which one model writes reasoning and tool calls."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, tool_format: str) -> None:
        detected_format = detect_tool_call_format(template.tool_source or "")
        self._call_format = TOOL_CALL_FORMATS.get(tool_format, detected_format)
        self._can_reason = END_THINK in tokenizer.added_ids and THINK in (template.source or "")
        self._tokenizer = tokenizer

    def answer_format(self, chat: Chat, prompt_token_ids: Sequence[int]) -> AnswerFormat:
        reasoning = self._reasoning_mode(prompt_token_ids)
        tools = chat.callable_tools
        if not tools:
            return AnswerFormat(reasoning)
        if self._call_format is None:
            message = "cannot tell how this model writes tool calls; the server needs tool_format"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message)
        return AnswerFormat(
            reasoning,
            tools,
            self._call_format,
            must_call=chat.tool_choice != "auto",
            is_single_call=chat.tool_name is not None or not chat.parallel_tool_calls,
        )

    def _reasoning_mode(self, prompt_token_ids: Sequence[int]) -> ReasoningMode:
        if not self._can_reason:
            return "none"
        tail = self._tokenizer.decode(prompt_token_ids[-_NUM_TAIL_TOKENS:]).rstrip()
        if tail.endswith(END_THINK):  # this is how a template turns reasoning off
            return "none"
        return "begun" if tail.endswith(THINK) else "possible"
