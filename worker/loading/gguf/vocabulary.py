"""Reads a GGUF file's tokens, and finds out which of them are special."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

from gguf import TokenType

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import read, refuse
from nanoserve.worker.loading.stop_tokens import STOP_TOKENS

Metadata = Mapping[str, Any]

USE_ANOTHER_TOKENIZER = "set tokenizer to the original model's folder or hub name"

# A file has room for one EOS id, but chat models have several. So the others are known by name.
_END_TOKENS = (
    "<|end_of_text|>",  # Llama 3
    "<|eot_id|>",
    "<|eom_id|>",
    "<|endoftext|>",  # Qwen, Phi
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",  # Gemma
    *STOP_TOKENS,
)
# These end an answer only where they are control tokens. To Gemma, "</s>" is an HTML tag.
_POSSIBLE_END_TOKENS = "</s>", "<eos>"
# These are control tokens even if they are stored as user-defined, or a message could forge a turn.
# Converters once did that to every added token, and still do to Gemma 4's, such as "<|channel>".
_CONTROL_TOKEN_PATTERN = re.compile(r'<[|｜][\w▁"]+[|｜]>|<\|\w+>|<\w+\|>')  # noqa: RUF001
# Converters have stored padding under three different types, but always with such names.
_PADDING_PATTERN = re.compile(r"\[PAD\d+\]")
# These are control tokens whatever their stored type.
_TURN_TOKENS = "<|im_start|>", "<start_of_turn>", *_END_TOKENS
# The names in the file's keys, by the names that chat templates use.
_OPTIONAL_ROLES = {"unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_EOS_LIST_KEY = "tokenizer.ggml.eos_token_ids"  # Only Ollama's converter writes it.
_SENTENCEPIECE_DEFAULT_IDS = {"unknown": 0, "bos": 1, "eos": 2}


class GgufVocabulary:
    """The tokens by id, without the padding that fills them up to the embedding's rows.

    `control_ids` and `user_defined_ids` are what the tokenizers library calls added tokens: they
    are found in a text before it is split. Only the former are special.
    """

    def __init__(self, metadata: Metadata, is_sentencepiece: bool) -> None:
        self._metadata = metadata
        self._default_ids = _SENTENCEPIECE_DEFAULT_IDS if is_sentencepiece else {}
        stored = read_list(metadata, "tokenizer.ggml.tokens", str)
        self.num_stored = len(stored)
        self.tokens = [token or f"[PAD{token_id}]" for token_id, token in enumerate(stored)]
        # Routers never sample an id beyond the last token, as with the original tokenizer.
        while self.tokens and _PADDING_PATTERN.fullmatch(self.tokens[-1]):
            self.tokens.pop()
        self.ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        self._check_tokens()

        self.named_ids = self._read_named_ids()  # such as {"eos_token": 2}
        self.control_ids: set[int] = set()
        self.user_defined_ids: set[int] = set()
        self._classify_tokens()
        self.stop_ids = self._read_stop_ids()

    def respell(self, token_id: int, token: str) -> None:
        del self.ids[self.tokens[token_id]]
        self.ids[token] = token_id
        self.tokens[token_id] = token

    def _check_tokens(self) -> None:
        if not self.tokens:
            refuse_damaged("it has no tokens")
        if len(self.ids) < len(self.tokens):
            [(token, _)] = Counter(self.tokens).most_common(1)
            refuse_damaged(f"it has the token {quote(token)} twice")
        if not is_utf8("".join(self.tokens)):
            token = next(token for token in self.tokens if not is_utf8(token))
            refuse_damaged(f"the token {quote(token)} is not UTF-8")

    def _read_named_ids(self) -> dict[str, int]:
        named_ids = {f"{role}_token": self._read_id(role) for role in ("bos", "eos")}
        for name, role in _OPTIONAL_ROLES.items():
            # Published files have ids such as -1 here, for a model without such a token.
            named_ids[name] = self._read_id(role, may_be_invalid=True)
        return {name: token_id for name, token_id in named_ids.items() if token_id is not None}

    def _read_id(self, role: str, may_be_invalid: bool = False) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        token_id = self._metadata.get(key, self._default_ids.get(role))
        if type(token_id) is int and 0 <= token_id < len(self.tokens):
            return token_id
        if key in self._metadata and not may_be_invalid:
            refuse(key, f"a token id below {len(self.tokens):,}", token_id)
        return None

    def _classify_tokens(self) -> None:
        key = "tokenizer.ggml.token_type"
        types = read_list(self._metadata, key, int, self.num_stored)
        for token_id, (token, kind) in enumerate(zip(self.tokens, types, strict=False)):
            if kind == TokenType.NORMAL:
                continue
            # Padding between tokens has to keep its id. As a control token it adds no text.
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN) or _PADDING_PATTERN.fullmatch(token):
                self.control_ids.add(token_id)
            elif kind == TokenType.USER_DEFINED:
                is_control = _CONTROL_TOKEN_PATTERN.fullmatch(token)
                (self.control_ids if is_control else self.user_defined_ids).add(token_id)

        self.control_ids.update(self.ids[token] for token in _TURN_TOKENS if token in self.ids)
        # A role's id may come from a config's default, and then name an ordinary token such as ",".
        for token_id in self.named_ids.values():
            if re.fullmatch(r"<.+>", self.tokens[token_id]):
                self.control_ids.add(token_id)
        self.user_defined_ids -= self.control_ids

    def _read_stop_ids(self) -> list[int]:
        listed_ids = {self._read_id(role) for role in ("eos", "eot", "eom")}
        if _EOS_LIST_KEY in self._metadata:
            more_ids = read_list(self._metadata, _EOS_LIST_KEY, int)
            listed_ids.update(each for each in more_ids if 0 <= each < len(self.tokens))
        known_ids = {self.ids.get(token) for token in _END_TOKENS + _POSSIBLE_END_TOKENS}
        # gpt-oss ends its reasoning with "<|end|>", and goes on to the answer.
        if "<|return|>" in self.ids:
            known_ids.discard(self.ids.get("<|end|>"))
        stop_ids = listed_ids | (known_ids & self.control_ids)
        return sorted(token_id for token_id in stop_ids if token_id is not None)


def read_list(metadata: Metadata, key: str, kind: type, length: int | None = None) -> list[Any]:
    """Returns an array of the given type. Integers count as floats."""
    values: list[Any] = read(metadata, key, list)
    # All the items of a GGUF array have one type.
    if values and type(values[0]) not in ((int, float) if kind is float else (kind,)):
        refuse(f"each of {key}", f"a {kind.__name__}", values[0])
    if length is not None and len(values) != length:
        refuse_damaged(f"{key} has {len(values):,} entries for {length:,} tokens")
    return values


def read_merges(metadata: Metadata, ids: Mapping[str, int]) -> list[str]:
    """Each is two tokens with a space between them. A bad one would fail only in the router."""
    merges = read_list(metadata, "tokenizer.ggml.merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids or " " in right:
            refuse_damaged(f"the merge {quote(merge)} does not fit its tokens")
    return merges


def is_utf8(text: str) -> bool:
    """The header's parser keeps the bytes that are not UTF-8 as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def refuse_damaged(problem: str) -> NoReturn:
    message = f"the tokenizer is damaged: {problem}; download or convert the model again"
    raise NanoserveError(Reason.BAD_CHECKPOINT, message)
