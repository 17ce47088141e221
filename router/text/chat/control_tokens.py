"""Keeps the control tokens that a caller typed as text, so that a message cannot forge a turn.

They are escaped before the chat template runs. A template can still assemble one from the caller's
text, by deleting a word from it, joining two texts, or putting brackets around one. Such a chat is
rendered again with every delimiter escaped.
"""

import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.chat.rewrites import Conversation
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.truncation import TokenLimit

_MATCHES_NOTHING = "(?!)"
# An escape is 20 times as long as a delimiter, so this limits what they add to a chat.
_MAX_ADDED_LENGTH = 1 << 24
_SEARCH_LENGTH = 1 << 15  # A search holds the GIL, so it covers this many characters at a time.
_TAG = re.compile(r"<.+>|\[.+\]")
_DELIMITER = re.compile(r"[^\w\s]")


class ControlTokenEscaper:
    """Escapes a template's input, and tokenizes its output. `mark` is new for each chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        names = tokenizer.control_ids
        self._regex = re.compile(_longest_of(names) or _MATCHES_NOTHING)
        self._max_name_length = max(map(len, names), default=0)
        # No control token can be spelt without these. Letters and "_" stay, as keys have them.
        ends = {character for name in names for character in (name[0], name[-1])}
        self._delimiters = {"|", "\N{FULLWIDTH VERTICAL LINE}", *filter(_DELIMITER.match, ends)}

    @staticmethod
    def new_mark() -> str:
        return secrets.token_hex(8)

    def escape(self, value: Any, mark: str) -> Any:
        """Returns a copy of a JSON value with the control tokens in its strings escaped."""

        added = _AddedLength()

        def escape_text(text: str) -> str:
            parts: list[str] = []
            position = 0
            for match in self._find_control_tokens(text):
                parts += text[position : match.start()], _escaped(match[0], mark)
                added.add(len(parts[-1]))
                position = match.end()
            return "".join([*parts, text[position:]])

        return _map_strings(escape_text, value)

    def escape_delimiters(self, value: Any, mark: str) -> Any:
        """This also hides the tags that a template looks for in a text, such as "</think>"."""
        escapes = {each: _escaped(each, mark) for each in self._delimiters}
        added = _AddedLength()

        def escape_text(text: str) -> str:
            for delimiter, escape in escapes.items():
                if delimiter in text:
                    added.add(text.count(delimiter) * len(escape))
                    text = text.replace(delimiter, escape)
            return text

        return _map_strings(escape_text, value)

    def have_same_control_tokens(self, rendered: str, other: str) -> bool:
        first, second = (
            [match[0] for match in self._find_control_tokens(text)] for text in (rendered, other)
        )
        return first == second

    def encode(self, rendered: str, mark: str, limit: TokenLimit) -> Sequence[int]:
        """Adds no special tokens, because the template writes its own."""
        if mark not in rendered:
            return self._tokenizer.encode_within(rendered, limit)
        return self._tokenizer.encode_revealing(rendered, partial(unescaped, mark=mark), limit)

    def _find_control_tokens(self, text: str) -> Iterator[re.Match[str]]:
        position = 0
        while position < len(text):
            end = position + _SEARCH_LENGTH
            match = self._regex.search(text, position, end + self._max_name_length)
            if match and match.start() < end:
                yield match
                end = match.end()
            position = end


class _AddedLength:
    """Adds up the characters of a chat's escapes."""

    def __init__(self) -> None:
        self._length = 0

    def add(self, length: int) -> None:
        self._length += length
        if self._length > _MAX_ADDED_LENGTH:
            message = "the chat's text has too many control tokens, or brackets that could form one"
            raise NanoserveError(Reason.PROMPT_TOO_LONG, message, field="messages")


def find_turn_markers(render: Callable[[Conversation], str], tokenizer: Tokenizer) -> list[str]:
    """Finds the tokens that mark turns but are not special in the tokenizer, as DeepSeek's are not.

    They are the added tags that the template writes more often for a longer chat. Reasoning's tags
    are not among them, because callers send those back in a message's text.
    """
    tags = [
        name
        for name in tokenizer.added_ids.keys() - tokenizer.control_ids.keys()
        if _TAG.fullmatch(name) and "think" not in name.lower()
    ]
    turns = ["user", "assistant", "user", "assistant", "user"]
    for roles in ["system", *turns], turns:
        with suppress(NanoserveError):  # The template may take no system message.
            short = render(Conversation([{"role": "user", "content": "a"}]))
            long = render(Conversation([{"role": role, "content": "a"} for role in roles]))
            return [tag for tag in tags if long.count(tag) > short.count(tag)]
    return []


def _longest_of(names: Collection[str]) -> str:
    """Returns a regex for the longest name that matches.

    It branches as a trie does, so a thousand names cost little more than one.
    """
    branches = []
    for _, group in groupby(sorted(filter(None, names)), key=lambda name: name[0]):
        similar = list(group)
        prefix = os.path.commonprefix(similar)  # noqa: RUF071
        rests = [name.removeprefix(prefix) for name in similar]
        branches.append(re.escape(prefix) + _longest_of(rests))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}){'?' if '' in names else ''}"


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Returns a copy of a JSON value with every string changed, keys included."""
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def _escaped(text: str, mark: str) -> str:
    return f"{mark}{text.encode().hex()}x"


def unescaped(text: str, mark: str) -> str:
    return re.sub(f"{mark}([0-9a-f]+)x", lambda match: bytes.fromhex(match[1]).decode(), text)
