"""Formats whole answers, or their pieces, as the JSON of OpenAI's replies."""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from nanoserve.common.api.completion import Completion, Logprob, ToolCall, Usage, is_large
from nanoserve.router.api.large_json import LazyList
from nanoserve.router.api.openai.requests import OpenAiCall

Body = dict[str, Any]

_MIN_LOGPROB = -9999.0  # JSON has no infinity
_LOGPROBS_BATCH_SIZE = 32  # positions, each of which may have 21 tokens


class Reply:
    """Formats the reply to one call, either with `whole` or with `chunks` for each piece.

    A call may have several prompts. Their choices are numbered together, prompt by prompt.
    """

    def __init__(
        self, call: OpenAiCall, model: str, prompt_texts: Sequence[str] = (), is_lazy: bool = False
    ) -> None:
        """`prompt_texts` are needed only for a call that echoes them.

        If `is_lazy`, the bodies hold LazyLists, and each must be written before the next is made.
        """
        self._call = call
        self._prompt_texts = prompt_texts
        self._is_lazy = is_lazy
        self._params = call.requests[0].sampling
        # The whole reply, or every chunk of it, starts with these.
        self._common_fields: Body = {
            "id": call.id,
            "object": _object_type(call),
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_logprobs: dict[int, Sequence[Logprob]] = {}  # by the prompt's index
        # For each choice that has started, this is the offset of its next token in its text.
        self._text_offsets: dict[int, int] = {}
        self._unshown_logprobs: defaultdict[int, _UnshownLogprobs] = defaultdict(_UnshownLogprobs)

    def whole(self, answers: Sequence[Completion]) -> Body:
        """Returns the reply of a call that is not streamed, from one answer for each prompt."""
        self._common_fields["system_fingerprint"] = answers[0].fingerprint
        choices = (
            self._choice(prompt_index, choice)
            for prompt_index, answer in enumerate(answers)
            for choice in answer.choices
        )
        return {
            **self._common_fields,
            "choices": self._list(choices, batch_size=None),
            "usage": usage_body([answer.usage for answer in answers if answer.usage]),
            **self._first_chunk_fields(answers[0]),
        }

    def chunks(self, prompt_index: int, piece: Completion) -> list[Body]:
        """Returns the events to send for one piece of a streamed call."""
        self._common_fields["system_fingerprint"] = piece.fingerprint
        is_first_chunk = not self._text_offsets
        chunks = []
        if self._call.is_chat and piece.index not in self._text_offsets:
            # The role goes in a chunk of its own, as OpenAI sends it, because OpenAI's client
            # duplicates any tool calls or logprobs of a first chunk when it accumulates a stream.
            empty = Completion(request_id="", seed=0, index=piece.index, text="", token_ids=[])
            chunks.append({**self._common_fields, "choices": [self._choice(prompt_index, empty)]})
        chunks.append({**self._common_fields, "choices": [self._choice(prompt_index, piece)]})
        if is_first_chunk:
            chunks[0] |= self._first_chunk_fields(piece)
        return chunks

    def is_large(self, prompt_index: int, piece: Completion) -> bool:
        """Whether the next piece, or a whole answer, should be written off the event loop."""
        call = self._call
        if call.echoes or call.returns_prompt_logprobs:
            index = prompt_index * (self._params.n or 1) + piece.index
            if index not in self._text_offsets:
                return True  # Each choice starts with its prompt.
        # Tokens alone are quick to write, unless there are several choices of them.
        return bool(piece.logprobs or not call.is_streamed) and is_large(piece)

    def usage_chunk(self, usages: Sequence[Usage]) -> Body:
        return {**self._common_fields, "choices": [], "usage": usage_body(usages)}

    def _list(self, items: Iterable[Any], batch_size: int | None = _LOGPROBS_BATCH_SIZE) -> object:
        return LazyList(items, batch_size) if self._is_lazy else list(items)

    def _first_chunk_fields(self, piece: Completion) -> Body:
        """Returns our additions to OpenAI's reply, which a stream sends only once."""
        fields: Body = {"seed": piece.seed}
        if piece.dropped_messages:
            fields["dropped_messages"] = piece.dropped_messages
        if self._call.is_chat and self._call.returns_prompt_logprobs:
            fields["prompt_logprobs"] = self._list(map(_by_token_id, piece.prompt_logprobs))
        return fields

    def _choice(self, prompt_index: int, piece: Completion) -> Body:
        """Returns an entry of `choices`, for a whole choice or for a piece of one."""
        call = self._call
        index = prompt_index * (self._params.n or 1) + piece.index
        is_first = index not in self._text_offsets
        if is_first:
            self._text_offsets[index] = 0
            # Only a request's first piece has these, and each of its choices shows them.
            self._prompt_logprobs.setdefault(prompt_index, piece.prompt_logprobs)

        choice: Body = {"index": index, "logprobs": None, "finish_reason": piece.finish_reason}
        wants_logprobs = self._params.logprobs is not None
        if call.is_chat:
            choice["delta" if call.is_streamed else "message"] = self._message(piece, is_first)
            has_entries = piece.logprobs if call.returns_token_ids else piece.text_tokens
            if wants_logprobs:
                entries = self._content_logprobs(index, piece)
                if has_entries or not call.is_streamed:
                    choice["logprobs"] = {"content": self._list(map(_chat_logprob, entries))}
        else:
            text = piece.text
            logprobs = [piece.logprobs]
            if is_first and call.echoes:
                text = self._prompt_texts[prompt_index] + text
                logprobs = [self._prompt_logprobs[prompt_index], piece.logprobs]
            choice["text"] = text
            if wants_logprobs:
                choice["logprobs"] = self._completion_logprobs(index, logprobs)
            if is_first and call.returns_prompt_logprobs:
                prompt_logprobs = self._prompt_logprobs[prompt_index]
                choice["prompt_logprobs"] = self._list(map(_by_token_id, prompt_logprobs))

        if piece.finish_reason:
            choice["stop_reason"] = piece.stop_reason
            if piece.finish_reason == "error":
                choice["finish_reason"] = None  # the error itself is the next event
            elif piece.finish_reason == "tool_calls" and call.uses_functions:
                choice["finish_reason"] = "function_call"
        if call.returns_token_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _message(self, piece: Completion, is_first: bool) -> Body:
        """Returns a chat choice's `message`, or its `delta` in a stream."""
        message: Body = {"role": "assistant"} if is_first else {}
        has_only_calls = piece.tool_calls and not piece.text
        message["content"] = None if has_only_calls else piece.text
        if piece.reasoning:
            # Clients know it by either name.
            message["reasoning"] = piece.reasoning
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls and self._call.uses_functions:
            only_call = _tool_call(piece.tool_calls[0], is_streamed=False)
            message["function_call"] = only_call["function"]
        elif piece.tool_calls:
            is_streamed = self._call.is_streamed
            message["tool_calls"] = [_tool_call(each, is_streamed) for each in piece.tool_calls]
        return message

    def _content_logprobs(self, choice_index: int, piece: Completion) -> Iterable[Logprob]:
        """Returns a chat's new logprobs. As at OpenAI, their bytes join to the message's content.

        A caller that asks for the token ids gets an entry for each id instead, as from vLLM.
        """
        if self._call.returns_token_ids:
            return piece.logprobs
        unshown = self._unshown_logprobs[choice_index]
        unshown.add(piece.logprobs)
        return (replace(unshown.at(each.position), token=each.text) for each in piece.text_tokens)

    def _completion_logprobs(self, choice_index: int, runs: Sequence[Sequence[Logprob]]) -> Body:
        """Returns logprobs as /v1/completions has them: in four lists with an entry per token."""
        tokens = []
        logprobs = []
        offsets = []
        for entry in chain(*runs):
            tokens.append(_token_text(entry))
            logprobs.append(_finite_logprob(entry))
            offsets.append(self._text_offsets[choice_index])
            self._text_offsets[choice_index] += _num_characters(entry.token)
        return {
            "tokens": self._list(tokens),
            "token_logprobs": self._list(logprobs),
            "top_logprobs": self._list(map(_top_logprobs_by_text, chain(*runs))),
            "text_offset": offsets,
        }


class _UnshownLogprobs:
    """Keeps a chat choice's logprobs until its text, which can lag behind, has passed them."""

    def __init__(self) -> None:
        self._runs: deque[Sequence[Logprob]] = deque()
        self._start = 0  # the position of the first run's first token

    def add(self, run: Sequence[Logprob]) -> None:
        self._runs.append(run)

    def at(self, position: int) -> Logprob:
        """Positions must be asked for in order."""
        while position >= self._start + len(self._runs[0]):
            self._start += len(self._runs.popleft())
        return self._runs[0][position - self._start]


def usage_body(usages: Sequence[Usage]) -> Body:
    """Returns the sum of the requests' usages."""
    prompt_tokens = sum(usage.prompt_tokens for usage in usages)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }


