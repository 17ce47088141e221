"""A conversation and its tools, in OpenAI's format, validated and normalized."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, Reason

MAX_MESSAGES = 10_000
MAX_TOOLS = 256

_OPTIONAL_TEXT_KEYS = "name", "tool_call_id"
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # the first that is given counts
# Clients send these keys back as part of an earlier answer. They mean nothing to a model.
_IGNORED_KEYS = "annotations", "parsed", "parsed_arguments", "index"
_MESSAGE_KEYS = "role", "content", "tool_calls", *_OPTIONAL_TEXT_KEYS, *_REASONING_KEYS
# The content parts that are not text, as OpenAI, vLLM and transformers name them.
_MEDIA_TYPES = {
    **dict.fromkeys(["image_url", "input_image", "image", "image_embeds"], "an image"),
    **dict.fromkeys(["input_audio", "audio_url", "audio"], "audio"),
    **dict.fromkeys(["video_url", "video"], "a video"),
    **dict.fromkeys(["file", "input_file"], "a file"),
}

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """A prompt that goes through the model's chat template.

    Empty values, text parts and the order of a tool's keys are kept, because templates show them.

    messages: each has a `role` and `content`, and perhaps `tool_calls` or a `tool_call_id`. The
        content is a string or a list of text parts, and may be None beside tool calls.
    tools: each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tool_choice: "auto", "none", "required", or {"type": "function", "function": {"name"}}.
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

    def __post_init__(self) -> None:
        messages = checks.items("messages", self.messages, MAX_MESSAGES)
        if not messages:
            checks.refuse("messages", "a list of at least one message", self.messages)
        tools = checks.items("tools", self.tools, MAX_TOOLS)
        arguments = {} if self.template_arguments is None else self.template_arguments
        normalized = {
            "messages": [_check_message(f"messages[{i}]", each) for i, each in enumerate(messages)],
            "tools": [_check_tool(f"tools[{i}]", each) for i, each in enumerate(tools)],
            "template_arguments": checks.json_object("template_arguments", arguments),
            "parallel_tool_calls": checks.flag("parallel_tool_calls", self.parallel_tool_calls),
            "drop_oldest_turns": checks.flag("drop_oldest_turns", self.drop_oldest_turns),
            "continue_final_message": checks.flag(
                "continue_final_message", self.continue_final_message
            ),
            "reasoning_effort": _check_reasoning_effort(self.reasoning_effort),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)  # the dataclass is frozen

        if self.continue_final_message:
            self._check_continuation()
        must_call_a_tool = self.tool_choice not in ("auto", "none")
        if must_call_a_tool and not self.callable_tools:
            checks.refuse("tool_choice", "satisfiable by one of the tools", self.tool_choice)
        tool_names = {tool["function"]["name"] for tool in self.tools}
        if len(tool_names) < len(self.tools):
            raise NanoserveError(
                Reason.INVALID_FIELD, "tools has two of the same name", field="tools"
            )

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
        return str(_unwrap_function("tool_choice", self.tool_choice)["name"])

    @property
    def callable_tools(self) -> list[Json]:
        """The `function` of each tool that the answer may call."""
        if self.tool_choice == "none":
            return []
        functions = [tool["function"] for tool in self.tools]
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


# In the functions below, `name` is the value's path in the request, for error messages.


def _check_message(name: str, value: object) -> Json:
    given = checks.mapping(name, value, (*_MESSAGE_KEYS, *_IGNORED_KEYS))
    role = checks.text(f"{name}.role", given.get("role"))
    # Templates paste the role between control tokens, so it must not be able to contain one.
    if not re.fullmatch(r"[\w-]{1,64}", role):
        checks.refuse(f"{name}.role", "one word, such as 'user'", role)
    role = role.lower()
    calls = checks.items(f"{name}.tool_calls", given.get("tool_calls"), MAX_TOOLS)
    content: object = given.get("content")
    if role == "assistant" and content is None:
        content = None if calls else ""
    else:
        content = _check_content(f"{name}.content", content)

    message: dict[str, Any] = {"role": role, "content": content}
    for key in _OPTIONAL_TEXT_KEYS:
        if key in given:
            message[key] = checks.text(f"{name}.{key}", given[key])
    for key in _REASONING_KEYS:
        if key in given:
            message.setdefault("reasoning_content", checks.text(f"{name}.{key}", given[key]))
    if calls:
        message["tool_calls"] = [
            _check_tool_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(calls)
        ]
    return message


