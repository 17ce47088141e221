"""Ways to restate a conversation, for a chat template that cannot show it as it was given.

Each keeps all the text, and leaves a conversation alone if it lacks the shape in question.
adapter.py finds out which of them a template needs.
"""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from nanoserve.common.api.chat import Json, text_of

SYSTEM_ROLES = "system", "developer"
_SHORT_ID_LENGTH = 9
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Conversation(NamedTuple):
    """The messages and tools that a template is given. Roles are in lower case."""

    messages: Sequence[Json]
    tools: Sequence[Json] = ()

    def map_messages(self, change: Callable[[Json], Json]) -> "Conversation":
        return self._replace(messages=[change(message) for message in self.messages])

    def map_calls(self, change: Callable[[Json], Json]) -> "Conversation":
        def change_calls(message: Json) -> Json:
            if "tool_calls" not in message:
                return message
            return {**message, "tool_calls": [change(call) for call in message["tool_calls"]]}

        return self.map_messages(change_calls)


Rewrite = Callable[[Conversation], Conversation]
# Takes the `function` of each of a message's calls, and returns them in a model's format.
CallWriter = Callable[[Sequence[Json]], str]


def with_function(item: Json, **changes: object) -> Json:
    """Returns a tool or a call, with some keys of its `function` changed."""
    return {**item, "function": {**item["function"], **changes}}


# The form of a message's content.


def wrap_strings_in_parts(conversation: Conversation) -> Conversation:
    def wrap(message: Json) -> Json:
        if isinstance(message["content"], list):
            return message
        return {**message, "content": [{"type": "text", "text": text_of(message)}]}

    return conversation.map_messages(wrap)


def join_parts(role: str, conversation: Conversation) -> Conversation:
    def join(message: Json) -> Json:
        if message["role"] == role and isinstance(message["content"], list):
            return {**message, "content": text_of(message)}
        return message

    return conversation.map_messages(join)


def fill_missing_content(conversation: Conversation) -> Conversation:
    return conversation.map_messages(lambda each: {**each, "content": each["content"] or ""})


def copy_reasoning_to(key: str, conversation: Conversation) -> Conversation:
    def copy(message: Json) -> Json:
        if "reasoning_content" not in message:
            return message
        return {**message, key: message["reasoning_content"]}

    return conversation.map_messages(copy)


# Tools and their calls.


def fill_missing_tool_keys(conversation: Conversation) -> Conversation:
    tools = [
        with_function(
            tool,
            description=tool["function"].get("description", ""),
            parameters=tool["function"].get("parameters", _NO_PARAMETERS),
        )
        for tool in conversation.tools
    ]
    return conversation._replace(tools=tools)


def write_null_types_as_unions(conversation: Conversation) -> Conversation:
    """The templates of Hermes 2 and 3 recurse without end on a parameter whose type has "null"."""

    def restate(schema: object) -> object:
        if not isinstance(schema, dict) or "anyOf" in schema:
            return schema
        types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
        if "null" not in types:
            return schema
        rest = {key: value for key, value in schema.items() if key != "type"}
        return {"anyOf": [{"type": each} for each in types], **rest}

    def restate_tool(tool: Json) -> Json:
        parameters = tool["function"].get("parameters", {})
        if not isinstance(parameters.get("properties"), dict):
            return tool
        properties = {key: restate(each) for key, each in parameters["properties"].items()}
        return with_function(tool, parameters={**parameters, "properties": properties})

    return conversation._replace(tools=[restate_tool(tool) for tool in conversation.tools])


def write_tools_into_system_message(conversation: Conversation) -> Conversation:
    """Phi-4-mini reads JSON text from the system message's `tools`."""
    if not conversation.tools:
        return conversation
    messages = list(conversation.messages)
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    functions = [tool["function"] for tool in conversation.tools]
    messages[0] = {**messages[0], "tools": _to_json(functions)}
    return conversation._replace(messages=messages)


def write_calls_into_text(write_calls: CallWriter, conversation: Conversation) -> Conversation:
    """For a template that has no key for calls, and expects them as the model wrote them."""

    def write(message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        calls = write_calls([call["function"] for call in message["tool_calls"]])
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**rest, "content": text_of(message) + calls}

    return conversation.map_messages(write)


def write_arguments_as_text(conversation: Conversation) -> Conversation:
    def write(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            return call
        return with_function(call, arguments=_to_json(arguments))

    return conversation.map_calls(write)


def wrap_unparsed_arguments(conversation: Conversation) -> Conversation:
    """The arguments of a call that was cut short are text, where most templates need a mapping."""

    def wrap(call: Json) -> Json:
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str):
            return with_function(call, arguments={"arguments": arguments})
        return call

    return conversation.map_calls(wrap)


