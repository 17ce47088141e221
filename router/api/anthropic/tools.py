"""Turns the tools of a Messages call into the plain functions that chat templates know."""

import json
from collections.abc import Mapping

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Json
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.blocks.fields import (
    function_tool,
    hosted_tool_error,
    named_items,
    text_field,
)

_HINT_KEYS = "cache_control", "allowed_callers"
_TOOL_KEYS = (
    "type",
    "name",
    "description",
    "input_schema",
    "input_examples",
    "strict",
    "defer_loading",
    "eager_input_streaming",
    *_HINT_KEYS,
)
# Chat has a lower limit on the tools that are shown. Any number of others may be deferred.
_MAX_DEFINITIONS = 10_000


class ToolCatalog:
    """A call's tools, and which of them the model is shown.

    A tool with `defer_loading` stays hidden until a block in the conversation refers to it. That
    is how Claude Code keeps its many tools out of the prompt until the model asks for one.
    """

    def __init__(self, tools: object) -> None:
        self.eager_names: set[str] = set()  # of the tools whose input is streamed unchecked
        self._functions: dict[str, Json] = {}
        self._hidden: set[str] = set()
        for path, tool in named_items("tools", tools, _MAX_DEFINITIONS):
            num_defined = len(self._functions)
            self.define(path, tool)
            if len(self._functions) == num_defined:
                raise NanoserveError(
                    Reason.INVALID_FIELD, "tools has two of the same name", field=path
                )

    @property
    def shown(self) -> list[Json]:
        return [tool for name, tool in self._functions.items() if name not in self._hidden]

    def define(self, path: str, tool: object) -> str:
        """Adds a tool, or replaces the one of the same name. Returns that name."""
        if isinstance(tool, Mapping) and tool.get("type") not in ("custom", None):
            raise hosted_tool_error(path, tool["type"])
        given = checks.mapping(path, tool, _TOOL_KEYS)
        name = text_field(path, given, "name")
        schema = checks.json_object(f"{path}.input_schema", given.get("input_schema"))
        description = _describe(path, given)
        self._functions[name] = function_tool(name, description, schema, given.get("strict"))
        if checks.flag(f"{path}.defer_loading", given.get("defer_loading")):
            self.hide(name)
        if checks.flag(f"{path}.eager_input_streaming", given.get("eager_input_streaming")):
            self.eager_names.add(name)
        return name

    def show(self, name: str) -> None:
        self._hidden.discard(name)

    def hide(self, name: str) -> None:
        self._hidden.add(name)


def _describe(path: str, tool: Json) -> str | None:
    """Templates have no place for a tool's examples, so they follow its description."""
    lines = []
    if "description" in tool:
        lines.append(text_field(path, tool, "description"))
    for example_path, example in named_items(f"{path}.input_examples", tool.get("input_examples")):
        arguments = checks.json_object(example_path, example)
        lines.append(f"Example input: {json.dumps(arguments, ensure_ascii=False)}")
    return "\n".join(lines) if lines else None
