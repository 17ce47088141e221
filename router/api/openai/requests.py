"""Parses the body of an OpenAI completion or chat call into our own Requests.

A field that could change the answer is honoured or refused, and never ignored.
"""

import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.aliases import read_constraint
from nanoserve.common.api.chat import MAX_TOOLS, Chat
from nanoserve.common.api.request import MAX_LABEL_LENGTH, Prompt, Request
from nanoserve.common.api.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.openai.unused_fields import (
    FIXED_VALUES,
    HINTS,
    REFUSED,
    check_fixed_value,
    refuse_unsupported,
)

_MAX_CHOICES_PER_CALL = 256
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default, which applies only to /v1/completions
_MAX_EXACT_FLOAT = 2**53

# These go into SamplingParams under their own names. llama.cpp has `grammar` too.
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_SAMPLING_FIELDS -= {"logprobs", "strict_schema", "json_schema", "regex", "choice"}
# These go into Request under their own names.
_REQUEST_FIELDS = "model", "priority", "first_token_target_ms", "cache_salt"
# Both routes accept these.
_SHARED_FIELDS = {
    *_SAMPLING_FIELDS,
    *_REQUEST_FIELDS,
    *HINTS,
    *FIXED_VALUES,
    *REFUSED,
    "best_of",
    "continue_final_message",
    "echo",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "logprobs",
    "max_completion_tokens",
    "request_id",
    "response_format",
    "return_token_ids",
    "stream",
    "stream_options",
    "structured_outputs",
}
_STREAM_OPTIONS = "include_usage", "continuous_usage_stats", "include_obfuscation"
# These go into Chat under their own names.
_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "continue_final_message",
    "reasoning_effort",
)
CHAT_FIELDS = (
    "messages",
    "chat_template_kwargs",
    "add_generation_prompt",
    "functions",
    "function_call",
    *_CHAT_OPTIONS,
)


@dataclass(frozen=True, kw_only=True)
class OpenAiCall:
    """A parsed body: the requests to run, and the options that shape the reply."""

    id: str
    requests: list[Request]  # one for each prompt
    is_chat: bool
    is_streamed: bool
    includes_usage: bool  # a stream ends with a chunk that holds the usage
    has_continuous_usage: bool  # every chunk holds the usage so far
    echoes: bool  # each choice's text starts with its prompt
    returns_token_ids: bool
    returns_prompt_logprobs: bool
    uses_functions: bool  # it has the older `functions`, so a call comes as `function_call`


def known_fields(is_chat: bool) -> set[str]:
    """Returns every field that /v1/chat/completions, or else /v1/completions, accepts."""
    if is_chat:
        return {*_SHARED_FIELDS, *CHAT_FIELDS, "top_logprobs", "truncation"}
    return {*_SHARED_FIELDS, "prompt"}


def parse_call(body: object, is_chat: bool, priority: int = 0, label: str = "") -> OpenAiCall:
    """`priority` applies if the body has none of its own. So does an id made of `label`."""
    given = checks.mapping("the request", body, known_fields(is_chat))
    given = {name: _whole_float_to_int(value) for name, value in given.items()}
    params = _parse_sampling_params(given, is_chat)
    num_choices = params.n or 1
    _check_unsupported_fields(given, num_choices, is_chat)

    prompts = [parse_chat(given)] if is_chat else _parse_prompts(given.get("prompt"))
    total_choices = len(prompts) * num_choices
    checks.at_most("prompt", "the number of prompts times n", total_choices, _MAX_CHOICES_PER_CALL)

    id_prefix = "chatcmpl" if is_chat else "cmpl"
    default_id = f"{id_prefix}-{label or uuid.uuid4().hex}"[:MAX_LABEL_LENGTH]
    call_id = given.get("request_id") or default_id
    request_fields = _pick(given, _REQUEST_FIELDS)
    request_fields.setdefault("priority", priority)
    stream = checks.mapping("stream_options", given.get("stream_options", {}), _STREAM_OPTIONS)
    return OpenAiCall(
        id=call_id,
        requests=[Request(prompt, params, call_id, **request_fields) for prompt in prompts],
        is_chat=is_chat,
        is_streamed=_flag(given, "stream"),
        includes_usage=_flag(stream, "include_usage", "stream_options."),
        has_continuous_usage=_flag(stream, "continuous_usage_stats", "stream_options."),
        echoes=_flag(given, "echo"),
        returns_token_ids=_flag(given, "return_token_ids"),
        returns_prompt_logprobs="prompt_logprobs" in given,
        uses_functions=bool(given.get("functions")),
    )


