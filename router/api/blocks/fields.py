"""Reads the fields that the two APIs write in the same way."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.request import Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason, quote

# These go into SamplingParams under their own names. Most are our additions to the two APIs.
_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "skip_special_tokens",
    "include_stop_str_in_output",
)
# These go into Request under their own names.
_REQUEST_FIELDS = "model", "priority", "first_token_target_ms", "cache_salt", "request_id"
SHARED_FIELDS = *_SAMPLING_FIELDS, *_REQUEST_FIELDS, "chat_template_kwargs", "stream"


def build_request(given: Json, chat: Chat, default_id: str, **sampling: Any) -> Request:
    """`sampling` holds the parameters for which the API has names of its own."""
    sampling |= {name: given[name] for name in _SAMPLING_FIELDS if name in given}
    options = {name: given[name] for name in _REQUEST_FIELDS if name in given}
    options["request_id"] = given.get("request_id") or default_id
    return Request(chat, SamplingParams(**sampling), **options)


def build_chat(messages: Sequence[Json], **options: Any) -> Chat:
    """Chat's lists are not the caller's, so an error in one blames the whole list."""
    try:
        return Chat(messages, **options)
    except NanoserveError as error:
        raise error.renamed(error.field and checks.top_level_name(error.field)) from None


def template_arguments(given: Json) -> Json:
    return checks.json_object("chat_template_kwargs", given.get("chat_template_kwargs", {}))


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        checks.refuse(name, " or ".join(map(repr, allowed)), value)
    return value


def type_of(name: str, value: object, allowed: Collection[str], default: str | None = None) -> str:
    """Returns a mapping's `type`.

    The error quotes only the type, because the rest may hold a file's content or a private URL.
    """
    if not isinstance(value, Mapping):
        checks.refuse(name, "a mapping", value)
    return one_of(f"{name}.type", value.get("type") or default, allowed)


def named_items(name: str, value: object, max_count: int | None = None) -> list[tuple[str, Any]]:
    """Returns each entry of a list with its path in the request, for error messages."""
    entries = checks.items(name, value, max_count)
    return [(f"{name}[{index}]", entry) for index, entry in enumerate(entries)]


def text_field(name: str, parent: Json, key: str) -> str:
    """Returns a string that `parent`, whose path is `name`, must have."""
    return checks.text(f"{name}.{key}", parent.get(key))


def hosted_tool_error(name: str, tool_type: object, advice: str = "") -> NanoserveError:
    problem = f"{name} is the built-in tool {quote(tool_type)}"
    limit = "this server has only the tools that a request defines"
    return NanoserveError(Reason.INVALID_FIELD, f"{problem}, and {limit}{advice}", field=name)


def function_tool(name: str, description: str | None, parameters: object, strict: object) -> Json:
    """Returns a tool as Chat takes it. The values that are None count as unset there."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}
