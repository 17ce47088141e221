"""How a model writes reasoning and tool calls into its answer to a chat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from nanoserve.common.api.chat import Json

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object of a name and arguments, perhaps between two markers."""

    arguments_key: str
    opening: str = ""  # without one, calls are recognised only at the start of the answer
    closing: str = ""


HERMES = CallFormat("arguments", "<tool_call>", "</tool_call>")
CALL_FORMATS = {"hermes": HERMES, "llama3": CallFormat("parameters")}
MARKERS = THINK, END_THINK, HERMES.opening, HERMES.closing


@dataclass(frozen=True)
class AnswerFormat:
    """What may be in the answer to one request, beside plain text."""

    # "begun": the prompt ends inside the reasoning.
    reasoning: Literal["none", "possible", "begun"] = "none"
    tools: Sequence[Json] = ()
    calls: CallFormat = HERMES
    must_call: bool = False
    is_single_call: bool = False


def call_format_of(template: str) -> CallFormat | None:
    if "<function=" in template:  # Qwen3-Coder puts XML between Hermes' markers
        return None
    if HERMES.opening in template:
        return HERMES
    return CALL_FORMATS["llama3"] if '"parameters": ' in template else None
