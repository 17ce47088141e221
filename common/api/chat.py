"""A conversation and its tools, in OpenAI's format, validated and normalized."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.messages import check_messages
from nanoserve.common.api.tools import check_tool, read_allowed_tools, unwrap_function
from nanoserve.common.errors import NanoserveError, Reason

MAX_MESSAGES = 10_000
MAX_TOOLS = 256

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """A prompt that goes through the model's chat template.

    Empty values, text parts and the order of a tool's keys are kept, because templates show them.

    messages: each has a `role` and `content`, and perhaps `tool_calls` or a `tool_call_id`. The
        content is a string or a list of text parts, and may be None beside tool calls.
    tools: each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tool_choice: "auto", "none", "required", or {"type": "function", "function": {"name"}}.
        OpenAI's choice of the type "allowed_tools" becomes its mode and `allowed_tools`.
    allowed_tools: the names of the only tools that the answer may call. The model sees them all.
    parallel_tool_calls: False ends the answer after its first tool call.
    template_arguments: variables for the chat template, such as `enable_thinking`.
    drop_oldest_turns: truncate a chat that is too long, but keep its system messages.
    continue_final_message: the answer goes on from the last message's text, and starts no new turn.
    reasoning_effort: "none" turns reasoning off. Any other value, such as "high", turns it on.
    """

    messages: Sequence[Json]
    _: KW_ONLY
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    template_arguments: Json | None = None
    drop_oldest_turns: bool = False
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    allowed_tools: Sequence[str] | None = None

    def __post_init__(self) -> None:
        messages = checks.items("messages", self.messages, MAX_MESSAGES)
        if not messages:
            checks.refuse("messages", "a list of at least one message", self.messages)
        tools = checks.items("tools", self.tools, MAX_TOOLS)
        arguments = {} if self.template_arguments is None else self.template_arguments
        normalized = {
            "messages": check_messages(messages),
            "tools": [check_tool(f"tools[{i}]", each) for i, each in enumerate(tools)],
            "template_arguments": checks.json_object("template_arguments", arguments),
            "parallel_tool_calls": checks.flag("parallel_tool_calls", self.parallel_tool_calls),
            "drop_oldest_turns": checks.flag("drop_oldest_turns", self.drop_oldest_turns),
            "continue_final_message": checks.flag(
                "continue_final_message", self.continue_final_message
            ),
            "reasoning_effort": _check_reasoning_effort(self.reasoning_effort),
            **self._check_allowed_tools(),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)  # the dataclass is frozen

        if self.continue_final_message:
            self._check_continuation()
        tool_names = {tool["function"]["name"] for tool in self.tools}
        if len(tool_names) < len(self.tools):
            raise checks.invalid("tools", "tools has two of the same name")
        for name in self.allowed_tools or ():
            if name not in tool_names:
                checks.refuse("allowed_tools", "among the tools", name)
        must_call_a_tool = self.tool_choice not in ("auto", "none")
        if must_call_a_tool and not self.callable_tools:
            checks.refuse("tool_choice", "satisfiable by one of the tools", self.tool_choice)

    def _check_allowed_tools(self) -> dict[str, object]:
        """Returns `tool_choice` and `allowed_tools`, by name."""
        choice = self.tool_choice
        names = self.allowed_tools
        if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
            if names is not None:
                checks.refuse("allowed_tools", "unset when tool_choice has them", names)
            choice, names = read_allowed_tools(choice, MAX_TOOLS)
        if names is not None:
            listed = checks.items("allowed_tools", names, MAX_TOOLS)
            names = [checks.text("allowed_tools", name) for name in listed]
        return {"tool_choice": choice, "allowed_tools": names}

    def _check_continuation(self) -> None:
        if "tool_calls" in self.messages[-1]:
            problem = "continue_final_message cannot continue a message that has tool_calls"
            raise NanoserveError(Reason.INVALID_FIELD, problem, field="continue_final_message")
        if (self.template_arguments or {}).get("add_generation_prompt"):
            checks.refuse("add_generation_prompt", "false with continue_final_message", True)

    @property
    def tool_name(self) -> str | None:
        """The name of the one tool to call, if `tool_choice` names one."""
        if self.tool_choice in ("auto", "none", "required"):
            return None
        if isinstance(self.tool_choice, str):
            checks.refuse("tool_choice", "auto, none, required or a function", self.tool_choice)
        return str(unwrap_function("tool_choice", self.tool_choice)["name"])

    @property
    def callable_tools(self) -> list[Json]:
        """The `function` of each tool that the answer may call."""
        if self.tool_choice == "none":
            return []
        functions = [tool["function"] for tool in self.tools]
        if self.allowed_tools is not None:
            functions = [each for each in functions if each["name"] in self.allowed_tools]
        chosen_name = self.tool_name
        if chosen_name is None:
            return functions
        return [function for function in functions if function["name"] == chosen_name]


def text_of(message: Json) -> str:
    """Returns the content of a Chat's message as one string. Parts are joined by newlines."""
    content = message["content"] or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _check_reasoning_effort(value: object) -> str | None:
    """Each model has its own words for the levels, so any word is accepted."""
    if value is None:
        return None
    effort = checks.text("reasoning_effort", value)
    if not re.fullmatch(r"[\w-]{1,64}", effort):
        checks.refuse("reasoning_effort", "one word, such as 'none', 'low' or 'high'", effort)
    return effort
