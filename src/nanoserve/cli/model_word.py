"""Finds the model among the words of `nanoserve chat [MODEL] [MESSAGE]`, as in `ollama run`."""

import argparse
import logging
import re
from copy import copy

from nanoserve.cli.connection import client_options, remote_flags
from nanoserve.cli.setting_flags import given_keywords
from nanoserve.client import Client
from nanoserve.common.config.files import find_path
from nanoserve.common.errors import NanoserveError, Reason, quote

# A part of a name has a letter, unlike those of 2/3 or 12:30.
_PART = r"[\d_.-]*[A-Za-z][\w.-]*"
_MODEL_PATTERNS = (
    rf"(hf\.co/)?{_PART}/{_PART}(:{_PART})?",  # a repository on the Hub
    r"(\.\.?|~|/[^/\s]+)/\S+|\S+\.gguf",  # a path
    rf"{_PART}:{_PART}|[a-z][a-z-]+\d[\w.-]*",  # Ollama's names, such as llama3.2:1b and gemma3
)
_PROBE_SECONDS = 0.5

log = logging.getLogger(__name__)


def place_model_word(given: argparse.Namespace, may_stand_alone: bool) -> argparse.Namespace:
    """Returns the arguments as if the model, if a word names one, had been given by a flag.

    Of two words, the first is the model. With `may_stand_alone`, so is a single word if the server
    has a model of that name, or if it looks like one. A model that is not served is run here.
    """
    arguments = copy(given)
    word = arguments.model_word
    is_alone = arguments.prompt is None
    if word is None:
        return arguments
    could_be_model = may_stand_alone and not (arguments.model or arguments.adapter)
    if is_alone and not (could_be_model and (len(word.split()) == 1 or _is_model_path(word))):
        arguments.prompt = word
    elif arguments.model or (arguments.adapter and remote_flags(arguments)):
        raise _unquoted_prompt(f"{quote(word)} would be a second model")
    elif not (given_keywords(arguments) or arguments.adapter) and _is_served(word, arguments):
        arguments.adapter = word
    elif is_alone and not looks_like_model(word):
        arguments.prompt = word
    elif remote_flags(arguments):
        arguments.adapter = word  # the server says what it has instead
    elif not looks_like_model(word):
        raise _unquoted_prompt(f"{quote(word)} is not a model that is served, a path or OWNER/NAME")
    else:
        log.info("starting the model %s for this command", quote(word))
        arguments.model = word
    return arguments


def looks_like_model(word: str) -> bool:
    # In some scripts, a whole sentence has no spaces.
    is_name = any(re.fullmatch(each, word, re.ASCII) for each in _MODEL_PATTERNS)
    return is_name or _is_model_path(word)


def _unquoted_prompt(problem: str) -> NanoserveError:
    message = f"{problem}; put a prompt of several words in quotes"
    return NanoserveError(Reason.INVALID_SETTING, message)


def _is_model_path(word: str) -> bool:
    return bool(find_path(f"{word}/config.json") or (word.endswith(".gguf") and find_path(word)))


def _is_served(name: str, arguments: argparse.Namespace) -> bool:
    with (
        client_options(arguments) as options,
        Client(**options, retry_seconds=_PROBE_SECONDS) as client,
    ):
        try:
            client.model_info(name)
        except NanoserveError:
            return False
    return True
