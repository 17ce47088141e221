"""Turns an answer's bytes into text as they come, and watches for stop strings."""

import codecs
import re
from collections.abc import Mapping, Sequence

from nanoserve.common.api import checks

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A request's stop strings, in each form in which an answer can hold them.

    A control token adds no text. So one that a stop string names is given a stand-in for the
    matching: a lone surrogate, which no decoded text has.
    """

    def __init__(self, strings: Sequence[str], control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` has the ids of those that the strings name."""
        checks.items("the control tokens in stop", control_tokens.keys(), len(_SURROGATES))
        self.stand_ins = dict(zip(control_tokens.values(), map(chr, _SURROGATES), strict=False))
        self.by_form = {string: string for string in strings}
        self._removals = dict.fromkeys(map(ord, self.stand_ins.values()))
        if control_tokens:
            names = "|".join(map(re.escape, sorted(control_tokens, key=len, reverse=True)))
            for string in strings:
                form = re.sub(names, lambda name: self.stand_ins[control_tokens[name[0]]], string)
                self.by_form[form] = string

    def without_stand_ins(self, text: str) -> str:
        return text.translate(self._removals) if self._removals else text


class Detokenizer:
    """Holds back a character that is incomplete, and text that may yet become a stop string."""

    def __init__(self, prompt_tail: bytes, stop: StopStrings) -> None:
        self.matched_stop: str | None = None
        self._stop = stop
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._utf8.decode(prompt_tail)  # a prompt of token ids may end inside a character

    def push(
        self, data: bytes, final: bool = False, may_stop: bool = True, token_id: int | None = None
    ) -> str:
        """Takes one token's bytes, and returns the text that is now certain."""
        text = self._held + self._utf8.decode(data, final)
        forms = self._stop.by_form
        if not (forms and may_stop):
            return text
        if token_id in self._stop.stand_ins:
            text += self._stop.stand_ins[token_id]
        if matches := [(index, form) for form in forms if (index := text.find(form)) >= 0]:
            certain, form = min(matches)
            self.matched_stop = forms[form]
        else:
            starts = () if final else (possible_start(text, form) for form in forms)
            certain = min(starts, default=len(text))
            self._held = text[certain:]
        return self._stop.without_stand_ins(text[:certain])


def possible_start(text: str, stop: str) -> int:
    """The first index from which the rest of `text` begins `stop`."""
    index = text.find(stop[0], max(len(text) - len(stop), 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return len(text) if index < 0 else index