def parse_chat(given: Mapping[str, Any]) -> Chat:
    truncation = given.get("truncation", "disabled")
    if truncation not in ("auto", "disabled"):
        checks.refuse("truncation", "'auto' or 'disabled'", truncation)
    arguments = checks.json_object("chat_template_kwargs", given.get("chat_template_kwargs", {}))
    return Chat(
        given.get("messages", []),
        template_arguments=_pick(given, ["add_generation_prompt"]) | arguments,
        drop_oldest_turns=truncation == "auto",
        **_pick(given, _CHAT_OPTIONS) | _functions_as_tools(given),
    )


def _functions_as_tools(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Chat's options for `functions` and `function_call`, which tools have replaced."""
    options: dict[str, Any] = {}
    functions = checks.items("functions", given.get("functions"), MAX_TOOLS)
    if functions:
        if given.get("tools"):
            raise checks.invalid("functions", "functions and tools cannot go together")
        options["tools"] = [{"type": "function", "function": each} for each in functions]
        # The reply has room for only one call.
        check_fixed_value("parallel_tool_calls", given.get("parallel_tool_calls"), False)
        options["parallel_tool_calls"] = False
    if "function_call" in given:
        if "tool_choice" in given:
            message = "function_call and tool_choice cannot go together"
            raise checks.invalid("function_call", message)
        choice = given["function_call"]
        options["tool_choice"] = choice if isinstance(choice, str) else {"function": choice}
    return options


def _parse_prompts(value: Any) -> list[Prompt]:
    """`value` is a string, a list of token ids, or a list of several of either."""
    if value is None or value == []:
        raise NanoserveError(Reason.EMPTY_PROMPT, "the request has no prompt", field="prompt")
    is_several = isinstance(value, list) and isinstance(value[0], str | list)
    prompts: list[Prompt] = value if is_several else [value]
    for prompt in prompts:
        # Only the first id is looked at here. The text pipeline checks them all.
        is_token_ids = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], int))
        if not (is_token_ids or isinstance(prompt, str)):
            checks.refuse("prompt", "a string, token ids, or a list of either", value)
    return prompts


def _parse_sampling_params(given: Mapping[str, Any], is_chat: bool) -> SamplingParams:
    options = _pick(given, _SAMPLING_FIELDS) | read_constraint(given)
    if "max_completion_tokens" in given:
        options["max_tokens"] = given["max_completion_tokens"]

    if is_chat:
        # In a chat, `logprobs` is a flag, and `top_logprobs` is the number.
        num_top = checks.integer("top_logprobs", given.get("top_logprobs"), 0, MAX_TOP_LOGPROBS)
        if _flag(given, "logprobs"):
            options["logprobs"] = num_top or 0
        elif num_top:
            checks.refuse("logprobs", "true, since top_logprobs is set", given.get("logprobs"))
        return SamplingParams(**options)

    min_tokens = checks.integer("min_tokens", given.get("min_tokens"), 0, 2**31 - 1) or 0
    options.setdefault("max_tokens", max(_DEFAULT_COMPLETION_TOKENS, min_tokens))
    # In a completion, `logprobs` is the number, and false is accepted for none.
    logprobs = given.get("logprobs", False)
    if logprobs is not False:
        options["logprobs"] = logprobs
        if given.get("echo"):
            options.setdefault("prompt_logprobs", logprobs)
    return SamplingParams(**options)


def _check_unsupported_fields(given: Mapping[str, Any], num_choices: int, is_chat: bool) -> None:
    refuse_unsupported(given, REFUSED)
    other_routes_flag = "echo" if is_chat else "continue_final_message"
    fixed = FIXED_VALUES | {"best_of": num_choices, other_routes_flag: False}
    for name, only_value in fixed.items():
        check_fixed_value(name, given.get(name), only_value)
    if given.get("echo") and "truncate_prompt_tokens" in given:
        # The echo would not be the prompt that the model saw, and that its logprobs describe.
        raise checks.invalid("echo", "echo and truncate_prompt_tokens cannot go together")


def _whole_float_to_int(value: object) -> object:
    """Data frames and some languages write 2 as 2.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
        return int(value)
    return value


def _pick(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Returns those of the named fields that are given."""
    return {name: given[name] for name in names if name in given}


def _flag(given: Mapping[str, Any], name: str, prefix: str = "") -> bool:
    return checks.flag(prefix + name, given.get(name))
