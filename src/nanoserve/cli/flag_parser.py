"""argparse, with vLLM's underscores, and with errors that are one line and show no secret."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from nanoserve.common.config.keywords import Keywords
from nanoserve.common.config.settings import SPECS
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote, suggestion

_ALL_KEYWORDS = Keywords(SPECS)


class FlagParser(argparse.ArgumentParser):
    """Raises a one-line NanoserveError for a mistake, and suggests the flag that was meant."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)
        self._secrets: list[str] = []

    def error(self, message: str) -> NoReturn:
        problem, marker, choices = message.partition(" (choose from")
        for secret in self._secrets:
            problem = problem.replace(repr(secret), "a word after a key's flag")
        message = problem + marker + choices
        raise NanoserveError(Reason.INVALID_SETTING, first_line(Exception(message)))

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Rejects unknown words here, where the command's own flags are known for a suggestion."""
        words = [self._with_dashes(word) for word in (sys.argv[1:] if args is None else args)]
        self._secrets = _find_secrets(words)
        for flag, *rest in filter(None, map(str.split, words)):
            # A list of arguments in YAML invites this. The word would be taken as a model's name.
            if rest and _is_secret_flag(flag):
                self.error(f"{flag} and its value must be two words")
        parsed, unknown = super().parse_known_args(words, namespace)
        if unknown:
            flags = [word for word in unknown if word.startswith("--")]
            word = (flags or unknown)[0]
            if word in self._secrets:
                self.error(f"{self.prog} does not take {word!r}")
            # Name only the flag, because its value may be a secret.
            flag = re.split(r"[=\s]", word)[0] if word.startswith("-") else word
            self.error(f"{self.prog} does not take {quote(flag)}{self._advice(flag, parsed)}")
        return parsed, unknown

    def _with_dashes(self, word: str) -> str:
        """Turns --max_num_seqs=8 into --max-num-seqs=8, and leaves all but our flags alone."""
        flag, equals_sign, value = word.partition("=")
        flag = flag.replace("_", "-")
        is_ours = word.startswith("--") and flag in self._option_string_actions
        return flag + equals_sign + value if is_ours else word

    def _advice(self, word: str, parsed: argparse.Namespace) -> str:
        if not word.startswith("-"):
            if hasattr(parsed, "model_word"):
                return "; put a prompt of several words in quotes"
            names_models = getattr(parsed, "model_argument", None) and hasattr(parsed, "models")
            advice = "; name all the models together, with no flag between them"
            return advice if names_models else ""
        flag, dot, _ = word.replace("_", "-").partition(".")
        if dot and flag in self._option_string_actions:
            return f"; give {flag} one JSON object"
        return suggestion(word, self._option_string_actions)


def _find_secrets(words: Sequence[str]) -> list[str]:
    """The words from a key's flag to the next flag, whether or not this command takes it."""
    secrets = []
    follows_secret_flag = False
    for word in words:
        if _is_secret_flag(word.partition("=")[0]):
            follows_secret_flag = True
        elif word.startswith("--"):
            follows_secret_flag = False
        elif follows_secret_flag:
            secrets.append(word)
    return secrets


def _is_secret_flag(word: str) -> bool:
    keyword = word.lstrip("-").replace("-", "_")
    is_known_flag = word.startswith("-") and keyword in _ALL_KEYWORDS.options
    return is_known_flag and _ALL_KEYWORDS.is_secret(keyword)
