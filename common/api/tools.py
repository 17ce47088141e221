"""Validates a Chat's tools, the choice among them, and the calls in its history.

In each function, `name` is the value's path in the request, for error messages.
"""

import re
from collections.abc import Mapping
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError

_MAX_NAME_LENGTH = 128
# Clients send these keys back as part of an earlier answer, or add them for other providers.
# They mean nothing to a model.
IGNORED_KEYS = (
    "annotations",
    "cache_control",
    "extra_content",
    "index",
    "parsed",
    "parsed_arguments",
    "provider_specific_fields",
)


def check_tool_call(name: str, value: Any) -> dict[str, Any]:
    function = unwrap_function(
        name, value, inner_keys=("arguments", *IGNORED_KEYS), outer_keys=("id", *IGNORED_KEYS)
    )
    # Another server's model may have made the call, and named it "api:search", say.
    if not function["name"] or not function["name"].isprintable():
        checks.refuse(f"{name}.function.name", "one line of text", function["name"])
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


def check_tool(name: str, value: Any) -> dict[str, Any]:
    inner_keys = "description", "parameters", "strict"
    function = unwrap_function(name, value, inner_keys, outer_keys=("cache_control",))
    if not re.fullmatch(r"[\w.-]+", function["name"], re.ASCII):
        checks.refuse(f"{name}.function.name", "letters, digits and '_.-'", function["name"])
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


def read_allowed_tools(choice: Mapping[str, Any], max_count: int) -> tuple[str, list[str]]:
    """Returns the mode and the tools' names in a tool_choice of the type "allowed_tools"."""
    name = "tool_choice.allowed_tools"
    wrapper = checks.mapping("tool_choice", choice, ("type", "allowed_tools"))
    given = checks.mapping(name, wrapper.get("allowed_tools"), ("mode", "tools"))
    if given.get("mode") not in ("auto", "required"):
        checks.refuse(f"{name}.mode", "'auto' or 'required'", given.get("mode"))
    if "tools" not in given:
        checks.refuse(f"{name}.tools", "a list", None)
    # An entry may be just a name, or repeat the tool's whole definition.
    entries = checks.items(f"{name}.tools", given["tools"], max_count)
    tools = [check_tool(f"{name}.tools[{index}]", each) for index, each in enumerate(entries)]
    return given["mode"], [tool["function"]["name"] for tool in tools]


def unwrap_function(
    name: str, value: object, inner_keys: tuple[str, ...] = (), outer_keys: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Checks {"type": "function", "function": {"name": ...}}, and returns the inner mapping.

    `inner_keys` and `outer_keys` are the further keys that the two mappings may have.
    """
    if isinstance(value, Mapping) and value.get("type") not in ("function", None):
        checks.refuse(f"{name}.type", "'function'", value["type"])
    wrapper = checks.mapping(name, value, ("type", "function", *outer_keys))
    function = checks.mapping(f"{name}.function", wrapper.get("function"), ("name", *inner_keys))
    checks.text(f"{name}.function.name", function.get("name"), _MAX_NAME_LENGTH)
    return function
