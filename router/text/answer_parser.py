"""Splits an answer's text, as it comes, into reasoning, plain text and tool calls."""

import hashlib

from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.tool_formats.reader import AnswerReader, Parsing


class AnswerParser(AnswerReader):
    """Parses one choice. It appends to `text`, `reasoning` and `tool_calls`.

    The caller empties those lists whenever it has read them.
    """

    def __init__(self, answer_format: AnswerFormat, call_id_seed: str) -> None:
        """The calls' ids are a function of `call_id_seed`, so a resumed answer keeps them."""
        super().__init__(answer_format.tools, answer_format.is_single_call, self._make_call_id)
        self.markers = {token_id: name for name, token_id in answer_format.marker_ids.items()}
        self._format = answer_format
        self._call_id_seed = call_id_seed
        self._parsing = self._parse_answer()

    def push(self, text: str, is_last: bool, stop_token_id: int | None = None) -> None:
        """A stop token adds no text, but it can be the marker that completes a call."""
        closing = self._format.tool_format.arguments_closing
        self.feed(self._parsing, text, is_last=False)
        is_in_call = self.is_in_arguments or self.held
        if stop_token_id is not None and self.markers.get(stop_token_id) == closing and is_in_call:
            self.feed(self._parsing, closing, is_last=False)
        if is_last:
            self.feed(self._parsing, "", is_last=True)

    def _parse_answer(self) -> Parsing[None]:
        answer_format = self._format
        if answer_format.reasoning != "none":
            is_begun = answer_format.reasoning == "begun"
            if is_begun and not answer_format.is_prefilled:
                yield from self.skip_characters("\n")
            yield from answer_format.reasoning_format.parse(self, is_begun)
        if answer_format.tools:
            yield from answer_format.tool_format.parse(self)
        yield from self.copy_rest()

    def _make_call_id(self, index: int) -> str:
        if self._format.tool_format.has_short_ids:
            return _hex_digest(f"{self._call_id_seed} {index}")[:9]
        return f"call_{_hex_digest(self._call_id_seed)[:20]}{index}"


def _hex_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
