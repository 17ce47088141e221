"""Translates the field that an error blames to its path in a gRPC request, and back.

Errors name fields as Request, SamplingParams and Chat do: "temperature", "tools[0].function.name".
In the proto those are "sampling.temperature" and "chat.tools[0].name".
"""

from typing import Any

from google.protobuf.message import Message

# The fields of a request that hold the fields of SamplingParams and Chat.
_GROUPS = "sampling", "chat"


def field_to_proto(field: str, request: Message) -> str:
    """Returns as much of the path as the proto has, or the path itself if it has none of it."""
    fields = request.DESCRIPTOR.fields_by_name
    if field == "prompt" and "input" in request.DESCRIPTOR.oneofs_by_name:
        return request.WhichOneof("input") or field
    steps = [step for step in field.split(".") if step != "function"]
    for route in steps, *([group, *steps] for group in _GROUPS if group in fields):
        found = _follow(route, request)
        if found and found[-1] not in _GROUPS:
            return ".".join(found)
    return field


def field_from_proto(path: str) -> str:
    if path == "chat":
        return "prompt"
    group, _, rest = path.partition(".")
    field = rest if group in _GROUPS else path
    return field.removesuffix(".openai_json").removesuffix("_json")


def _follow(steps: list[str], message: Any) -> list[str]:
    """Follows steps such as "messages[2]" into a message, and returns those that exist there."""
    if not steps or not isinstance(message, Message):
        return []
    if getattr(message, "openai_json", ""):
        return ["openai_json"]  # it takes the place of the message's other fields
    fields = message.DESCRIPTOR.fields_by_name
    name, *indices = steps[0].replace("]", "").split("[")
    if name not in fields:
        return [f"{name}_json"] if f"{name}_json" in fields else []
    child = getattr(message, name)
    if not indices:
        return [name, *_follow(steps[1:], child)]
    index = indices[0]
    is_list = hasattr(child, "extend")
    if not (is_list and index.isdecimal() and int(index) < len(child)):
        return [name]
    return [f"{name}[{index}]", *_follow(steps[1:], child[int(index)])]
