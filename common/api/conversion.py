"""Converts requests and answers to and from the public protobuf messages.

The router reads requests and writes answers. The Python clients do the opposite.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, cast

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_MESSAGES, MAX_TOOLS, Chat, Json, text_of
from nanoserve.common.api.completion import (
    Completion,
    FinishReason,
    Logprob,
    TextToken,
    ToolCall,
    Usage,
)
from nanoserve.common.api.request import ChoiceSoFar, Prompt, Request
from nanoserve.common.api.sampling_params import MAX_CHOICES, sampling_from_proto, sampling_to_proto
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos import inference_pb2 as pb

_FINISH_CODES: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_FINISH_REASONS = {code: reason for reason, code in _FINISH_CODES.items()}
_TOOL_CHOICE_CODES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "none": pb.TOOL_CHOICE_NONE,
    "required": pb.TOOL_CHOICE_REQUIRED,
}
_TOOL_CHOICES = {code: name for name, code in _TOOL_CHOICE_CODES.items()}


def prompt_from_proto(message: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    match message.WhichOneof("input"):
        case "prompt":
            return message.prompt
        case "chat":
            # Many of its strings are JSON, so they are bounded together.
            checks.json_size("chat", message.chat.SerializeToString())
            return _chat_from_proto(message.chat)
        case "token_ids":
            return cast(pb.GenerateRequest, message).token_ids.ids
    raise NanoserveError(
        Reason.EMPTY_PROMPT, "the request has no prompt, token_ids or chat", field="prompt"
    )


def prompt_to_proto(prompt: Prompt) -> dict[str, Any]:
    """Returns the member of a request's `input` oneof, as a keyword argument for the message."""
    if isinstance(prompt, str):
        return {"prompt": checks.text("prompt", prompt)}
    if isinstance(prompt, Chat):
        return {"chat": _chat_to_proto(prompt)}
    return {"token_ids": {"ids": checks.token_ids("token_ids", prompt)}}


def request_from_proto(message: pb.GenerateRequest) -> Request:
    choices = checks.items("resume_choices", message.resume_choices, MAX_CHOICES)
    resumed = [ChoiceSoFar(choice.token_ids, choice.is_finished) for choice in choices]
    if message.resume_token_ids:
        if choices:
            first_ids = message.resume_token_ids[:3]
            checks.refuse("resume_token_ids", "empty when resume_choices is set", first_ids)
        resumed = [ChoiceSoFar(message.resume_token_ids)]
    first_token_target_ms = None
    if message.HasField("first_token_target_ms"):
        first_token_target_ms = message.first_token_target_ms
    return Request(
        prompt=prompt_from_proto(message),
        sampling=sampling_from_proto(message.sampling),
        request_id=message.request_id,
        model=message.model,
        priority=message.priority,
        first_token_target_ms=first_token_target_ms,
        cache_salt=message.cache_salt,
        fingerprint=message.fingerprint,
        resumed=resumed,
    )


def request_to_proto(request: Request) -> pb.GenerateRequest:
    return pb.GenerateRequest(
        sampling=sampling_to_proto(request.sampling),
        request_id=request.request_id,
        model=request.model,
        priority=request.priority,
        first_token_target_ms=request.first_token_target_ms,
        cache_salt=request.cache_salt,
        fingerprint=request.fingerprint,
        **prompt_to_proto(request.prompt),
    )


def answer_to_proto(answer: Completion, model: str) -> pb.GenerateResponse:
    response = pb.GenerateResponse(**_request_fields(answer, model), usage=_usage_to_proto(answer))
    _write_logprobs(answer.prompt_logprobs, response.prompt_logprobs)
    for choice in answer.choices:
        _write_choice(choice, response.choices.add())
    return response


def piece_to_proto(piece: Completion, model: str, is_first: bool) -> pb.GenerateStreamResponse:
    if is_first:
        response = pb.GenerateStreamResponse(**_request_fields(piece, model))
        _write_logprobs(piece.prompt_logprobs, response.prompt_logprobs)
    else:
        response = pb.GenerateStreamResponse()
    _write_choice(piece, response.delta)
    usage = _usage_to_proto(piece)
    if usage:
        response.usage.CopyFrom(usage)
    return response


