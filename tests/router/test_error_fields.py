"""Spoils each value of a good request in turn. The error must name it as the caller did."""

import copy
import re

import pytest

from nanoserve import NanoserveError
from nanoserve.common.api import conversion
from nanoserve.common.api.proto_paths import field_from_proto, field_to_proto
from nanoserve.protos import inference_pb2 as pb
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.field_spellings import respell, spellings_in
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.api.responses.requests import parse_responses_call
from tests.support.local import text_pipeline
from tests.support.tools import TOOL_TEMPLATE

SECRET = "private text"
BAD_VALUES = [-(10**30), 10**9, SECRET, [SECRET], {SECRET: [1]}]
SCHEMA = {"type": "object"}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
SHARED = {"temperature": 1, "seed": 1, "priority": 0, "stop_token_ids": [1], "logit_bias": {"1": 1}}
CHAT_SHARED = SHARED | {"chat_template_kwargs": {}, "stream": False}

COMPLETION = SHARED | {"prompt": [1], "max_tokens": 1, "stop": ["a"], "guided_regex": "a", "n": 1}
CHAT = CHAT_SHARED | {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": "ok"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "auto",
    "max_completion_tokens": 1,
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}},
    "stream_options": {"include_usage": True},
}
RESPONSES = CHAT_SHARED | {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "ok"},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "max_output_tokens": 1,
    "reasoning": {"effort": "low"},
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
}
MESSAGES = CHAT_SHARED | {
    "system": "Be brief.",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
    "max_tokens": 1,
    "stop_sequences": ["a"],
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
APIS = {
    "completions": (COMPLETION, lambda body: parse_call(body, is_chat=False).requests[0]),
    "chat": (CHAT, lambda body: parse_call(body, is_chat=True).requests[0]),
    "responses": (RESPONSES, lambda body: parse_responses_call(body).request),
    "messages": (MESSAGES, lambda body: parse_messages_call(body).request),
}


@pytest.fixture(scope="module")
def pipeline(tiny_model):
    return text_pipeline(tiny_model, chat_template=str(TOOL_TEMPLATE))


def spoilt_copies(value, path=()):
    """Yields each path within a JSON value, with copies that have a bad value there."""
    if path:
        yield from ((path, bad) for bad in BAD_VALUES)
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for inner_path, inner in spoilt_copies(value[key], (*path, str(key))):
                changed = copy.copy(value)
                changed[key] = inner
                yield inner_path, changed


@pytest.mark.parametrize("api", APIS)
def test_param_leads_to_the_value_that_was_spoilt(api, pipeline):
    good, parse = APIS[api]
    pipeline.prepare(parse(good), 4096)
    num_refused = 0
    misled = set()
    for path, body in spoilt_copies(good):
        try:
            pipeline.prepare(parse(body), 4096)
        except NanoserveError as raised:
            error = respell(raised, spellings_in(body))
            num_refused += 1
            assert SECRET not in f"{error.field} {error.numbers}"
            blamed = re.findall(r"[^.\[\]]+", error.field or "")
            # The error may blame a part of the value, or what holds it.
            is_on_path = blamed and all(a == b for a, b in zip(blamed, path, strict=False))
            if not is_on_path and error.reason != "PROMPT_TOO_LONG":
                misled.add(f"{'.'.join(path)} -> {error.field}: {error}")
    assert num_refused > 40
    assert sorted(misled) == []


def chat(*messages, **options):
    return {"chat": {"messages": [{"role": "user", "content": "Hi"}, *messages], **options}}


@pytest.mark.parametrize(
    ("fields", "path", "in_python"),
    [
        ({"prompt": ""}, "prompt", "prompt"),
        ({"token_ids": {"ids": [1, 9999]}}, "token_ids", "token_ids"),
        ({"prompt": "a", "model": "other"}, "model", "model"),
        ({"prompt": "a", "sampling": {"top_p": 2}}, "sampling.top_p", "top_p"),
        ({"prompt": "a", "sampling": {"regex": "("}}, "sampling.regex", "regex"),
        (
            {"prompt": "a", "sampling": {"logit_bias": {9999: 1}}},
            "sampling.logit_bias",
            "logit_bias",
        ),
        ({"prompt": "a", "resume_choices": [{}, {}]}, "resume_choices", "resume_choices"),
        (chat({"role": "user", "content": "x" * 5000}), "chat", "prompt"),
        (chat({"role": "a b"}), "chat.messages[1].role", "messages[1].role"),
        (chat({"openai_json": '{"role": 1}'}), "chat.messages[1].openai_json", "messages[1]"),
        (chat(tools=[{"name": "a b"}]), "chat.tools[0].name", "tools[0].name"),
        (
            chat(tools=[{"name": "f", "parameters_json": "["}]),
            "chat.tools[0].parameters_json",
            "tools[0].parameters",
        ),
        (chat(template_arguments_json="["), "chat.template_arguments_json", "template_arguments"),
    ],
)
def test_grpc_gets_the_path_in_the_proto(fields, path, in_python, pipeline):
    message = pb.GenerateRequest(**fields)
    with pytest.raises(NanoserveError) as caught:
        pipeline.prepare(conversion.request_from_proto(message), 4096)
    assert field_to_proto(caught.value.field, message) == path
    assert field_from_proto(path) == in_python
