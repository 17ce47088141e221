"""Keeps the control tokens that a caller typed as text, so that a message cannot forge a turn.

They are escaped before the chat template runs, so any in its output were written by the template.
"""

import re
import secrets
from typing import Any

from nanoserve.common.api.chat import Json
from nanoserve.router.text.tokenizer import Tokenizer

_MATCHES_NOTHING = "(?!)"


class ControlTokenEscaper:
    """Escapes a template's input, and tokenizes its output. `mark` is new for each chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        names = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._regex = re.compile(f"({'|'.join(map(re.escape, names)) or _MATCHES_NOTHING})")
        self._prefixes = {name[:end] for name in names for end in range(1, len(name))}
        self._max_length = max(map(len, names), default=0)

    @staticmethod
    def new_mark() -> str:
        return secrets.token_hex(16)

    def escape(self, value: Any, mark: str) -> Any:
        """Returns a copy of a JSON value with every string escaped, keys included."""
        if isinstance(value, dict):
            return {self.escape(key, mark): self.escape(item, mark) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, mark) for item in value]
        if isinstance(value, str):
            return self._regex.sub(lambda match: _escaped(match[0], mark), value)
        return value

    def escape_message(self, message: Json, mark: str) -> Json:
        """Templates join text parts with nothing between, so two could spell a control token."""
        escaped: Json = self.escape(message, mark)
        if isinstance(escaped["content"], list):
            for part in escaped["content"][:-1]:
                text = part["text"].rstrip()  # the template may trim it
                endings = (text[-length:] for length in range(1, self._max_length))
                if not self._prefixes.isdisjoint(endings):
                    part["text"] = text[:-1] + _escaped(text[-1], mark) + part["text"][len(text) :]
        return escaped

    def encode(self, rendered: str, mark: str) -> list[int]:
        if mark not in rendered:
            # The template writes its own BOS, so the tokenizer must not add one.
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        token_ids = []
        for index, part in enumerate(self._regex.split(rendered)):
            is_control_token = index % 2 == 1  # split() alternates between text and matches
            if is_control_token:
                token_ids.append(self._tokenizer.control_ids[part])
            else:
                token_ids += self._tokenizer.encode_as_text(_unescaped(part, mark))
        return token_ids


def _escaped(text: str, mark: str) -> str:
    return f"{mark}{text.encode().hex()}x"


def _unescaped(text: str, mark: str) -> str:
    return re.sub(f"{mark}([0-9a-f]+)x", lambda match: bytes.fromhex(match[1]).decode(), text)
