"""Turns the tools of a Responses call into the plain functions that chat templates know."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_TOOLS, Json
from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.blocks.fields import (
    function_tool,
    hosted_tool_error,
    named_items,
    one_of,
    text_field,
    type_of,
)

# Without a hosted tool to search or to run code, these make no difference.
# `async` lets a model go on before a result has come, which it need not do.
_HINT_KEYS = "defer_loading", "allowed_callers", "output_schema", "async"
_TOOL_KEYS = {
    "function": ("type", "name", "description", "parameters", "strict", *_HINT_KEYS),
    "custom": ("type", "name", "description", "format", *_HINT_KEYS),
    "namespace": ("type", "name", "description", "tools"),
}
# A custom tool takes free text. The model sees a function that has only this parameter.
_CUSTOM_PARAMETER = "input"
_MAX_NAMESPACE_LENGTH = 128


class ToolIdentity(NamedTuple):
    """How the caller knows a tool."""

    name: str
    namespace: str | None
    is_custom: bool


class Toolbox:
    """A call's tools: as functions for the model, and by the names that the caller gave them."""

    def __init__(self) -> None:
        self.offered: list[Json] = []  # as the caller wrote them, for the reply
        self.functions: list[Json] = []
        self.identities: dict[str, ToolIdentity] = {}  # by the function's name

    def add_all(self, name: str, tools: object) -> None:
        for path, tool in named_items(name, tools, MAX_TOOLS):
            if _is_offline_search(tool):
                continue
            given = _check_tool(path, tool, "function", "custom", "namespace")
            if given["type"] == "namespace":
                self._add_namespace(path, given)
            else:
                self._add(path, given)
            self.offered.append(tool)

    def choose(self, choice: Any) -> Json:
        """Returns Chat's options for a `tool_choice`."""
        if isinstance(choice, str):
            return {"tool_choice": one_of("tool_choice", choice, ("auto", "none", "required"))}
        kind = type_of("tool_choice", choice, ("function", "custom", "allowed_tools"))
        if kind != "allowed_tools":
            function = {"name": self._find("tool_choice", choice)}
            return {"tool_choice": {"type": "function", "function": function}}
        entries = named_items("tool_choice.tools", choice.get("tools"), MAX_TOOLS)
        return {
            "allowed_tools": [self._find(path, entry) for path, entry in entries],
            "tool_choice": one_of("tool_choice.mode", choice.get("mode"), ("auto", "required")),
        }

    def _find(self, path: str, reference: Any) -> str:
        type_of(path, reference, ("function", "custom"))
        name = function_name(path, reference)
        if name not in self.identities:
            checks.refuse(f"{path}.name", "the name of one of the tools", name)
        return name

    def _add_namespace(self, path: str, given: Json) -> None:
        namespace = text_field(path, given, "name")
        # Only the first tool repeats the namespace's description, which can be long.
        preface = checks.text(f"{path}.description", given.get("description", ""))
        for inner_path, tool in named_items(f"{path}.tools", given.get("tools"), MAX_TOOLS):
            inner = _check_tool(inner_path, tool, "function", "custom")
            self._add(inner_path, inner | {"namespace": namespace}, preface)
            preface = ""

    def _add(self, path: str, given: Json, preface: str = "") -> None:
        is_custom = given["type"] == "custom"
        description = given.get("description")
        paragraphs = [preface, checks.text(f"{path}.description", description or "")]
        parameters = given.get("parameters")
        if is_custom:
            paragraphs.append(_describe_format(f"{path}.format", given.get("format")))
            parameters = {
                "type": "object",
                "properties": {_CUSTOM_PARAMETER: {"type": "string"}},
                "required": [_CUSTOM_PARAMETER],
                "additionalProperties": False,
            }
        description = "\n\n".join(filter(None, paragraphs)) or description
        name = function_name(path, given)
        self.functions.append(function_tool(name, description, parameters, given.get("strict")))
        self.identities[name] = ToolIdentity(given["name"], given.get("namespace"), is_custom)


def function_name(path: str, tool_or_call: Json) -> str:
    """Returns the name that the model knows a tool by, which starts with its namespace."""
    name = text_field(path, tool_or_call, "name")
    if not tool_or_call.get("namespace"):
        return name
    # Each of a namespace's tools gets a copy of its name, so a long one is refused before that.
    namespace = checks.text(f"{path}.namespace", tool_or_call["namespace"], _MAX_NAMESPACE_LENGTH)
    return f"{namespace}__{name}"


def custom_arguments(text: str) -> Json:
    """Returns a custom tool's input as the arguments of its function."""
    return {_CUSTOM_PARAMETER: text}


def custom_input(arguments: str) -> str:
    """The inverse of `custom_arguments`. Arguments of another form are passed on as they are."""
    try:
        text = checks.json_object("arguments", arguments).get(_CUSTOM_PARAMETER)
    except NanoserveError:
        return arguments
    return text if isinstance(text, str) else arguments


def _is_offline_search(tool: object) -> bool:
    """Whether this is a search of only the pages that the server has cached.

    We have none, so the tool could find nothing, and is left out. Codex CLI sends it by default.
    """
    if not isinstance(tool, Mapping):
        return False
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _check_tool(path: str, tool: object, *allowed_types: str) -> dict[str, Any]:
    kind = tool.get("type") if isinstance(tool, Mapping) else None
    if isinstance(kind, str) and kind not in _TOOL_KEYS:
        advice = '; in Codex CLI, set web_search = "disabled"' if kind == "web_search" else ""
        raise hosted_tool_error(path, kind, advice)
    return checks.mapping(path, tool, _TOOL_KEYS[type_of(path, tool, allowed_types)])


def _describe_format(path: str, input_format: Any) -> str:
    """Tells the model how to call a custom tool. Its grammar is shown, and not enforced."""
    usage = f"Pass the whole text as the string {json.dumps(_CUSTOM_PARAMETER)}."
    if input_format is None or type_of(path, input_format, ("text", "grammar")) == "text":
        return usage
    syntax = one_of(f"{path}.syntax", input_format.get("syntax"), ("lark", "regex"))
    definition = text_field(path, input_format, "definition")
    return f"{usage} It must match this {syntax} grammar:\n{definition}"