def piece_from_proto(message: pb.GenerateStreamResponse, request: pb.GenerateRequest) -> Completion:
    """`request` supplies the id, seed and fingerprint, which only a stream's first message has."""
    delta = message.delta
    tool_calls = tuple(
        ToolCall(call.index, call.id, call.name, call.arguments_json) for call in delta.tool_calls
    )
    stop_field = delta.WhichOneof("matched_stop")
    usage = None
    if message.HasField("usage"):
        counts = message.usage
        usage = Usage(counts.prompt_tokens, counts.completion_tokens, counts.cached_tokens)
    return Completion(
        request_id=request.request_id,
        seed=request.sampling.seed,
        fingerprint=request.fingerprint,
        index=delta.index,
        text=delta.text,
        token_ids=list(delta.token_ids),
        reasoning=delta.reasoning,
        tool_calls=tool_calls,
        logprobs=_logprobs_from_proto(delta.logprobs),
        text_tokens=tuple(TextToken(token.position, token.text) for token in delta.text_tokens),
        finish_reason=_FINISH_REASONS.get(delta.finish_reason),
        stop_reason=getattr(delta, stop_field) if stop_field else None,
        prompt_logprobs=_logprobs_from_proto(message.prompt_logprobs),
        dropped_messages=message.dropped_messages,
        usage=usage,
    )


def _request_fields(piece: Completion, model: str) -> dict[str, Any]:
    """The fields of a reply that describe the whole request, and that a stream sends once."""
    return {
        "request_id": piece.request_id,
        "model": model,
        "seed": piece.seed,
        "fingerprint": piece.fingerprint,
        "dropped_messages": piece.dropped_messages,
    }


def _usage_to_proto(piece: Completion) -> pb.Usage | None:
    # A client takes the usage as the sign that the answer is complete, so a failure has none.
    if piece.usage is None or piece.error:
        return None
    return pb.Usage(**asdict(piece.usage))


def _write_choice(piece: Completion, choice: pb.Choice) -> None:
    choice.index = piece.index
    choice.text = piece.text
    choice.reasoning = piece.reasoning
    choice.token_ids.extend(piece.token_ids)
    if piece.logprobs:
        _write_logprobs(piece.logprobs, choice.logprobs)
    for token in piece.text_tokens:
        choice.text_tokens.add(position=token.position, text=token.text)
    for call in piece.tool_calls:
        choice.tool_calls.add(
            index=call.index, id=call.id, name=call.name, arguments_json=call.arguments
        )
    if piece.finish_reason in _FINISH_CODES:
        choice.finish_reason = _FINISH_CODES[piece.finish_reason]
        if isinstance(piece.stop_reason, str):
            choice.stop_string = piece.stop_reason
        elif piece.stop_reason is not None:
            choice.stop_token_id = piece.stop_reason


def _write_logprobs(
    logprobs: Iterable[Logprob], field: "RepeatedCompositeFieldContainer[pb.Logprob]"
) -> None:
    """Adds them in place, because a message that stands alone takes ten times the memory."""
    for entry in logprobs:
        added = field.add(token_id=entry.token_id, token=entry.token, logprob=entry.logprob)
        if entry.top:
            _write_logprobs(entry.top, added.top)


def _logprobs_from_proto(logprobs: Iterable[pb.Logprob]) -> tuple[Logprob, ...]:
    return tuple(
        Logprob(
            token_id=entry.token_id,
            token=entry.token,
            logprob=entry.logprob if entry.HasField("logprob") else None,
            top=_logprobs_from_proto(entry.top),
        )
        for entry in logprobs
    )


def _chat_from_proto(chat: pb.Chat) -> Chat:
    tool_choice = _tool_choice_from_proto(chat)
    messages = checks.items("messages", chat.messages, MAX_MESSAGES)
    tools = checks.items("tools", chat.tools, MAX_TOOLS)
    arguments = checks.json_object("template_arguments_json", chat.template_arguments_json or {})
    return Chat(
        [_message_from_proto(f"messages[{i}]", each) for i, each in enumerate(messages)],
        tools=[_tool_from_proto(f"tools[{i}]", each) for i, each in enumerate(tools)],
        tool_choice=tool_choice,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        template_arguments=arguments,
        drop_oldest_turns=chat.drop_oldest_turns,
        continue_final_message=chat.continue_final_message,
        reasoning_effort=chat.reasoning_effort or None,
        allowed_tools=chat.allowed_tools.values if chat.HasField("allowed_tools") else None,
    )


