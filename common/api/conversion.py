"""Requests and answers to and from the public protobuf messages."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, cast

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_MESSAGES, MAX_TOOLS, Chat, Json
from nanoserve.common.api.completion import Completion, FinishReason, Logprob, ToolCall, Usage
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
            return _chat_from_proto(message.chat)
        case "token_ids":
            return cast(pb.GenerateRequest, message).token_ids.ids
    raise NanoserveError(Reason.EMPTY_PROMPT, "the request has no prompt, token_ids or chat")


def prompt_to_proto(prompt: Prompt) -> dict[str, Any]:
    """The one field of a request that holds it."""
    if isinstance(prompt, str):
        return {"prompt": checks.text("prompt", prompt)}
    if isinstance(prompt, Chat):
        return {"chat": _chat_to_proto(prompt)}
    return {"token_ids": {"ids": checks.token_ids("token_ids", prompt)}}


def request_from_proto(message: pb.GenerateRequest) -> Request:
    choices = checks.items("resume_choices", message.resume_choices, MAX_CHOICES)
    resumed = [ChoiceSoFar(each.token_ids, each.is_finished) for each in choices]
    if message.resume_token_ids:
        resumed.append(ChoiceSoFar(message.resume_token_ids))
    if message.resume_token_ids and choices:
        checks.refuse(
            "resume_token_ids", "empty beside resume_choices", message.resume_token_ids[:3]
        )
    return Request(
        prompt=prompt_from_proto(message),
        sampling=sampling_from_proto(message.sampling),
        request_id=message.request_id,
        model=message.model,
        priority=message.priority,
        first_token_target_ms=message.first_token_target_ms
        if message.HasField("first_token_target_ms")
        else None,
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
    response = pb.GenerateResponse(**_opening(answer, model), usage=_usage(answer))
    for choice in answer.choices:
        _write_choice(choice, response.choices.add())
    return response


def piece_to_proto(piece: Completion, model: str, is_first: bool) -> pb.GenerateStreamResponse:
    response = pb.GenerateStreamResponse(**_opening(piece, model) if is_first else {})
    _write_choice(piece, response.delta)
    if usage := _usage(piece):
        response.usage.CopyFrom(usage)
    return response


def piece_from_proto(message: pb.GenerateStreamResponse, request: pb.GenerateRequest) -> Completion:
    delta, usage = message.delta, message.usage
    matched_stop = delta.WhichOneof("matched_stop")
    counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
    return Completion(
        request_id=request.request_id,
        seed=request.sampling.seed,
        fingerprint=request.fingerprint,
        index=delta.index,
        text=delta.text,
        token_ids=list(delta.token_ids),
        reasoning=delta.reasoning,
        tool_calls=tuple(
            ToolCall(c.index, c.id, c.name, c.arguments_json) for c in delta.tool_calls
        ),
        logprobs=_logprobs_from_proto(delta.logprobs),
        finish_reason=_FINISH_REASONS.get(delta.finish_reason),
        stop_reason=getattr(delta, matched_stop) if matched_stop else None,
        prompt_logprobs=_logprobs_from_proto(message.prompt_logprobs),
        dropped_messages=message.dropped_messages,
        usage=Usage(*counts) if message.HasField("usage") else None,
    )


def _opening(piece: Completion, model: str) -> dict[str, Any]:
    return {
        "request_id": piece.request_id,
        "model": model,
        "seed": piece.seed,
        "fingerprint": piece.fingerprint,
        "prompt_logprobs": _logprobs_to_proto(piece.prompt_logprobs),
        "dropped_messages": piece.dropped_messages,
    }


def _usage(piece: Completion) -> pb.Usage | None:
    return pb.Usage(**asdict(piece.usage)) if piece.usage and not piece.error else None


def _write_choice(piece: Completion, choice: pb.Choice) -> None:
    choice.index, choice.text, choice.reasoning = piece.index, piece.text, piece.reasoning
    choice.token_ids.extend(piece.token_ids)
    if piece.logprobs:
        choice.logprobs.extend(_logprobs_to_proto(piece.logprobs))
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


def _logprobs_to_proto(logprobs: Iterable[Logprob]) -> list[pb.Logprob]:
    return [
        pb.Logprob(
            token_id=x.token_id, token=x.token, logprob=x.logprob, top=_logprobs_to_proto(x.top)
        )
        for x in logprobs
    ]


def _logprobs_from_proto(logprobs: Iterable[pb.Logprob]) -> tuple[Logprob, ...]:
    return tuple(
        Logprob(
            x.token_id,
            x.token,
            x.logprob if x.HasField("logprob") else None,
            _logprobs_from_proto(x.top),
        )
        for x in logprobs
    )


def _chat_from_proto(chat: pb.Chat) -> Chat:
    def message(each: pb.Message) -> Json:
        calls = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in checks.items("tool_calls", each.tool_calls, MAX_TOOLS)
        ]
        texts = "role", "content", "name", "tool_call_id", "reasoning"
        return {name: getattr(each, name) for name in texts} | {"tool_calls": calls}

    def tool(each: pb.Tool) -> Json:
        plain = {name: getattr(each, name) for name in ("name", "description", "strict")}
        return {"function": plain | {"parameters": each.parameters_json or None}}

    if bool(chat.tool_name) != (chat.tool_choice == pb.TOOL_CHOICE_NAMED):
        checks.refuse("tool_name", "set with TOOL_CHOICE_NAMED, and only then", chat.tool_name)
    code = chat.tool_choice or pb.TOOL_CHOICE_AUTO
    named = {"function": {"name": chat.tool_name}} if chat.tool_name else str(code)
    return Chat(
        [message(each) for each in checks.items("messages", chat.messages, MAX_MESSAGES)],
        tools=[tool(each) for each in checks.items("tools", chat.tools, MAX_TOOLS)],
        tool_choice=_TOOL_CHOICES.get(code) or named,
        parallel_tool_calls=chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        template_arguments=checks.json_object(
            "template_arguments_json", chat.template_arguments_json or {}
        ),
        drop_oldest_turns=chat.drop_oldest_turns,
    )


def _chat_to_proto(chat: Chat) -> pb.Chat:
    message = pb.Chat(
        tool_choice=_TOOL_CHOICE_CODES.get(str(chat.tool_choice), pb.TOOL_CHOICE_NAMED),
        tool_name=chat.tool_name or "",
        parallel_tool_calls=chat.parallel_tool_calls,
        template_arguments_json=json.dumps(chat.template_arguments),
        drop_oldest_turns=chat.drop_oldest_turns,
    )
    for turn in map(dict, chat.messages):
        calls, reasoning = turn.pop("tool_calls", ()), turn.pop("reasoning_content", "")
        added = message.messages.add(**turn, reasoning=reasoning)
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            added.tool_calls.add(id=call["id"], name=name, arguments_json=text)
    for tool in (dict(each["function"]) for each in chat.tools):
        schema = json.dumps(tool.pop("parameters")) if "parameters" in tool else ""
        message.tools.add(**tool, parameters_json=schema)
    return message
