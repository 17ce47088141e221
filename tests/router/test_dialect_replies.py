"""The events and bodies that pieces of an answer become, in Responses and Messages."""

import pytest
from anthropic.lib.streaming._messages import accumulate_event

from nanoserve import Completion, NanoserveError, ToolCall
from nanoserve.common.errors import Reason
from nanoserve.router.api.anthropic.replies import MessagesReply
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.responses.replies import ResponsesReply
from nanoserve.router.api.responses.requests import parse_responses_call
from tests.support.agent_requests import CODEX
from tests.support.dialects import check_message_events, check_response_events, text_of_item
from tests.support.local import text_pipeline
from tests.support.tools import QUESTION


def piece(text="", *calls, **fields):
    tool_calls = [ToolCall(*call) for call in calls]
    return Completion(
        request_id="", seed=0, token_ids=[], text=text, tool_calls=tool_calls, **fields
    )


# A slow client gets pieces that hold the end of one block and the start of others.
MERGED_PIECES = [
    piece(),
    piece(reasoning="H"),
    piece("One", (0, "call_0", "files__read", '{"path": '), reasoning="m"),
    piece("Two", (0, "", "", '"a"}'), (1, "call_1", "patch", '{"input": "+')),
    piece("", (1, "", "", 'b\\n"}'), (2, "call_2", "run", '{"pa')),
    piece(finish_reason="length"),
]


@pytest.fixture(scope="module")
def pipeline(thinking_model):
    return text_pipeline(thinking_model)


@pytest.fixture
def response(pipeline):
    call = parse_responses_call({"input": "Hi", "tools": CODEX["tools"]})
    return ResponsesReply(call, pipeline.prepare(call.request, 9999), "tiny")


@pytest.fixture
def message(pipeline):
    call = parse_messages_call({"messages": QUESTION})
    return MessagesReply(call, pipeline.prepare(call.request, 9999), "tiny")


def events_of(reply, pieces):
    return [event for each in pieces for event in reply.events(each)]


def test_merged_pieces_become_items_in_order(response):
    check_response_events(events_of(response, MERGED_PIECES))
    output = response.body()["output"]
    assert [(item["type"], text_of_item(item)) for item in output] == [
        ("reasoning", "Hm"),
        ("message", "One"),
        ("function_call", '{"path": "a"}'),
        ("message", "Two"),
        ("custom_tool_call", "+b\n"),
        ("function_call", '{"pa'),
    ]
    assert (output[2]["namespace"], output[2]["name"]) == ("files", "read")
    assert [item["status"] for item in output] == ["completed"] * 5 + ["incomplete"]
    assert response.body()["incomplete_details"] == {"reason": "max_output_tokens"}


def test_merged_pieces_become_content_blocks_in_order(message):
    check_message_events(events_of(message, MERGED_PIECES))
    content = message.body()["content"]
    assert [each.get(each["type"], each.get("input")) for each in content] == [
        "Hm",
        "One",
        {"path": "a"},
        "Two",
        {"input": "+b\n"},
        {"invalid_json": '{"pa'},
    ]


def accumulate(events):
    """Puts a stream together as the helper of Anthropic's SDK does."""
    snapshot = None
    buffers = {}
    for event in events:
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)
    return snapshot


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"path": "é"}', {"path": "é"}),
        ("{'path': 'a'}", {"invalid_json": "{'path': 'a'}"}),
        ('{"path": "a", "dry_run": tr', {"invalid_json": '{"path": "a", "dry_run": tr'}),
    ],
)
def test_a_streamed_input_equals_the_whole_one(message, arguments, expected):
    deltas = [piece("", (0, "", "", character)) for character in arguments]
    pieces = [piece("", (0, "call_0", "run", "")), *deltas, piece(finish_reason="stop")]
    [streamed] = accumulate(events_of(message, pieces)).content
    [whole] = message.body()["content"]
    assert streamed.input == whole["input"] == expected


def test_an_eager_tool_s_input_is_streamed_as_it_comes(pipeline):
    tool = {"name": "run", "input_schema": {}, "eager_input_streaming": True}
    call = parse_messages_call({"messages": QUESTION, "tools": [tool]})
    message = MessagesReply(call, pipeline.prepare(call.request, 9999), "tiny")
    pieces = [piece("", (0, "call_0", "run", '{"a"')), piece("", (0, "", "", ": 1}"))]
    events = events_of(message, [*pieces, piece(finish_reason="tool_calls")])
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert [delta["partial_json"] for delta in deltas] == ['{"a"', ": 1}"]


def test_an_empty_answer_has_one_empty_text(response, message):
    check_response_events(response.events(piece(finish_reason="stop")))
    check_message_events(message.events(piece(finish_reason="stop")))
    assert [text_of_item(item) for item in response.body()["output"]] == [""]
    assert message.body()["content"] == [{"type": "text", "text": ""}]


def test_an_answer_that_fails_is_never_reported_as_complete(response, message):
    error = NanoserveError(Reason.NOT_FINITE, "NaN")
    failed = piece("a", finish_reason="error", error=error)
    *_, delta, first, last = response.events(failed) + response.error_events(error)
    assert (delta["delta"], first["type"], first["code"]) == ("a", "error", "NOT_FINITE")
    assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    assert last["response"]["error"] == {"code": "server_error", "message": "NaN"}
    *_, delta, last = message.events(failed) + message.error_events(error)
    assert (delta["delta"]["text"], last["error"]["type"]) == ("a", "api_error")
