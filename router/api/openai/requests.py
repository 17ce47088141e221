"""From a request's body to our own requests. A field is honoured or refused, never ignored."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.api.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from nanoserve.common.errors import NanoserveError, Reason

_MAX_CHOICES_IN_ALL = 256
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions alone

# vLLM's older names for the three constraints.
_GUIDED = {"guided_json": "json_schema", "guided_regex": "regex", "guided_choice": "choice"}
_SAMPLING = {each.name for each in fields(SamplingParams)} - {"logprobs", *_GUIDED.values()}
_ROUTING = "model", "priority", "first_token_target_ms", "cache_salt"
_LABELS = "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"
# What we lack, with the one value that asks for nothing.
_NEUTRAL = {
    "store": False,
    "suffix": "",
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "continue_final_message": False,
}
_SHARED = {
    *_SAMPLING,
    *_GUIDED,
    *_ROUTING,
    *_LABELS,
    *_NEUTRAL,
    *("request_id", "stream", "stream_options", "return_token_ids", "best_of", "logprobs"),
    *("max_completion_tokens", "response_format", "structured_outputs", "add_special_tokens"),
}
_TOOL_OPTIONS = "tools", "tool_choice", "parallel_tool_calls"
_TEMPLATE_OPTIONS = "add_generation_prompt", "reasoning_effort"
CHAT_FIELDS = "messages", "chat_template_kwargs", *_TOOL_OPTIONS, *_TEMPLATE_OPTIONS


@dataclass(frozen=True)
class Call:
    id: str
    requests: list[Request]  # one for each prompt
    is_chat: bool
    is_streamed: bool
    includes_usage: bool
    has_continuous_usage: bool
    echoes: bool
    returns_token_ids: bool
    returns_prompt_logprobs: bool


def known_fields(is_chat: bool) -> set[str]:
    own = (*CHAT_FIELDS, "top_logprobs", "truncation") if is_chat else ("prompt", "echo")
    return {*_SHARED, *own}


def parse_call(body: object, is_chat: bool, priority: int = 0) -> Call:
    given = checks.mapping("the request", body, known_fields(is_chat))
    # Data frames and some languages write 2 as 2.0.
    floats = {name: value for name, value in given.items() if isinstance(value, float)}
    given |= {name: int(x) for name, x in floats.items() if x.is_integer() and abs(x) < 2**53}
    params = _sampling(given, is_chat)
    neutral = _NEUTRAL | {"best_of": params.n or 1, "add_special_tokens": not is_chat}
    for name in given.keys() & neutral.keys():
        if given[name] != neutral[name]:
            checks.refuse(name, f"{neutral[name]!r}, the only value supported", given[name])
    prompts = [parse_chat(given)] if is_chat else _prompts(given.get("prompt"))
    if (total := len(prompts) * (params.n or 1)) > _MAX_CHOICES_IN_ALL:
        checks.refuse("the number of prompts times n", f"{_MAX_CHOICES_IN_ALL} at most", total)
    call_id = given.get("request_id") or f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    routing = {name: given[name] for name in _ROUTING if name in given}
    routing.setdefault("priority", priority)
    usage_flags = "include_usage", "continuous_usage_stats"
    streaming = checks.mapping(
        "stream_options", given.get("stream_options", {}), (*usage_flags, "include_obfuscation")
    )
    return Call(
        call_id,
        [Request(prompt, params, call_id, **routing) for prompt in prompts],
        is_chat,
        checks.flag("stream", given.get("stream")),
        checks.flag("include_usage", streaming.get("include_usage")),
        checks.flag("continuous_usage_stats", streaming.get("continuous_usage_stats")),
        checks.flag("echo", given.get("echo")),
        checks.flag("return_token_ids", given.get("return_token_ids")),
        "prompt_logprobs" in given,
    )


def parse_chat(given: Mapping[str, Any]) -> Chat:
    if (truncation := given.get("truncation", "disabled")) not in ("auto", "disabled"):
        checks.refuse("truncation", "'auto' or 'disabled'", truncation)
    arguments = checks.json_object("chat_template_kwargs", given.get("chat_template_kwargs", {}))
    return Chat(
        given.get("messages", []),
        template_arguments={n: given[n] for n in _TEMPLATE_OPTIONS if n in given} | arguments,
        drop_oldest_turns=truncation == "auto",
        **{name: given[name] for name in _TOOL_OPTIONS if name in given},
    )


def _prompts(value: Any) -> list[Prompt]:
    if value is None or value == []:
        raise NanoserveError(Reason.EMPTY_PROMPT, "the request has no prompt")
    is_several = isinstance(value, list) and isinstance(value[0], str | list)
    prompts: list[Prompt] = value if is_several else [value]
    for each in prompts:
        is_ids = isinstance(each, list) and all(isinstance(item, int) for item in each[:1])
        if not (is_ids or isinstance(each, str)):
            checks.refuse("prompt", "a string, token ids, or a list of either", value)
    return prompts


def _sampling(given: Mapping[str, Any], is_chat: bool) -> SamplingParams:
    options = {name: given[name] for name in _SAMPLING & given.keys()} | _constraint(given)
    if "max_completion_tokens" in given:
        options["max_tokens"] = given["max_completion_tokens"]
    if is_chat:
        top = checks.integer("top_logprobs", given.get("top_logprobs"), 0, MAX_TOP_LOGPROBS)
        if checks.flag("logprobs", given.get("logprobs")):
            options["logprobs"] = top or 0
        elif top:
            checks.refuse("logprobs", "true, since top_logprobs is set", given.get("logprobs"))
    else:
        least = checks.integer("min_tokens", given.get("min_tokens"), 0, 2**31 - 1) or 0
        options.setdefault("max_tokens", max(_DEFAULT_COMPLETION_TOKENS, least))
        if (top := given.get("logprobs", False)) is not False:
            options["logprobs"] = top
            if given.get("echo"):
                options.setdefault("prompt_logprobs", top)
    return SamplingParams(**options)


def _constraint(given: Mapping[str, Any]) -> dict[str, Any]:
    found = [(ours, given[theirs]) for theirs, ours in _GUIDED.items() if theirs in given]
    known = "json", "regex", "choice", "json_object"
    structured = checks.mapping("structured_outputs", given.get("structured_outputs", {}), known)
    shape = checks.mapping(
        "response_format", given.get("response_format", {}), ("type", "json_schema")
    )
    if (kind := shape.get("type", "text")) not in ("text", "json_object", "json_schema"):
        checks.refuse("response_format.type", "text, json_object or json_schema", kind)
    if checks.flag("json_object", structured.pop("json_object", None)) or kind == "json_object":
        found.append(("json_schema", {"type": "object"}))
    if kind == "json_schema":
        known = "schema", "name", "description", "strict"
        wrapper = checks.mapping("response_format.json_schema", shape.get("json_schema"), known)
        found.append(("json_schema", wrapper.get("schema", {})))
    elif "json_schema" in shape:
        checks.refuse("response_format.type", "json_schema, since there is one", kind)
    found += [(_GUIDED[f"guided_{name}"], value) for name, value in structured.items()]
    if len(found) > 1:
        checks.refuse("the number of constraints on the text", "1 at most", len(found))
    return dict(found)
