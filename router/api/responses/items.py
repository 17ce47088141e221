"""Reads the `input` of a Responses call.

Clients send earlier output back with whatever keys it had, such as `id` and `status`. So an item's
type must be known, but the keys that hold no content are not checked.
"""

from collections.abc import Callable
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_MESSAGES, Json
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.blocks.fields import named_items, one_of, text_field, type_of
from nanoserve.router.api.blocks.history import Content, History
from nanoserve.router.api.responses.tools import Toolbox, custom_arguments, function_name

REASONING_ID_PREFIX = "rs_"

_ITEM_TYPES = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
    "item_reference",
)
_ROLES = "user", "assistant", "system", "developer"
# The key that holds the text in each type of content part.
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


def read_input(value: object, history: History, toolbox: Toolbox) -> None:
    if isinstance(value, str):
        history.add_text("user", checks.text("input", value))
        return
    for path, item in named_items("input", value, MAX_MESSAGES):
        _read_item(path, item, history, toolbox)


def _read_item(path: str, item: Any, history: History, toolbox: Toolbox) -> None:
    # Only messages and references may leave their type out.
    is_bare_reference = isinstance(item, dict) and item.keys() - {"type"} == {"id"}
    kind = type_of(path, item, _ITEM_TYPES, "item_reference" if is_bare_reference else "message")
    if kind == "message":
        role = one_of(f"{path}.role", item.get("role"), _ROLES)
        history.add_text(role, _read_content(f"{path}.content", item.get("content")))
    elif kind == "reasoning":
        history.add_reasoning(_read_reasoning(path, item))
    elif kind == "function_call":
        arguments = text_field(path, item, "arguments")
        history.add_call(text_field(path, item, "call_id"), function_name(path, item), arguments)
    elif kind == "custom_tool_call":
        wrapped = custom_arguments(text_field(path, item, "input"))
        history.add_call(text_field(path, item, "call_id"), function_name(path, item), wrapped)
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = _read_content(f"{path}.output", item.get("output"), checks.tool_output)
        has_id = item.get("call_id") is not None
        history.add_result(text_field(path, item, "call_id") if has_id else None, output)
    elif kind == "additional_tools":
        toolbox.add_all(f"{path}.tools", item.get("tools"))
    else:
        _check_reference(path, text_field(path, item, "id"))


def _read_content(
    path: str, value: object, check_text: Callable[[str, object], str] = checks.text
) -> Content:
    if not isinstance(value, list):
        return check_text(path, value)
    texts = []
    for part_path, part in named_items(path, value):
        key = _TEXT_KEYS[type_of(part_path, part, _TEXT_KEYS)]
        texts.append(check_text(f"{part_path}.{key}", part.get(key)))
    return texts


def _read_reasoning(path: str, item: Json) -> str:
    """Prefers the reasoning itself to its summary. Another server's encrypted form is unread."""
    key, part_type = "content", "reasoning_text"
    if not item.get("content"):
        key, part_type = "summary", "summary_text"
    texts = []
    for part_path, part in named_items(f"{path}.{key}", item.get(key)):
        type_of(part_path, part, (part_type, "text"))
        texts.append(text_field(part_path, part, "text"))
    return "\n\n".join(texts)


def _check_reference(path: str, item_id: str) -> None:
    """Sending reasoning back is optional, so a reference to some counts as not sending it."""
    if item_id.startswith(REASONING_ID_PREFIX):
        return
    problem = f"{path} is an item_reference to {quote(item_id)}, and this server stores no items"
    advice = "send the item itself, as clients do when store is false"
    raise NanoserveError(Reason.INVALID_FIELD, f"{problem}; {advice}", field=path)
