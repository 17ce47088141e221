"""Parses the body of a Messages call into our own Request."""

import uuid
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_MESSAGES, Chat, Json
from nanoserve.common.api.request import Request
from nanoserve.common.api.sampling_params import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from nanoserve.router.api.anthropic.content import ConversationReader
from nanoserve.router.api.anthropic.tools import ToolCatalog
from nanoserve.router.api.blocks.fields import (
    SHARED_FIELDS,
    build_chat,
    build_request,
    named_items,
    template_arguments,
    text_field,
    type_of,
)
from nanoserve.router.api.blocks.history import ChatMessage

# These cannot change the answer.
_LABEL_FIELDS = "cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed"
MESSAGES_FIELDS = {
    *SHARED_FIELDS,
    *_LABEL_FIELDS,
    "context_management",
    "max_tokens",
    "messages",
    "output_config",
    "output_format",
    "stop_sequences",
    "system",
    "thinking",
    "tool_choice",
    "tools",
}
_THINKING_KEYS = "type", "budget_tokens", "display", "block_binding"
_DEFAULT_EFFORT = "high"  # Anthropic's
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}


@dataclass(frozen=True, kw_only=True)
class MessagesCall:
    """A parsed body: the request to run, and the options that shape the reply."""

    request: Request
    is_streamed: bool
    hides_thinking: bool  # a thinking block has only its signature
    eager_tool_names: set[str]  # their input is streamed as the model writes it


def parse_messages_call(body: object) -> MessagesCall:
    """The body of count_tokens is the same, so `max_tokens` is optional."""
    given = checks.mapping("the request", body, MESSAGES_FIELDS)
    thinking = checks.mapping("thinking", given.get("thinking", {}), _THINKING_KEYS)
    config = checks.mapping("output_config", given.get("output_config", {}), ("effort", "format"))
    tools = ToolCatalog(given.get("tools"))
    chat = _parse_chat(given, tools, thinking, config.get("effort"))
    stop_entries = named_items("stop_sequences", given.get("stop_sequences"), MAX_STOP_STRINGS)
    request = build_request(
        given,
        chat,
        default_id=f"msg_{uuid.uuid4().hex}",
        max_tokens=given.get("max_tokens"),
        stop=[checks.text(path, string, MAX_STOP_LENGTH) for path, string in stop_entries],
        **_parse_format(given, config),
    )
    return MessagesCall(
        # Anthropic's API requires max_tokens, so clients send a large one whatever the model.
        request=replace(request, clamps_max_tokens=True),
        is_streamed=checks.flag("stream", given.get("stream")),
        hides_thinking=thinking.get("display") == "omitted",
        eager_tool_names=tools.eager_names,
    )


def _parse_chat(given: Json, tools: ToolCatalog, thinking: Json, effort: str | None) -> Chat:
    reader = ConversationReader(tools)
    reader.read_system(given.get("system"))
    reader.read_messages(given.get("messages"))
    messages = reader.history.messages()
    _edit_context(given.get("context_management", {}), messages)
    if messages and messages[-1] == {"role": "assistant", "content": ""}:
        messages.pop()  # an empty prefill is no prefill

    tool_options = _parse_tool_choice(given.get("tool_choice", {"type": "auto"}), tools)
    return build_chat(
        messages,
        tools=tools.shown,
        template_arguments=template_arguments(given),
        continue_final_message=bool(messages) and _is_prefill(messages[-1]),
        reasoning_effort=_reasoning_effort(thinking, reader.effort or effort),
        **tool_options,
    )


def _is_prefill(last_message: Json) -> bool:
    return last_message["role"] == "assistant" and "tool_calls" not in last_message


def _parse_tool_choice(value: object, tools: ToolCatalog) -> dict[str, Any]:
    """Returns the fields of Chat for `tool_choice`."""
    kind = type_of("tool_choice", value, (*_TOOL_CHOICES, "tool"))
    given = checks.mapping("tool_choice", value, ("type", "name", "disable_parallel_tool_use"))
    choice: object = _TOOL_CHOICES.get(kind)
    if kind == "tool":
        name = text_field("tool_choice", given, "name")
        tools.show(name)
        choice = {"type": "function", "function": {"name": name}}
    is_single_call = checks.flag(
        "tool_choice.disable_parallel_tool_use", given.get("disable_parallel_tool_use")
    )
    return {"tool_choice": choice, "parallel_tool_calls": not is_single_call}


def _reasoning_effort(thinking: Json, effort: str | None) -> str | None:
    """Without `thinking` or an effort, the chat template's own default applies."""
    if not thinking:
        return effort
    if type_of("thinking", thinking, ("enabled", "adaptive", "disabled")) == "disabled":
        return "none"
    checks.integer("thinking.budget_tokens", thinking.get("budget_tokens"), 0, 2**31 - 1)
    return effort or _DEFAULT_EFFORT


def _parse_format(given: Json, config: Json) -> dict[str, Any]:
    """Returns the SamplingParams fields for the output's format, which has an older name too."""
    name, value = "output_config.format", config.get("format")
    if "output_format" in given:
        if value is not None:
            checks.refuse("output_format", f"unset beside {name}", given["output_format"])
        name, value = "output_format", given["output_format"]
    if value is None:
        return {}
    type_of(name, value, ("json_schema",))
    schema = checks.mapping(name, value, ("type", "schema")).get("schema")
    return {"json_schema": checks.json_object(f"{name}.schema", schema), "strict_schema": False}


def _edit_context(value: object, messages: list[ChatMessage]) -> None:
    """Applies `context_management`, of whose edits only the clearing of thinking is supported."""
    edits = checks.mapping("context_management", value, ("edits",)).get("edits")
    for path, edit in named_items("context_management.edits", edits, max_count=16):
        type_of(path, edit, ("clear_thinking_20251015",))
        _clear_thinking(messages, _num_kept_turns(f"{path}.keep", edit.get("keep")))


def _clear_thinking(messages: list[ChatMessage], num_kept_turns: int) -> None:
    """A turn is all that the assistant wrote between two user messages, over any tool calls."""
    turns = [
        [message for message in run if "reasoning_content" in message]
        for _, run in groupby(messages, lambda message: message["role"] == "user")
    ]
    thoughtful_turns = [turn for turn in turns if turn]
    for turn in thoughtful_turns[:-num_kept_turns]:
        for message in turn:
            del message["reasoning_content"]


def _num_kept_turns(path: str, keep: Any) -> int:
    if keep is None:
        return 1
    if keep == "all" or type_of(path, keep, ("all", "thinking_turns")) == "all":
        return MAX_MESSAGES
    return checks.integer(f"{path}.value", keep.get("value"), 1, 2**31 - 1) or 1