def shorten_call_ids(conversation: Conversation) -> Conversation:
    """Mistral's ids have nine characters. A hash gives a call and its result the same new id."""

    def shorten(item: Json, key: str) -> Json:
        call_id = item.get(key, "")
        if len(call_id) == _SHORT_ID_LENGTH:
            return item
        return {**item, key: hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]}

    def shorten_in_result(message: Json) -> Json:
        return shorten(message, "tool_call_id") if message["role"] == "tool" else message

    return conversation.map_calls(lambda call: shorten(call, "id")).map_messages(shorten_in_result)


def move_text_to_reasoning(conversation: Conversation) -> Conversation:
    """Before a call, gpt-oss shows either text or reasoning as reasoning, and raises on both."""

    def move(message: Json) -> Json:
        if "tool_calls" not in message or "reasoning_content" not in message:
            return message
        reasoning = _paragraphs(message["reasoning_content"], text_of(message))
        return {**message, "content": "", "reasoning_content": reasoning}

    return conversation.map_messages(move)


def split_parallel_calls(conversation: Conversation) -> Conversation:
    """Gives each call a message of its own, which its result follows."""
    messages: list[Json] = []
    remaining = deque(conversation.messages)
    while remaining:
        message = remaining.popleft()
        if "tool_calls" not in message:
            messages.append(message)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.popleft())
        for call in message["tool_calls"]:
            messages.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": None}  # only the first keeps the text
            for index, result in enumerate(results):
                if result.get("tool_call_id") in (call.get("id"), None):
                    messages.append(results.pop(index))
                    break
        messages += results
    return conversation._replace(messages=messages)


# The order of the roles.


def merge_consecutive(role: str, conversation: Conversation) -> Conversation:
    def is_mergeable(message: Json) -> bool:
        return message["role"] == role and "tool_calls" not in message

    messages: list[Json] = []
    for should_merge, run in groupby(conversation.messages, is_mergeable):
        neighbours = list(run)
        messages += [_merged(neighbours)] if should_merge else neighbours
    return conversation._replace(messages=messages)


def merge_leading(role: str, conversation: Conversation) -> Conversation:
    """Merges the system messages at the start into one, if a later one of them has this role."""
    leading, rest = _split_off_leading_system(conversation.messages)
    if not any(message["role"] == role for message in leading[1:]):
        return conversation
    return conversation._replace(messages=[_merged(leading), *rest])


def give_late_messages_to_user(role: str, conversation: Conversation) -> Conversation:
    """A system message in mid-conversation keeps its place, so the cached prefix stays valid."""
    leading, rest = _split_off_leading_system(conversation.messages)
    rest = [{**each, "role": "user"} if each["role"] == role else each for each in rest]
    return conversation._replace(messages=[*leading, *rest])


def give_system_text_to_first_user(conversation: Conversation) -> Conversation:
    """For a template with no system role. The text goes first, as in Gemma 3's template."""
    leading, rest = _split_off_leading_system(conversation.messages)
    if not leading:
        return conversation
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": ""})
    first = {**_merged([*leading, rest[0]]), "role": "user"}
    return conversation._replace(messages=[first, *rest[1:]])


def give_system_text_to_last_user(conversation: Conversation) -> Conversation:
    """Some of Mistral's templates put it there themselves, but only if the user speaks last."""
    leading, rest = _split_off_leading_system(conversation.messages)
    user_indices = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not leading or not user_indices or rest[-1]["role"] == "user":
        return conversation
    last = user_indices[-1]
    rest[last] = {**_merged([*leading, rest[last]]), "role": "user"}
    return conversation._replace(messages=rest)


def end_turn_after_tool_results(conversation: Conversation) -> Conversation:
    """Puts an empty assistant's message between a tool's result and a user's message."""
    messages: list[Json] = []
    for message in conversation.messages:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": ""})
        messages.append(message)
    return conversation._replace(messages=messages)


def drop_empty_answers(conversation: Conversation) -> Conversation:
    def is_empty_answer(message: Json) -> bool:
        has_text = text_of(message) or message.get("reasoning_content")
        return message["role"] == "assistant" and not has_text and "tool_calls" not in message

    messages = [message for message in conversation.messages if not is_empty_answer(message)]
    return conversation._replace(messages=messages)


def _split_off_leading_system(messages: Sequence[Json]) -> tuple[list[Json], list[Json]]:
    others = (index for index, each in enumerate(messages) if each["role"] not in SYSTEM_ROLES)
    count = next(others, len(messages))
    return list(messages[:count]), list(messages[count:])


def _merged(messages: Sequence[Json]) -> Json:
    """Returns the first message, with the text and the reasoning of them all."""
    if len(messages) == 1:
        return messages[0]
    merged = {**messages[0], "content": _paragraphs(*map(text_of, messages))}
    reasoning = _paragraphs(*(message.get("reasoning_content", "") for message in messages))
    if reasoning:
        merged["reasoning_content"] = reasoning
    return merged


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
