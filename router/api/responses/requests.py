"""Parses the body of a Responses call into our own Request."""

import uuid
from dataclasses import dataclass
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.request import Request
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.blocks.fields import (
    SHARED_FIELDS,
    build_chat,
    build_request,
    named_items,
    one_of,
    template_arguments,
    type_of,
)
from nanoserve.router.api.blocks.history import History
from nanoserve.router.api.large_json import to_json
from nanoserve.router.api.openai.unused_fields import REFUSED, check_fixed_value, refuse_unsupported
from nanoserve.router.api.responses.items import read_input
from nanoserve.router.api.responses.tools import Toolbox

# These cannot change the answer. `max_tool_calls` counts only the calls of hosted tools.
_LABEL_FIELDS = (
    "access_programs",
    "background_options",
    "client_metadata",
    "image",
    "keep_alive",
    "max_tool_calls",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "stream_options",
    "user",
)
# These need a server that stores responses, conversations or prompts.
_STATEFUL_FIELDS = "previous_response_id", "conversation", "prompt", "background"
# Any value of these is refused, for this reason.
_REFUSED_FIELDS = {
    "context_management": 'nothing is compacted here; set truncation to "auto" to drop old turns',
    "moderation": REFUSED["moderation"],
}
RESPONSES_FIELDS = {
    *_REFUSED_FIELDS,
    *SHARED_FIELDS,
    *_LABEL_FIELDS,
    *_STATEFUL_FIELDS,
    "include",
    "input",
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
}
# A stream encodes the fields that a response repeats three times, on the event loop.
_MAX_ECHOED_LENGTH = 1 << 20
_REASONING_KEYS = "effort", "summary", "generate_summary", "context", "mode", "experimental"
_FORMAT_KEYS = {
    "text": ("type",),
    "json_object": ("type",),
    "json_schema": ("type", "schema", "name", "description", "strict"),
}


@dataclass(frozen=True, kw_only=True)
class ResponsesCall:
    """A parsed body: the request to run, and the options that shape the reply."""

    request: Request
    toolbox: Toolbox
    is_streamed: bool
    wants_summary: bool  # the reasoning goes in a reasoning item's summary, not in its content
    echoed_fields: Json  # the options that a response repeats


def parse_responses_call(body: object) -> ResponsesCall:
    given = checks.mapping("the request", body, RESPONSES_FIELDS)
    _check_unsupported_fields(given)
    reasoning = checks.mapping("reasoning", given.get("reasoning", {}), _REASONING_KEYS)
    check_fixed_value("reasoning.mode", reasoning.get("mode"), "standard")
    check_fixed_value("reasoning.experimental", reasoning.get("experimental"), {})
    text = checks.mapping("text", given.get("text", {}), ("format", "verbosity"))
    text.setdefault("format", {"type": "text"})
    toolbox = Toolbox()
    chat = _parse_chat(given, toolbox, reasoning.get("effort"))
    max_tokens = checks.integer("max_output_tokens", given.get("max_output_tokens"), 1, 2**31 - 1)
    constraint = _parse_format(text["format"])
    default_id = f"resp_{uuid.uuid4().hex}"

    echoed_fields = {
        "instructions": given.get("instructions"),
        "max_output_tokens": max_tokens,
        "metadata": given.get("metadata", {}),
        "parallel_tool_calls": chat.parallel_tool_calls,
        "reasoning": {"effort": None, "summary": None} | reasoning,
        "text": text,
        "tool_choice": given.get("tool_choice", "auto"),
        "tools": toolbox.offered,
        "truncation": given.get("truncation", "disabled"),
    }
    return ResponsesCall(
        request=build_request(given, chat, default_id, max_tokens=max_tokens, **constraint),
        toolbox=toolbox,
        is_streamed=checks.flag("stream", given.get("stream")),
        wants_summary=bool(reasoning.get("summary") or reasoning.get("generate_summary")),
        echoed_fields={name: _check_echoed(name, value) for name, value in echoed_fields.items()},
    )


def _check_echoed(name: str, value: object) -> object:
    """Hints are not read, so only this keeps a NaN, deep nesting or great size out of the reply."""
    checked = checks.json_object(name, {name: value})[name]
    if not isinstance(checked, str):
        with checks.blaming(name):
            checks.text(f"the JSON of {name}", to_json(checked), _MAX_ECHOED_LENGTH)
    return checked


def _check_unsupported_fields(given: Json) -> None:
    refuse_unsupported(given, _REFUSED_FIELDS)
    cache_options = given.get("prompt_cache_options")
    if isinstance(cache_options, dict):
        # Unlike the other options, this one asks for no answer.
        check_fixed_value("prompt_cache_options.prewarm", cache_options.get("prewarm"), False)
    for name in _STATEFUL_FIELDS:
        if given.get(name):
            problem = f"{name} is not supported, because this server stores nothing"
            advice = "send the whole conversation as input, and wait for the reply"
            raise NanoserveError(Reason.INVALID_FIELD, f"{problem}; {advice}", field=name)
    # The other values of `include` ask for parts of items that we never write.
    included = [checks.text(*entry) for entry in named_items("include", given.get("include"))]
    if given.get("top_logprobs") or "message.output_text.logprobs" in included:
        problem = "top_logprobs and message.output_text.logprobs are not supported here"
        name = "top_logprobs" if given.get("top_logprobs") else "include"
        raise checks.invalid(name, f"{problem}; /v1/chat/completions has logprobs")


def _parse_chat(given: Json, toolbox: Toolbox, effort: str | None) -> Chat:
    history = History()
    instructions = checks.text("instructions", given.get("instructions", ""))
    if instructions:
        history.add_text("system", instructions)
    toolbox.add_all("tools", given.get("tools"))
    read_input(given.get("input"), history, toolbox)
    messages = history.messages()
    if not messages:
        raise NanoserveError(Reason.EMPTY_PROMPT, "the request has no input", field="input")

    choice_options = toolbox.choose(given.get("tool_choice", "auto"))
    truncation = one_of("truncation", given.get("truncation", "disabled"), ("auto", "disabled"))
    return build_chat(
        messages,
        tools=toolbox.functions,
        parallel_tool_calls=given.get("parallel_tool_calls", True),
        template_arguments=template_arguments(given),
        drop_oldest_turns=truncation == "auto",
        reasoning_effort=effort,
        **choice_options,
    )


def _parse_format(value: object) -> dict[str, Any]:
    """Returns the SamplingParams fields for `text.format`."""
    kind = type_of("text.format", value, _FORMAT_KEYS)
    given = checks.mapping("text.format", value, _FORMAT_KEYS[kind])
    if kind == "text":
        return {}
    if kind == "json_object":
        return {"json_schema": {"type": "object"}}
    return {
        "json_schema": checks.json_object("text.format.schema", given.get("schema")),
        "strict_schema": checks.flag("text.format.strict", given.get("strict")),
    }
