"""vLLM's ways to write a prompt and a constraint. They are plain dictionaries."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from nanoserve.common.api import checks


class TextPrompt(TypedDict):
    """A prompt as text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt as token ids. Its `prompt` is only handed back with the answer."""

    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class StructuredOutputsParams(TypedDict, total=False):
    """A constraint, for `SamplingParams(structured_outputs=...)`. Set one key."""

    json: str | Mapping[str, Any]
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str


GuidedDecodingParams = StructuredOutputsParams  # its name in older scripts
PromptDict = TextPrompt | TokensPrompt


class UnpackedPrompt(NamedTuple):
    """What a prompt asks for, however it was written."""

    prompt: Any  # text, token ids or a Chat, which the text pipeline checks
    text: str | None
    cache_salt: str = ""


def unpack_prompt(given: object) -> UnpackedPrompt:
    if not isinstance(given, Mapping):
        return UnpackedPrompt(given, given if isinstance(given, str) else None)
    for key in "multi_modal_data", "prompt_embeds":
        if given.get(key) is not None:
            raise checks.invalid(key, f"{key} is not supported; a prompt is text or token ids")
    if "input_ids" in given:
        message = 'a prompt cannot be a tokenizer\'s whole result; give its ["input_ids"]'
        raise checks.invalid("prompt", message)
    fields = checks.mapping("prompt", given, TokensPrompt.__annotations__)
    text = fields.get("prompt")
    if "prompt_token_ids" in fields:
        prompt: object = checks.items("prompt_token_ids", fields["prompt_token_ids"])
    else:
        prompt = checks.text("prompt", text)
    return UnpackedPrompt(prompt, text, fields.get("cache_salt", ""))
