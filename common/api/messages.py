"""Validates a Chat's messages, and brings them into the one form that templates are given.

In each function, `name` is the value's path in the request, for error messages.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.tools import IGNORED_KEYS, check_tool_call
from nanoserve.common.errors import NanoserveError, Reason

_MAX_CALLS_PER_MESSAGE = 256
_OPTIONAL_TEXT_KEYS = "name", "tool_call_id"
_REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # the first that is given counts
# The last two are other providers' signed or encrypted records of the reasoning.
_IGNORED_MESSAGE_KEYS = *IGNORED_KEYS, "id", "status", "reasoning_details", "thinking_blocks"
_MESSAGE_KEYS = (
    *("role", "content", "refusal", "audio", "tool_calls", "function_call"),
    *_OPTIONAL_TEXT_KEYS,
    *_REASONING_KEYS,
    *_IGNORED_MESSAGE_KEYS,
)
_RESULT_ROLES = "tool", "function"
# The content parts that are not text, as OpenAI, vLLM and transformers name them.
_MEDIA_TYPES = {
    **dict.fromkeys(["image_url", "input_image", "image", "image_embeds"], "an image"),
    **dict.fromkeys(["input_audio", "audio_url", "audio"], "audio"),
    **dict.fromkeys(["video_url", "video"], "a video"),
    **dict.fromkeys(["file", "input_file"], "a file"),
}


def check_messages(values: Sequence[object]) -> list[dict[str, Any]]:
    """OpenAI's older `function_call` becomes a tool call, and its `function` message the result."""
    messages = []
    open_call_id = None  # of a function_call that has no result yet
    for index, value in enumerate(values):
        name = f"messages[{index}]"
        given = checks.mapping(name, value, _MESSAGE_KEYS)
        message = _check_message(name, given, function_call_id=f"call_{index}")
        if "function_call" in given:
            open_call_id = message["tool_calls"][-1]["id"]
        elif open_call_id and message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": open_call_id}
            open_call_id = None
        messages.append(message)
    return messages


def _check_message(name: str, given: dict[str, Any], function_call_id: str) -> dict[str, Any]:
    role = checks.text(f"{name}.role", given.get("role"))
    # Templates paste the role between control tokens, so it must not be able to contain one.
    if not re.fullmatch(r"[\w-]{1,64}", role):
        checks.refuse(f"{name}.role", "one word, such as 'user'", role)
    role = role.lower()
    _refuse_media(name, given)
    calls = _check_calls(name, given, function_call_id)

    # What an assistant said is under `refusal` if it declined to answer.
    content: object = given.get("content", given.get("refusal"))
    if role == "assistant" and content is None:
        content = None if calls else ""
    else:
        content = _check_content(f"{name}.content", content, is_result=role in _RESULT_ROLES)

    message: dict[str, Any] = {"role": role, "content": content}
    for key in _OPTIONAL_TEXT_KEYS:
        if key in given:
            message[key] = checks.text(f"{name}.{key}", given[key])
    for key in _REASONING_KEYS:
        if key in given:
            message.setdefault("reasoning_content", checks.text(f"{name}.{key}", given[key]))
    if calls:
        message["tool_calls"] = calls
    return message


def _check_calls(name: str, given: dict[str, Any], function_call_id: str) -> list[dict[str, Any]]:
    entries = checks.items(f"{name}.tool_calls", given.get("tool_calls"), _MAX_CALLS_PER_MESSAGE)
    calls = [check_tool_call(f"{name}.tool_calls[{i}]", each) for i, each in enumerate(entries)]
    if "function_call" in given:
        call = {"id": function_call_id, "function": given["function_call"]}
        with checks.blaming(f"{name}.function_call"):
            calls.append(check_tool_call(f"{name}.function_call", call))
    return calls


def _check_content(name: str, value: object, is_result: bool) -> str | list[dict[str, str]]:
    check_text = checks.tool_output if is_result else checks.text
    if not isinstance(value, list | tuple):
        return check_text(name, value)
    parts = []
    for index, part in enumerate(value):
        if isinstance(part, Mapping):
            _refuse_media(f"{name}[{index}]", part)
        if not isinstance(part, Mapping) or part.get("type") not in ("text", "refusal"):
            checks.refuse(f"{name}[{index}]", "a part of the type 'text'", part)
        key = part["type"]  # the text is under the type's name
        parts.append({"type": "text", "text": check_text(f"{name}[{index}].{key}", part.get(key))})
    return parts or ""


def _refuse_media(name: str, part: Mapping[str, Any]) -> None:
    """The error does not quote the part, which may hold a file's content or a private URL."""
    for part_type, medium in _MEDIA_TYPES.items():
        # Some clients give no type, and only the key that is named after it.
        if part.get("type") == part_type or part.get(part_type) is not None:
            message = f"{name} is {medium} ({part_type!r}), and only text is supported"
            raise NanoserveError(Reason.INVALID_FIELD, message, field=name)
