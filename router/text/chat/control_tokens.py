"""Keeps the control tokens that a caller typed as text, so that a message cannot forge a turn.

They are escaped before the chat template runs. A template can still assemble one from the caller's
text, by deleting a word from it, joining two texts, or putting brackets around one. Such a chat is
rendered again with every delimiter escaped.
"""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nanoserve.common.errors import NanoserveError
from nanoserve.router.text.chat.rewrites import Conversation
from nanoserve.router.text.tokenizer import Tokenizer

_MATCHES_NOTHING = "(?!)"
_TAG = re.compile(r"<.+>|\[.+\]")
_DELIMITER = re.compile(r"[^\w\s]")


class ControlTokenEscaper:
    """Escapes a template's input, and tokenizes its output. `mark` is new for each chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        names = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._regex = re.compile(f"({'|'.join(map(re.escape, names)) or _MATCHES_NOTHING})")
        # No control token can be spelt without these. Letters and "_" stay, as keys have them.
        ends = {character for name in names for character in (name[0], name[-1])}
        self._delimiters = {"|", "\N{FULLWIDTH VERTICAL LINE}", *filter(_DELIMITER.match, ends)}

    @staticmethod
    def new_mark() -> str:
        return secrets.token_hex(8)

    def escape(self, value: Any, mark: str) -> Any:
        """Returns a copy of a JSON value with the control tokens in its strings escaped."""

        def escape_text(text: str) -> str:
            return self._regex.sub(lambda match: _escaped(match[0], mark), text)

        return _map_strings(escape_text, value)

    def escape_delimiters(self, value: Any, mark: str) -> Any:
        """This also hides the tags that a template looks for in a text, such as "</think>"."""
        table = {ord(each): _escaped(each, mark) for each in self._delimiters}
        return _map_strings(lambda text: text.translate(table), value)

    def have_same_control_tokens(self, rendered: str, other: str) -> bool:
        return self._regex.findall(rendered) == self._regex.findall(other)

    def encode(self, rendered: str, mark: str) -> list[int]:
        if mark not in rendered:
            # The template writes its own BOS, so the tokenizer must not add one.
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        return self._tokenizer.encode_revealing(rendered, lambda text: unescaped(text, mark))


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
