"""The tokenizer that the workers sent. It needs no transformers, which would import torch."""

import re
from collections.abc import Sequence

import tokenizers

from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.answer_format import MARKERS

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others in turn from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, assets: TextAssets) -> None:
        self._tokenizer = _load(assets.tokenizer_json)
        self._text_tokenizer = _load(assets.tokenizer_json)
        self._text_tokenizer.encode_special_tokens = True
        self.named_tokens = dict(assets.special_tokens)

        added = self._tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: i for i, token in added.items()}
        self.control_ids = {token.content: i for i, token in added.items() if token.special}
        self.size: int = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        self._bytes = {i: b"" for name, i in self.control_ids.items() if name not in MARKERS}
        self._control_names = {i: name.encode() for name, i in self.control_ids.items()}
        self._anchor = self.encode("a", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_as_text(self, text: str) -> list[int]:
        """Spells out control tokens like any other text."""
        return _encode(self._text_tokenizer, text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)[0])

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text; nothing, for a control token."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def token_name(self, token_id: int) -> bytes:
        """As `token_bytes`, but a control token is spelt out."""
        return self._control_names.get(token_id) or self.token_bytes(token_id)

    def unseen_tokens_in(self, texts: Sequence[str]) -> dict[str, int]:
        """The ids of the control tokens that the texts name, and that add no text themselves."""
        joined = "\0".join(texts)
        names = self.control_ids.items() if joined else ()
        return {name: i for name, i in names if name in joined and not self.token_bytes(i)}

    def _spell(self, token_id: int) -> bytes:
        # After another token, because SentencePiece drops a space at the start of a text.
        text = self.decode([*self._anchor, token_id]).removeprefix(self.decode(self._anchor))
        if "\N{REPLACEMENT CHARACTER}" in text:  # perhaps a part of a character
            token = self._tokenizer.id_to_token(token_id) or ""
            if byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in token):
                return bytes(_BYTE_OF[letter] for letter in token)
        return text.encode()


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Of the library's calls, only those for batches release the GIL.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
        0
    ].ids
    return ids


def _load(tokenizer_json: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