def _object_type(call: OpenAiCall) -> str:
    if not call.is_chat:
        return "text_completion"
    return "chat.completion.chunk" if call.is_streamed else "chat.completion"


def _tool_call(call: ToolCall, is_streamed: bool) -> Body:
    body: Body = {"index": call.index} if is_streamed else {}
    if not call.id:  # a call's later pieces only add to its arguments
        return body | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return body | {"id": call.id, "type": "function", "function": function}


def _chat_logprob(entry: Logprob) -> Body:
    def describe(each: Logprob) -> Body:
        return {
            "token": _token_text(each),
            "logprob": _finite_logprob(each),
            "bytes": list(each.token),
        }

    return describe(entry) | {"top_logprobs": [describe(each) for each in entry.top]}


def _top_logprobs_by_text(entry: Logprob) -> Body | None:
    """Lists the likeliest tokens at a position, and the actual one. The first position has none."""
    if entry.logprob is None:
        return None
    return {_token_text(each): _finite_logprob(each) for each in (*entry.top, entry)}


def _by_token_id(entry: Logprob) -> Body | None:
    """Returns the logprobs at one position of a prompt as vLLM does: in a mapping by token id.

    The prompt's own token comes first. It has a `rank` only if it is among the likeliest.
    """

    def describe(entry: Logprob, place: int | None) -> Body:
        return {
            "logprob": _finite_logprob(entry),
            "rank": place,
            "decoded_token": _token_text(entry),
        }

    if entry.logprob is None:
        return None
    by_id = {str(entry.token_id): describe(entry, None)}
    for place, top_entry in enumerate(entry.top, start=1):
        by_id[str(top_entry.token_id)] = describe(top_entry, place)
    return by_id


def _token_text(entry: Logprob) -> str:
    try:
        return entry.token.decode()
    except UnicodeDecodeError:  # the token is a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)


def _num_characters(utf8: bytes) -> int:
    """Counts the characters that start in these bytes. Continuation bytes look like 10xxxxxx."""
    return len([byte for byte in utf8 if byte & 0xC0 != 0x80])


def _finite_logprob(entry: Logprob) -> float | None:
    if entry.logprob is None or entry.logprob > _MIN_LOGPROB:
        return entry.logprob
    return _MIN_LOGPROB
