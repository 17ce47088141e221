"""The fields of OpenAI's API, and of servers that extend it, for which nanoserve has no feature.

Each is a hint, is accepted with one value, or is refused with its reason.
"""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.api import checks

# An answer is just as right without these, so they are accepted and not used.
HINTS = (
    # OpenAI's
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
    # vLLM's. With a fast tokenizer, it puts no spaces between special tokens either.
    "session_id",
    "spaces_between_special_tokens",
    "stream_interval",
    # Ollama's and llama.cpp's
    "keep_alive",
    "cache_prompt",
)
# Only the value that turns the feature off is accepted.
FIXED_VALUES = {
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
    "return_tokens_as_token_ids": False,
    "suffix": "",
    "use_beam_search": False,
}
# Any value is refused, for this reason.
REFUSED = {
    "audio": "this server generates only text",
    "chat_template": "a template is code; give it to the server with --chat-template",
    "moderation": "this server has no moderation model",
    "web_search_options": "this server has only the tools that a request defines",
}


def refuse_unsupported(given: Mapping[str, Any], reasons: Mapping[str, str]) -> None:
    """`reasons` says why, for each field that the body may not have."""
    for name, reason in reasons.items():
        if name in given:
            raise checks.invalid(name, f"{name} is not supported, because {reason}")


def check_fixed_value(name: str, value: object, only_value: object) -> None:
    if value is not None and value != only_value:
        checks.refuse(name, f"{only_value!r}, the only value supported", value)
