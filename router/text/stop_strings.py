"""Matches stop strings in an answer's text as it comes. Stop token ids are the scheduler's job."""

import re
from collections.abc import Mapping, Sequence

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
        text = self._held_text + text
        if token_id in stops.placeholders:
            text += stops.placeholders[token_id]

        matches = []
        for pattern in stops.by_pattern:
            index = text.find(pattern)
            if index >= 0:
                matches.append((index, pattern))
        if matches:
            index, pattern = min(matches)
            self.matched = stops.by_pattern[pattern]
            end = index + len(pattern) if self._keeps_match else index
            return stops.remove_placeholders(text[:end])

        safe_length = len(text)
        if not is_last:
            for pattern in stops.by_pattern:
                safe_length = min(safe_length, partial_match_start(text, pattern))
        self._held_text = text[safe_length:]
        return stops.remove_placeholders(text[:safe_length])


def partial_match_start(text: str, pattern: str) -> int:
    """Returns where the longest end of `text` that begins `pattern` starts, or else len(text)."""
    index = text.find(pattern[0], max(len(text) - len(pattern), 0))
    while index >= 0 and not pattern.startswith(text[index:]):
        index = text.find(pattern[0], index + 1)
    return len(text) if index < 0 else index
