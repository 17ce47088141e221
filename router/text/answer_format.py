"""Describes how a model writes reasoning and tool calls into its answer to one chat.

format_detection.py finds the format, grammar.py enforces it, and answer_parser.py reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nanoserve.common.api.chat import Json
from nanoserve.router.text.tool_formats import hermes
from nanoserve.router.text.tool_formats.reasoning import THINK, ReasoningFormat, ReasoningState
from nanoserve.router.text.tool_formats.tool_format import ToolFormat


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    """What the answer to one request may hold beside plain text. The default is nothing."""

    reasoning: ReasoningState = "none"
    reasoning_format: ReasoningFormat = THINK
    is_prefilled: bool = False  # the answer goes on from text that the caller gave
    tools: Sequence[Json] = ()
    tool_format: ToolFormat = hermes.CALLS
    must_call: bool = False
    has_forbidden_tools: bool = False  # the prompt shows more tools than those above
    is_single_call: bool = False
    # The markers that the answer may hold, and that the tokenizer has as tokens of their own.
    marker_ids: Mapping[str, int] = field(default_factory=dict)

    @property
    def is_plain_text(self) -> bool:
        return self.reasoning == "none" and not self.tools