def _tool_choice_from_proto(chat: pb.Chat) -> str | Json:
    is_named = chat.tool_choice == pb.TOOL_CHOICE_NAMED
    if bool(chat.tool_name) != is_named:
        checks.refuse("tool_name", "set with TOOL_CHOICE_NAMED, and only then", chat.tool_name)
    if is_named:
        return {"function": {"name": chat.tool_name}}
    code = chat.tool_choice or pb.TOOL_CHOICE_AUTO
    # An unknown code is passed on as text, for Chat to reject.
    return _TOOL_CHOICES.get(code, str(code))


def _message_from_proto(name: str, message: pb.Message) -> Json:
    if message.openai_json:
        return _openai_json_from_proto(name, message)
    converted: dict[str, Any] = {"role": message.role, "content": message.content}
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
    converted |= {key: text for key, text in optional.items() if text}
    if message.tool_calls:
        converted["content"] = message.content or None
        converted["tool_calls"] = [
            {
                "id": call.id or None,
                "function": {"name": call.name, "arguments": call.arguments_json},
            }
            for call in checks.items(f"{name}.tool_calls", message.tool_calls, MAX_TOOLS)
        ]
    return converted


def _tool_from_proto(name: str, tool: pb.Tool) -> Json:
    if tool.openai_json:
        return _openai_json_from_proto(name, tool)
    function = {
        "name": tool.name,
        "description": tool.description or None,
        "parameters": tool.parameters_json or None,
        "strict": tool.strict,
    }
    return {"function": function}


def _openai_json_from_proto(name: str, item: pb.Message | pb.Tool) -> Json:
    for field, value in item.ListFields():
        if field.name != "openai_json":
            checks.refuse(f"{name}.{field.name}", "unset beside openai_json", value)
    parsed: Json = checks.parse_json(f"{name}.openai_json", item.openai_json)
    return parsed  # Chat checks the rest


def _chat_to_proto(chat: Chat) -> pb.Chat:
    converted = pb.Chat(
        messages=[_message_to_proto(message) for message in chat.messages],
        tools=[_tool_to_proto(tool) for tool in chat.tools],
        tool_choice=_TOOL_CHOICE_CODES.get(str(chat.tool_choice), pb.TOOL_CHOICE_NAMED),
        tool_name=chat.tool_name or "",
        parallel_tool_calls=chat.parallel_tool_calls,
        template_arguments_json=json.dumps(chat.template_arguments),
        drop_oldest_turns=chat.drop_oldest_turns,
        continue_final_message=chat.continue_final_message,
        reasoning_effort=chat.reasoning_effort or "",
        allowed_tools=None if chat.allowed_tools is None else pb.Strings(values=chat.allowed_tools),
    )
    # The typed fields cannot hold text parts, empty values or the order of keys. A message or tool
    # that they would change is sent as JSON.
    received = _chat_from_proto(converted)
    items: list[pb.Message | pb.Tool] = [*converted.messages, *converted.tools]
    originals = map(json.dumps, [*chat.messages, *chat.tools])
    copies = map(json.dumps, [*received.messages, *received.tools])
    for item, original, copy in zip(items, originals, copies, strict=True):
        if copy != original:
            item.Clear()
            item.openai_json = original
    return converted


def _message_to_proto(message: Json) -> pb.Message:
    converted = pb.Message(
        role=message["role"],
        content=text_of(message),
        name=message.get("name", ""),
        tool_call_id=message.get("tool_call_id", ""),
        reasoning=message.get("reasoning_content", ""),
    )
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = function["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments)
        converted.tool_calls.add(id=call.get("id"), name=function["name"], arguments_json=arguments)
    return converted


def _tool_to_proto(tool: Json) -> pb.Tool:
    function = tool["function"]
    return pb.Tool(
        name=function["name"],
        description=function.get("description", ""),
        parameters_json=json.dumps(function["parameters"]) if "parameters" in function else "",
        strict=function.get("strict", False),
    )