def _check_content(name: str, value: object) -> str | list[Json]:
    if not isinstance(value, list | tuple):
        return checks.text(name, value)
    parts: list[Json] = []
    for index, part in enumerate(value):
        if isinstance(part, Mapping):
            _refuse_media(f"{name}[{index}]", part)
        if not isinstance(part, Mapping) or part.get("type") != "text":
            checks.refuse(f"{name}[{index}]", "a part of the type 'text'", part)
        text = checks.text(f"{name}[{index}].text", part.get("text"))
        parts.append({"type": "text", "text": text})
    return parts or ""


def _refuse_media(name: str, part: Json) -> None:
    """The error does not quote the part, which may hold a file's content or a private URL."""
    for part_type, medium in _MEDIA_TYPES.items():
        # Some clients give no type, and only the key that is named after it.
        if part.get("type") == part_type or part.get(part_type) is not None:
            message = f"{name} is {medium} ({part_type!r}), and only text is supported"
            raise NanoserveError(Reason.INVALID_FIELD, message, field=name)


def _check_tool_call(name: str, value: Any) -> Json:
    function = _unwrap_function(
        name, value, inner_keys=("arguments", *_IGNORED_KEYS), outer_keys=("id", *_IGNORED_KEYS)
    )
    # Templates expect parsed arguments. But a model may have written invalid JSON in an earlier
    # turn, and such arguments stay text.
    arguments = function.get("arguments") or {}
    try:
        arguments = checks.json_object(f"{name}.function.arguments", arguments)
    except NanoserveError:
        if not isinstance(arguments, str):
            raise
        checks.text(f"{name}.function.arguments", arguments)
    # The name comes first whatever the client's order, because that is how the model wrote it.
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if value.get("id") is None:
        return call
    return {"id": checks.text(f"{name}.id", value["id"]), **call}


def _check_tool(name: str, value: Any) -> Json:
    function = _unwrap_function(name, value, inner_keys=("description", "parameters", "strict"))
    checks.text(f"{name}.function.description", function.get("description", ""))
    if "parameters" in function:
        schema = checks.json_object(f"{name}.function.parameters", function["parameters"])
        if schema.get("type", "object") != "object":
            checks.refuse(f"{name}.function.parameters.type", "'object'", schema["type"])
        function["parameters"] = schema
    if checks.flag(f"{name}.function.strict", function.pop("strict", None)):
        function["strict"] = True
    tool = {"type": "function", "function": function}
    keys = [key for key in value if key in tool] if "type" in value else tool
    return {key: tool[key] for key in keys}


def _unwrap_function(
    name: str, value: object, inner_keys: tuple[str, ...] = (), outer_keys: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Checks {"type": "function", "function": {"name": ...}}, and returns the inner mapping.

    `inner_keys` and `outer_keys` are the further keys that the two mappings may have.
    """
    if isinstance(value, Mapping) and value.get("type") not in ("function", None):
        checks.refuse(f"{name}.type", "'function'", value["type"])
    wrapper = checks.mapping(name, value, ("type", "function", *outer_keys))
    function = checks.mapping(f"{name}.function", wrapper.get("function"), ("name", *inner_keys))
    function_name = checks.text(f"{name}.function.name", function.get("name"))
    if not re.fullmatch(r"[\w.-]{1,128}", function_name, re.ASCII):
        checks.refuse(f"{name}.function.name", "up to 128 letters, digits and '_.-'", function_name)
    return function
