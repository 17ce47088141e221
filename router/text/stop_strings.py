"""Matches stop strings in an answer's text as it comes. Stop token ids are the scheduler's job."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property

from nanoserve.common.api import checks

_SURROGATES = range(0xD800, 0xE000)


class StopStrings:
    """A request's stop strings, as the patterns to search for. Its choices share them.

    A stop string may name a control token, such as "<|im_end|>", although that adds no text to an
    answer. For the matching, such a token is written as a placeholder character: a lone
    surrogate, which no decoded text contains. The stop string then has two patterns, one as it
    was given and one with placeholders.
    """

    def __init__(self, strings: Sequence[str], control_tokens: Mapping[str, int]) -> None:
        """`control_tokens` maps each control token that the strings name to its id."""
        with checks.blaming("stop"):
            checks.items("the control tokens in stop", control_tokens.keys(), len(_SURROGATES))
        self.placeholders: dict[int, str] = {}  # by token id
        for token_id, code_point in zip(control_tokens.values(), _SURROGATES, strict=False):
            self.placeholders[token_id] = chr(code_point)
        self._placeholder_deletions = dict.fromkeys(map(ord, self.placeholders.values()))

        self.by_pattern = {string: string for string in strings}
        if not control_tokens:
            return

        def placeholder_of(match: re.Match[str]) -> str:
            return self.placeholders[control_tokens[match[0]]]

        longest_first = sorted(control_tokens, key=len, reverse=True)
        any_name = "|".join(map(re.escape, longest_first))
        for string in strings:
            self.by_pattern[re.sub(any_name, placeholder_of, string)] = string

    @cached_property
    def patterns(self) -> tuple[str, ...]:
        return tuple(sorted(self.by_pattern))

    @cached_property
    def first_characters(self) -> frozenset[str]:
        return frozenset(pattern[0] for pattern in self.by_pattern)

    def could_begin_with(self, text: str) -> bool:
        index = bisect_left(self.patterns, text)
        return index < len(self.patterns) and self.patterns[index].startswith(text)

    def remove_placeholders(self, text: str) -> str:
        return text.translate(self._placeholder_deletions) if self.placeholders else text


class StopMatcher:
    """Searches one choice's text, and holds back an end that may yet become a stop string."""

    def __init__(self, stop_strings: StopStrings, keeps_match: bool = False) -> None:
        self.matched: str | None = None  # the stop string that ended the answer
        self._stop_strings = stop_strings
        self._keeps_match = keeps_match
        self._held_text = ""

    def push(self, text: str, token_id: int | None, is_last: bool) -> str:
        """Takes one token's text, and returns the text that is safe to send.

        After a match, that is the text before the stop string, or up to its end if `keeps_match`.
        """
        stops = self._stop_strings
        num_held = len(self._held_text)
        text = self._held_text + text
        if token_id in stops.placeholders:
            text += stops.placeholders[token_id]
        if stops.first_characters.isdisjoint(text):
            return stops.remove_placeholders(text)

        # The held text has no match, so any match ends in the new text.
        ends = range(num_held + 1, len(text) + 1)
        if any(text.endswith(stops.patterns, 0, end) for end in ends):
            index, pattern = min((text.find(each), each) for each in stops.patterns if each in text)
            self.matched = stops.by_pattern[pattern]
            end = index + len(pattern) if self._keeps_match else index
            return stops.remove_placeholders(text[:end])

        # Each turn of this loop lets one character go, so a token takes few of them on average.
        safe_length = len(text) if is_last else 0
        while safe_length < len(text) and not stops.could_begin_with(text[safe_length:]):
            safe_length += 1
        self._held_text = text[safe_length:]
        return stops.remove_placeholders(text[:safe_length])


def partial_match_start(text: str, pattern: str) -> int:
    """Returns where the longest end of `text` that begins `pattern` starts, or else len(text)."""
    index = text.find(pattern[0], max(len(text) - len(pattern), 0))
    while index >= 0 and not pattern.startswith(text[index:]):
        index = text.find(pattern[0], index + 1)
    return len(text) if index < 0 else index
