"""A conversation and its tools, in OpenAI's shapes, checked and made uniform."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, Reason

MAX_MESSAGES = 10_000
MAX_TOOLS = 256

_TEXTS = "name", "tool_call_id", "reasoning_content"
# Clients send these back with an answer of ours or of OpenAI's. They say nothing to a model.
_ECHOES = "annotations", "parsed", "parsed_arguments", "index"

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Chat:
    """messages: each has a `role` and `content`; also `tool_calls`, or a `tool_call_id`.
    tools: each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tool_choice: "auto", "none", "required", or {"type": "function", "function": {"name"}}.
    parallel_tool_calls: False ends the answer after its first call.
    template_arguments: variables for the chat template, such as `enable_thinking`.
    drop_oldest_turns: make a chat that is too long fit, keeping its system messages.
    """

    messages: Sequence[Json]
    _: KW_ONLY
    tools: Sequence[Json] = ()
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    template_arguments: Json | None = None
    drop_oldest_turns: bool = False

    def __post_init__(self) -> None:
        if not (messages := checks.items("messages", self.messages, MAX_MESSAGES)):
            checks.refuse("messages", "a list of at least one message", self.messages)
        tools = checks.items("tools", self.tools, MAX_TOOLS)
        arguments = {} if self.template_arguments is None else self.template_arguments
        clean = {
            "messages": [_message(f"messages[{i}]", each) for i, each in enumerate(messages)],
            "tools": [_tool(f"tools[{i}]", each) for i, each in enumerate(tools)],
            "template_arguments": checks.json_object("template_arguments", arguments),
            "parallel_tool_calls": checks.flag("parallel_tool_calls", self.parallel_tool_calls),
            "drop_oldest_turns": checks.flag("drop_oldest_turns", self.drop_oldest_turns),
        }
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            checks.refuse("tool_choice", "satisfiable by one of the tools", self.tool_choice)
        if len({tool["function"]["name"] for tool in self.tools}) < len(self.tools):
            raise NanoserveError(Reason.INVALID_FIELD, "tools has two of the same name")

    @property
    def tool_name(self) -> str | None:
        """That of the one tool to call, if `tool_choice` names it."""
        if self.tool_choice in ("auto", "none", "required"):
            return None
        if isinstance(self.tool_choice, str):
            checks.refuse("tool_choice", "auto, none, required or a function", self.tool_choice)
        return str(_function("tool_choice", self.tool_choice, ())["name"])

    @property
    def callable_tools(self) -> list[Json]:
        """The `function` of each tool that the answer may call."""
        named = self.tool_name
        functions = [] if self.tool_choice == "none" else [t["function"] for t in self.tools]
        return [each for each in functions if named in (None, each["name"])]


def _message(name: str, value: object) -> Json:
    given = checks.mapping(
        name, value, ("role", "content", "tool_calls", "reasoning", *_TEXTS, *_ECHOES)
    )
    # Templates paste the role between control tokens.
    if not re.fullmatch(r"[\w-]{1,64}", role := checks.text(f"{name}.role", given.get("role"))):
        checks.refuse(f"{name}.role", "one word, such as 'user'", role)
    role = role.lower()
    calls = checks.items(f"{name}.tool_calls", given.get("tool_calls"), MAX_TOOLS)
    content = given.get("content", "" if role == "assistant" else None)
    given.setdefault("reasoning_content", given.get("reasoning"))
    message: dict[str, Any] = {"role": role, "content": _content(f"{name}.content", content)}
    message |= {key: checks.text(f"{name}.{key}", given[key]) for key in _TEXTS if given.get(key)}
    if calls:
        message["tool_calls"] = [_call(f"{name}.tool_calls[{i}]", c) for i, c in enumerate(calls)]
    return message


def _content(name: str, value: object) -> str:
    if not isinstance(value, list | tuple):
        return checks.text(name, value)
    texts = []
    for index, part in enumerate(value):
        if not isinstance(part, Mapping) or part.get("type") != "text":
            checks.refuse(f"{name}[{index}]", "a part of the type 'text'", part)
        texts.append(checks.text(f"{name}[{index}].text", part.get("text")))
    return "\n".join(texts)


def _call(name: str, value: Any) -> Json:
    function = _function(name, value, ("arguments", *_ECHOES), outer=("id", *_ECHOES))
    # Templates are written for parsed arguments. A model's own may be broken, and stay text.
    arguments = function.get("arguments") or {}
    try:
        arguments = checks.json_object(f"{name}.arguments", arguments)
    except NanoserveError:
        if not isinstance(arguments, str):
            raise
        checks.text(f"{name}.arguments", arguments)
    return {
        "id": checks.text(f"{name}.id", value.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _tool(name: str, value: object) -> Json:
    given = _function(name, value, ("description", "parameters", "strict"))
    function = {"name": given["name"]}
    if description := checks.text(f"{name}.description", given.get("description", "")):
        function["description"] = description
    if "parameters" in given:
        function["parameters"] = checks.json_object(f"{name}.parameters", given["parameters"])
        if (kind := function["parameters"].get("type", "object")) != "object":
            checks.refuse(f"{name}.parameters.type", "'object'", kind)
    if checks.flag(f"{name}.strict", given.get("strict")):
        function["strict"] = True
    return {"type": "function", "function": function}


def _function(
    name: str, value: object, inner: tuple[str, ...], outer: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The inside of {"type": "function", "function": {"name": ...}}."""
    if isinstance(value, Mapping) and value.get("type") not in ("function", None):
        checks.refuse(f"{name}.type", "'function'", value["type"])
    wrapper = checks.mapping(name, value, ("type", "function", *outer))
    function = checks.mapping(f"{name}.function", wrapper.get("function"), ("name", *inner))
    label = checks.text(f"{name}.function.name", function.get("name"))
    if not re.fullmatch(r"[\w.-]{1,128}", label, re.ASCII):
        checks.refuse(f"{name}.function.name", "up to 128 letters, digits and '_.-'", label)
    return function
