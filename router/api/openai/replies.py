"""From answers, or their pieces, to a reply's JSON."""

import time
from collections.abc import Sequence
from typing import Any

from nanoserve.common.api.completion import Completion, Logprob, ToolCall, Usage
from nanoserve.common.errors import NanoserveError
from nanoserve.router.api.openai.requests import Call

Body = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Reply:
    def __init__(self, call: Call, model: str, prompt_texts: Sequence[str] = ()) -> None:
        """`prompt_texts` are needed only for a call that echoes them."""
        self._call, self._prompt_texts = call, prompt_texts
        self._params = call.requests[0].sampling
        kind = "chat.completion.chunk" if call.is_streamed else "chat.completion"
        self._head: Body = {
            "id": call.id,
            "object": kind if call.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_logprobs: dict[int, Sequence[Logprob]] = {}  # by prompt
        self._offsets: dict[int, int] = {}  # by choice, once it has begun: of the next token's text

    def whole(self, answers: Sequence[Completion]) -> Body:
        self._head["system_fingerprint"] = answers[0].fingerprint
        choices = [
            self._choice(prompt, choice)
            for prompt, answer in enumerate(answers)
            for choice in answer.choices
        ]
        usage = usage_body([answer.usage for answer in answers if answer.usage])
        return {**self._head, "choices": choices, "usage": usage, **self._opening(answers[0])}

    def chunks(self, prompt: int, piece: Completion) -> list[Body]:
        self._head["system_fingerprint"] = piece.fingerprint
        opening, pieces = {} if self._offsets else self._opening(piece), [piece]
        # The role goes alone, as OpenAI sends it: its client counts a first chunk's lists twice.
        if self._call.is_chat and piece.index not in self._offsets:
            pieces.insert(
                0, Completion(request_id="", seed=0, index=piece.index, text="", token_ids=[])
            )
        chunks = [{**self._head, "choices": [self._choice(prompt, each)]} for each in pieces]
        chunks[0] |= opening
        return chunks

    def usage_chunk(self, usages: Sequence[Usage]) -> Body:
        return {**self._head, "choices": [], "usage": usage_body(usages)}

    def _opening(self, piece: Completion) -> Body:
        extras: Body = {"seed": piece.seed}
        if piece.dropped_messages:
            extras["dropped_messages"] = piece.dropped_messages
        if self._call.is_chat and self._call.returns_prompt_logprobs:
            extras["prompt_logprobs"] = _ranked(piece.prompt_logprobs)
        return extras

    def _choice(self, prompt: int, piece: Completion) -> Body:
        call, index = self._call, prompt * (self._params.n or 1) + piece.index
        is_first = index not in self._offsets
        choice: Body = {"index": index, "logprobs": None, "finish_reason": piece.finish_reason}
        if is_first:
            self._offsets[index] = 0
            self._prompt_logprobs.setdefault(prompt, piece.prompt_logprobs)
        if call.is_chat:
            choice["delta" if call.is_streamed else "message"] = self._message(piece, is_first)
            if self._params.logprobs is not None and (piece.logprobs or not call.is_streamed):
                choice["logprobs"] = {"content": [_chat_logprob(each) for each in piece.logprobs]}
        else:
            echoes = call.echoes and is_first
            choice["text"] = self._prompt_texts[prompt] + piece.text if echoes else piece.text
            if self._params.logprobs is not None:
                echoed = self._prompt_logprobs[prompt] if echoes else ()
                choice["logprobs"] = self._text_logprobs(index, [*echoed, *piece.logprobs])
            if is_first and call.returns_prompt_logprobs:
                choice["prompt_logprobs"] = _ranked(self._prompt_logprobs[prompt])
        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
            if piece.finish_reason == "error":  # the error itself comes next
                choice["finish_reason"] = None
        if call.returns_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _message(self, piece: Completion, is_first: bool) -> Body:
        is_streamed = self._call.is_streamed
        message: Body = {"role": "assistant"} if is_first else {}
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [_tool_call(each, is_streamed) for each in piece.tool_calls]
        return message

    def _text_logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Body:
        offsets = []
        for each in logprobs:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.token)  # characters
        return {
            "tokens": [_spelling(each) for each in logprobs],
            "token_logprobs": [_finite(each) for each in logprobs],
            "top_logprobs": [
                None
                if each.logprob is None
                else {_spelling(x): _finite(x) for x in (*each.top, each)}
                for each in logprobs
            ],
            "text_offset": offsets,
        }


def usage_body(usages: Sequence[Usage]) -> Body:
    prompt = sum(each.prompt_tokens for each in usages)
    completion = sum(each.completion_tokens for each in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in usages)},
    }


def error_body(error: NanoserveError) -> Body:
    status = error.reason.http_status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.reason}}


def _tool_call(call: ToolCall, is_streamed: bool) -> Body:
    body: Body = {"index": call.index} if is_streamed else {}
    if not call.id:
        return body | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return body | {"id": call.id, "type": "function", "function": function}


def _chat_logprob(logprob: Logprob) -> Body:
    def plain(each: Logprob) -> Body:
        return {"token": _spelling(each), "logprob": _finite(each), "bytes": list(each.token)}

    return plain(logprob) | {"top_logprobs": [plain(each) for each in logprob.top]}


def _ranked(logprobs: Sequence[Logprob]) -> list[Body | None]:
    """vLLM's shape. The prompt's own token comes first, with a rank only if it is in the top."""

    def place(own: Logprob) -> Body:
        return {
            str(each.token_id): {
                "logprob": _finite(each),
                "rank": rank or None,
                "decoded_token": _spelling(each),
            }
            for rank, each in enumerate((own, *own.top))
        }

    return [None if each.logprob is None else place(each) for each in logprobs]


def _spelling(logprob: Logprob) -> str:
    try:
        return logprob.token.decode()
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.token)


def _finite(each: Logprob) -> float | None:
    return (
        each.logprob if each.logprob is None or each.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
    )
