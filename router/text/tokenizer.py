"""The tokenizer that the workers sent. It needs no transformers, which would import torch."""

import re
import secrets
import string
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import tokenizers

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.token_floor import TokenFloor
from nanoserve.router.text.truncation import NO_LIMIT, TokenLimit
from nanoserve.router.text.windows import WINDOW_LENGTH, encode_in_windows, word_start_before

# Even a plain prompt's answer shows these, although some tokenizers have them as control tokens.
_SHOWN_CONTROL_TOKENS = "<think>", "</think>", "<tool_call>", "</tool_call>"
# A text is cut this many tokens beyond those that are wanted, as a cut changes its neighbours.
_CUT_MARGIN = 256
_USUAL_TOKEN_LENGTH = 5  # characters
_MAX_BATCH_LENGTH = 8 * WINDOW_LENGTH
_WHITE_SPACE = " \t\n\v\f\r\N{NO-BREAK SPACE}\N{IDEOGRAPHIC SPACE}"


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character stands for in a byte-level BPE vocabulary.

    A printable Latin-1 byte is spelt as itself, and the others are numbered from U+0100.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    for index, byte in enumerate(others):
        alphabet[chr(0x100 + index)] = byte
    return alphabet


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class Frame(NamedTuple):
    """The special tokens before, between and after texts, as in [CLS] first [SEP] second [SEP]."""

    start: tuple[int, ...]
    middle: tuple[int, ...]
    end: tuple[int, ...]
    # Token type 1 begins at this position plus the first text's length. None if there is none.
    second_segment_offset: int | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.start) + len(self.middle) + len(self.end)


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, and also gives the exact bytes of a single token.

    A control token is one that the tokenizer marks as special, such as "<|im_end|>".
    """

    def __init__(self, assets: TextAssets) -> None:
        self._tokenizer = _load(assets.tokenizer_json)
        # This is a second copy because threads share both, so the flag cannot be switched.
        self._text_only_tokenizer = _load(assets.tokenizer_json)
        self._text_only_tokenizer.encode_special_tokens = True

        self.named_tokens = dict(assets.special_tokens)  # such as {"eos_token": "</s>"}
        vocabulary = self._tokenizer.get_vocab()
        self.size: int = max(vocabulary.values(), default=-1) + 1
        self._floor = TokenFloor(self._tokenizer, vocabulary)
        self._frames: dict[bool, Frame] = {}
        self.added_ids: dict[str, int] = {}
        self.control_ids: dict[str, int] = {}
        self._swallowing_tokens = []  # those that take in the white space beside them
        for token_id, token in self._tokenizer.get_added_tokens_decoder().items():
            if token.lstrip or token.rstrip:
                self._swallowing_tokens.append(token)
            self.added_ids[token.content] = token_id
            if token.special:
                self.control_ids[token.content] = token_id

        self._bytes_cache: dict[int, bytes] = {}
        self._control_names: dict[int, bytes] = {}
        for name, token_id in self.control_ids.items():
            self._control_names[token_id] = name.encode()
            if name not in _SHOWN_CONTROL_TOKENS:
                self._bytes_cache[token_id] = b""
        self._anchor = self._find_anchor()
        self._anchor_ids = self.encode(self._anchor, add_special_tokens=False)
        # A control token's name with this after it is the one way to write that token for the
        # text-only tokenizer. No caller ever sees it.
        self._alias_suffix = secrets.token_hex(16)
        self._control_ids_by_alias: dict[int, int] = {}
        self._add_aliases(list(self.control_ids))

    def add_control_tokens(self, names: Sequence[str]) -> None:
        """Makes `encode_revealing` spell these out too. Call it before threads share."""
        self._text_only_tokenizer.add_special_tokens(list(names))
        self.control_ids |= {name: self.added_ids[name] for name in names}
        self._add_aliases(names)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Encodes a text of our own. A caller's needs `encode_within`."""
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_as_text(self, text: str) -> list[int]:
        """Encodes the names of control tokens like any other text."""
        return _encode_within(self._text_only_tokenizer, text, NO_LIMIT)

    def encode_within(self, text: str, limit: TokenLimit) -> Sequence[int]:
        """Encodes a text without special tokens, which `frame` describes, and cuts it if need be.

        A long text that is far over a limit that does not cut raises TooManyTokensError.
        """
        if len(text) > WINDOW_LENGTH and limit.cut_side is None:
            limit.stop_if_far_over(self._floor.of(text))
        return limit.cut(_encode_within(self._tokenizer, self._shorten(text, limit), limit))

    def encode_each(self, texts: Iterable[str], limit: TokenLimit) -> Iterator[Sequence[int]]:
        """Is `encode_within` for many texts. Short ones go to the library in batches."""
        batch: list[str] = []
        batch_length = 0
        for text in texts:
            is_long = len(text) > WINDOW_LENGTH
            if is_long or batch_length > _MAX_BATCH_LENGTH:
                yield from map(limit.cut, self.encode_batch(batch))
                batch = []
                batch_length = 0
            if is_long:
                yield self.encode_within(text, limit)
            else:
                batch.append(text)
                batch_length += len(text)
        yield from map(limit.cut, self.encode_batch(batch))

    def encode_revealing(
        self, text: str, reveal: Callable[[str], str], limit: TokenLimit = NO_LIMIT
    ) -> Sequence[int]:
        """Encodes `reveal(text)`, with only the control tokens that `text` itself has.

        It is encoded in one piece, as `encode` would. SentencePiece would put a space before each
        of several pieces, and a control token may swallow the white space beside it.
        """
        text = self._shorten(text, limit, reveal)
        if limit.cut_side is None and _needs_counting(text, limit):
            # These may raise. They count too few tokens, as they take each revealed name for one.
            plain = reveal(text)
            limit.stop_if_far_over(self._floor.of(plain))
            _encode_by_windows(self._tokenizer, plain, limit)
        names = {token_id: name for name, token_id in self.control_ids.items()}
        pieces = self._split_after_control_tokens(text, names)
        revealed = reveal(self._alias_suffix.join(pieces))
        encoded = _encode_within(self._text_only_tokenizer, revealed, limit)
        # An alias that was taken as text would show the suffix to the caller.
        if sum(token_id in self._control_ids_by_alias for token_id in encoded) != len(pieces) - 1:
            message = "a message's text runs into one of the chat template's control tokens"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message, field="messages")
        token_ids = []
        for token_id in encoded:
            if token_id in names and names[token_id] != self.named_tokens.get("unk_token"):
                token_ids += self._spell_out(names[token_id])
            else:
                token_ids.append(self._control_ids_by_alias.get(token_id, token_id))
        return limit.cut(token_ids)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes short texts without special tokens."""
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def frame(self, is_pair: bool) -> Frame:
        """Returns the special tokens that go around a text or a pair."""
        if is_pair not in self._frames:
            self._frames[is_pair] = self._find_frame(is_pair)
        return self._frames[is_pair]

    def decode(self, token_ids: Sequence[int]) -> str:
        [text] = self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens=False)
        return str(text)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns what the token adds to an answer.

        A control token adds nothing, apart from a few. An answer's parser may ask for others.
        """
        if token_id not in self._bytes_cache:
            self._bytes_cache[token_id] = self._compute_bytes(token_id)
        return self._bytes_cache[token_id]

    def token_name(self, token_id: int) -> bytes:
        """Returns the same as `token_bytes`, but spells a control token out."""
        return self._control_names.get(token_id) or self.token_bytes(token_id)

    def marker_ids(self, markers: Sequence[str]) -> dict[str, int]:
        """Returns the ids of those markers that are tokens which text in a grammar cannot match.

        For llguidance, these are the control tokens, and any other added token in angle brackets.
        """
        return {
            marker: self.added_ids[marker]
            for marker in markers
            if marker in self.control_ids or (marker in self.added_ids and marker[0] == "<")
        }

    def hidden_tokens_in(self, texts: Sequence[str]) -> dict[str, int]:
        """Returns the ids of the control tokens that the texts name, and that add no text."""
        joined = "\0".join(texts)
        if not joined:
            return {}
        return {
            name: token_id
            for name, token_id in self.control_ids.items()
            if name in joined and not self.token_bytes(token_id)
        }

    def _find_anchor(self) -> str:
        """Returns a short text that has tokens. A small vocabulary may drop most characters."""
        for character in string.ascii_letters + string.digits:
            if self.encode(character, add_special_tokens=False):
                return character
        message = "the model's tokenizer has no token for any Latin letter or digit"
        raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)

    def _find_frame(self, is_pair: bool) -> Frame:
        """Encodes a sample, and looks at what is around it."""
        sample = self._tokenizer.encode(self._anchor, self._anchor if is_pair else None)
        ids = tuple(sample.ids)
        text_length = len(self._anchor_ids)
        is_special = sample.special_tokens_mask
        first_start = is_special.index(0)
        first_end = first_start + text_length
        if not is_pair:
            return Frame(ids[:first_start], (), ids[first_end:])
        second_start = is_special.index(0, first_end)
        offset = sample.type_ids.index(1) - text_length if 1 in sample.type_ids else None
        end = ids[second_start + text_length :]
        return Frame(ids[:first_start], ids[first_end:second_start], end, offset)

    def _shorten(self, text: str, limit: TokenLimit, reveal: Callable[[str], str] = str) -> str:
        """Drops most of what the limit would cut from a long text. It changes no kept token."""
        if len(text) <= WINDOW_LENGTH:
            return text
        for token in self._swallowing_tokens:
            text = _without_swallowed_space(text, token)
        if limit.cut_side is None:
            return text
        num_needed = limit.num_tokens + _CUT_MARGIN
        length = num_needed * _USUAL_TOKEN_LENGTH
        while length < len(text) // 2:
            if limit.cut_side == "right":
                part = text[:length]
            else:
                part = text[word_start_before(text, len(text) - length, WINDOW_LENGTH) :]
            num_tokens = 0
            for window in encode_in_windows(self._tokenizer, reveal(part)):
                num_tokens += len(window.encoding.ids[window.own_tokens])
                if num_tokens >= num_needed:
                    return part
            length *= 2
        return text

    def _split_after_control_tokens(self, text: str, names: Mapping[int, str]) -> list[str]:
        """Only the tokenizer knows where it takes a name as a token. `names` are by id."""
        cuts = [0]
        for encoding, offset, own_tokens in encode_in_windows(self._tokenizer, text):
            tokens = zip(encoding.ids[own_tokens], encoding.offsets[own_tokens], strict=True)
            for token_id, (start, end) in tokens:
                # The span may have white space too, or be text that became the unknown token.
                name = names.get(token_id)
                if name and (found := text.find(name, offset + start, offset + end)) >= 0:
                    cuts.append(found + len(name))
        return [text[start:end] for start, end in pairwise([*cuts, len(text)])]

    def _add_aliases(self, names: Sequence[str]) -> None:
        added_tokens = self._tokenizer.get_added_tokens_decoder()
        aliases = {}
        for name in names:
            token = added_tokens[self.control_ids[name]]
            aliases[name] = tokenizers.AddedToken(
                name + self._alias_suffix,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
        self._text_only_tokenizer.add_tokens(list(aliases.values()))
        for name, alias in aliases.items():
            alias_id = self._text_only_tokenizer.token_to_id(alias.content)
            assert alias_id is not None
            self._control_ids_by_alias[alias_id] = self.control_ids[name]

    def _spell_out(self, name: str) -> list[int]:
        """A Unigram model has its control tokens as ordinary pieces too, and may choose one."""
        model = self._tokenizer.model
        return [token.id for character in name for token in model.tokenize(character)]

    def _compute_bytes(self, token_id: int) -> bytes:
        # The token is decoded after another, because SentencePiece drops a text's first space.
        anchor_text = self.decode(self._anchor_ids)
        text = self.decode([*self._anchor_ids, token_id]).removeprefix(anchor_text)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        # The token may be a part of a character, so its bytes are read from the vocabulary.
        token = self._tokenizer.id_to_token(token_id) or ""
        byte_fallback = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", token)
        if byte_fallback:
            return bytes.fromhex(byte_fallback[1])
        if all(character in _BYTE_LEVEL_ALPHABET for character in token):
            return bytes(_BYTE_LEVEL_ALPHABET[character] for character in token)
        return text.encode()


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Of the library's calls, only those for batches release the GIL.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    token_ids: list[int] = encoding.ids
    return token_ids


def _encode_within(tokenizer: tokenizers.Tokenizer, text: str, limit: TokenLimit) -> list[int]:
    """Only a text that is encoded whole is sure to get the right tokens at every place."""
    if _needs_counting(text, limit):
        token_ids = _encode_by_windows(tokenizer, text, limit)
        if not limit.affords_whole(len(token_ids), len(text.encode())):
            return token_ids
    return _encode(tokenizer, text, add_special_tokens=False)


def _needs_counting(text: str, limit: TokenLimit) -> bool:
    """Whether encoding a text whole could cost much more than encoding one that fits."""
    if len(text) <= WINDOW_LENGTH:
        return False
    max_bytes = min(limit.num_tokens * _USUAL_TOKEN_LENGTH, _MAX_BATCH_LENGTH)
    return len(text) > max_bytes or len(text.encode()) > max_bytes


def _encode_by_windows(tokenizer: tokenizers.Tokenizer, text: str, limit: TokenLimit) -> list[int]:
    token_ids: list[int] = []
    for window in encode_in_windows(tokenizer, text):
        token_ids += window.encoding.ids[window.own_tokens]
        limit.stop_if_far_over(len(token_ids))
    return token_ids


def _without_swallowed_space(text: str, token: tokenizers.AddedToken) -> str:
    """A window could not tell that a long run of white space belongs to a token outside it."""
    parts = text.split(token.content)
    for index, part in enumerate(parts):
        if token.rstrip and index > 0 and part[:_CUT_MARGIN].isspace():
            part = part[0] + part[1:].lstrip(_WHITE_SPACE)
        if token.lstrip and index < len(parts) - 1 and part[-_CUT_MARGIN:].isspace():
            part = part[:-1].rstrip(_WHITE_SPACE) + part[-1]
        parts[index] = part
    return str(token.content).join(parts)


def _load(tokenizer_json: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
