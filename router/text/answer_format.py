"""Describes how a model writes reasoning and tool calls into its answer to a chat.

The chat template detects the format, the grammar enforces it, and the answer parser reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nanoserve.common.api.chat import Json

THINK = "<think>"
END_THINK = "</think>"

# "possible": the answer may open with THINK. "begun": the prompt has already opened it.
ReasoningMode = Literal["none", "possible", "begun"]


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes a call: as JSON with a name and arguments, perhaps between two markers."""

    arguments_key: str
    opening: str = ""  # without this marker, calls are recognized only at the start of the answer
    closing: str = ""


HERMES = ToolCallFormat("arguments", "<tool_call>", "</tool_call>")
LLAMA3 = ToolCallFormat("parameters")
TOOL_CALL_FORMATS = {"hermes": HERMES, "llama3": LLAMA3}

# The parser must see these as text, even where the tokenizer has them as control tokens.
MARKERS = THINK, END_THINK, HERMES.opening, HERMES.closing


@dataclass(frozen=True)
class AnswerFormat:
    """What the answer to one request may hold beside plain text. The default is nothing."""

    reasoning: ReasoningMode = "none"
    tools: Sequence[Json] = ()
    call_format: ToolCallFormat = HERMES
    must_call: bool = False
    is_single_call: bool = False


def detect_tool_call_format(template_source: str) -> ToolCallFormat | None:
    """Returns None if the template shows no format that we can parse."""
    if "<function=" in template_source:  # Qwen3-Coder puts XML between Hermes' markers
        return None
    if HERMES.opening in template_source:
        return HERMES
    if '"parameters": ' in template_source:
        return LLAMA3
    return None
