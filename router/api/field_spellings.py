"""Makes an HTTP error name its field as the caller wrote it.

Errors name fields as Request, SamplingParams and Chat do. An API may have other names for them,
and often more than one, so the body decides.
"""

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError

# For each of our names, the paths that may set it. The first that a body has is the one it used.
_SPELLINGS = {
    "prompt": ("prompt", "messages", "input"),
    "token_ids": ("token_ids", "prompt", "tokens"),
    "messages": ("messages", "input"),
    "inputs": ("inputs", "input"),
    "max_tokens": ("max_completion_tokens", "max_tokens", "max_output_tokens"),
    "max_input_tokens": ("truncate_prompt_tokens", "max_tokens_per_doc"),
    "stop": ("stop", "stop_sequences"),
    "template_arguments": ("template_arguments", "chat_template_kwargs"),
    "reasoning_effort": (
        "reasoning_effort",
        "reasoning.effort",
        "thinking",
        "output_config.effort",
    ),
    "json_schema": (
        "json_schema",
        "guided_json",
        "structured_outputs.json",
        "response_format.json_schema.schema",
        "text.format.schema",
        "output_config.format.schema",
        "output_format.schema",
    ),
    "regex": ("regex", "guided_regex", "structured_outputs.regex"),
    "choice": ("choice", "guided_choice", "structured_outputs.choice"),
}
# A path into one of these holds under the caller's name too.
_SAME_SHAPE = {"inputs"}


def spellings_in(body: object) -> dict[str, str]:
    """Returns the path that the body uses for each of our names, where the two differ."""
    spellings = {}
    for name, paths in _SPELLINGS.items():
        used = next((path for path in paths if _has_path(body, path)), name)
        if used != name:
            spellings[name] = used
    return spellings


def respell(error: NanoserveError, spellings: dict[str, str]) -> NanoserveError:
    """Renames the error's field, also where its message starts with it."""
    field = error.field or ""
    name = checks.top_level_name(field)
    if name not in spellings:
        return error
    if field != name and name not in _SAME_SHAPE:
        return error.renamed(spellings[name])  # an index into our list may not fit the caller's
    error = error.renamed(spellings[name] + field.removeprefix(name))
    if error.message.startswith(f"{field} "):
        return error.reworded(f"{error.field}{error.message.removeprefix(field)}")
    return error


def _has_path(value: object, path: str) -> bool:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value is not None
