"""The official clients of Responses and Messages, and strict readers of their streams."""

import re

import anthropic
import openai
import pydantic
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

# The clients themselves check nothing that they receive.
_RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)

_PART = r"(content_part|reasoning_summary_part)"
_TEXT_ITEM = rf"{_PART}.added (\w+_text.delta )*\w+_text.done {_PART}.done"
_CALL_ITEM = r"(\w+_(arguments|input).delta )*\w+_(arguments|input).done"
_ITEM = rf"output_item.added ({_TEXT_ITEM}|{_CALL_ITEM}) output_item.done"
_RESPONSE_ORDER = rf"created in_progress ({_ITEM} )+(completed|incomplete)"
_BLOCK = "content_block_start (content_block_delta )*content_block_stop"
_MESSAGE_ORDER = f"message_start ({_BLOCK} )+message_delta message_stop"


def openai_client(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.http}/v1", api_key=key, max_retries=0)


def anthropic_client(server, key="unused"):
    # With a timeout of its own, the client allows a large max_tokens without a stream.
    return anthropic.Anthropic(base_url=server.http, api_key=key, max_retries=0, timeout=100)


def check_response_events(events):
    """Checks a whole stream's types and order, and that its deltas add up to its last event."""
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
    names = [event["type"].removeprefix("response.") for event in events]
    assert re.fullmatch(_RESPONSE_ORDER, " ".join(names))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [each["item"] for each in events if each["type"].endswith("item.done")] == output
    for index, item in enumerate(output):
        own = [event for event in events if event.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        assert "".join(event.get("delta", "") for event in own) == text_of_item(item)


def text_of_item(item):
    if "call_id" in item:
        return item.get("arguments", item.get("input"))
    [part] = item.get("content") or item["summary"]
    return part["text"]


def check_message_events(events):
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
    assert re.fullmatch(_MESSAGE_ORDER, " ".join(event["type"] for event in events))
    num_blocks = 0
    for event in events[1:-2]:
        num_blocks += event["type"] == "content_block_start"
        assert event["index"] == num_blocks - 1
