"""The names that OpenAI's, Anthropic's and vLLM's APIs have for our fields.

Parsers find a value by this table, and errors name a field by it as the caller did.
"""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.api import checks

# For each of our names, the paths that may set it. The first that a body has is the one it used.
ALIASES = {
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
    "grammar": ("grammar", "guided_grammar", "structured_outputs.grammar"),
    "tools": ("tools", "functions"),
    "tool_choice": ("tool_choice", "function_call"),
    "allowed_tools": ("tool_choice.allowed_tools.tools", "tool_choice.tools"),
}
CONSTRAINTS = "json_schema", "regex", "choice", "grammar"

_STRUCTURED_OUTPUT_KEYS = (
    *("json", "json_object", "regex", "choice", "grammar"),
    "disable_any_whitespace",  # our JSON never has free white space
    "disable_additional_properties",
)
_ANY_OBJECT = {"type": "object"}


def values_given_for(name: str, body: object) -> dict[str, Any]:
    """Returns what the body sets our field `name` to, by each path that it uses."""
    values = {}
    for path in ALIASES[name]:
        value = body
        for key in path.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            values[path] = value
    return values


def read_constraint(body: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the SamplingParams fields for the body's constraint on the text, if it has one.

    It may come from a `guided_*` field, from `structured_outputs`, or from `response_format`.
    """
    wants_object = _check_structured_outputs(body.get("structured_outputs", {}))
    format_type, wrapper = _check_response_format(body.get("response_format", {}))

    constraints: dict[str, tuple[str, Any]] = {}  # our name and the value, by the caller's path
    for name in CONSTRAINTS:
        constraints |= {path: (name, value) for path, value in values_given_for(name, body).items()}
    if wants_object:
        constraints["structured_outputs.json_object"] = "json_schema", _ANY_OBJECT
    if format_type != "text" and "schema" not in wrapper:
        schema = _ANY_OBJECT if format_type == "json_object" else {}
        constraints["response_format"] = "json_schema", schema
    if len(constraints) > 1:
        first, second, *_ = constraints
        message = f"{first} and {second} cannot go together: set one constraint at most"
        raise checks.invalid(second, message, limit=1, value=len(constraints))

    fields = dict(constraints.values())
    if format_type == "json_schema":
        strict_path = "response_format.json_schema.strict"
        fields["strict_schema"] = checks.flag(strict_path, wrapper.get("strict"))
    return fields


def _check_structured_outputs(value: object) -> bool:
    """Returns whether it asks for any JSON object."""
    given = checks.mapping("structured_outputs", value, _STRUCTURED_OUTPUT_KEYS)
    if given.get("disable_additional_properties"):
        name = "structured_outputs.disable_additional_properties"
        message = f"{name} is not supported; set additionalProperties to false in the schema"
        raise checks.invalid(name, message)
    return checks.flag("structured_outputs.json_object", given.get("json_object"))


def _check_response_format(value: object) -> tuple[str, dict[str, Any]]:
    """Returns its type, and what it has under `json_schema`."""
    given = checks.mapping("response_format", value, ("type", "json_schema"))
    format_type = given.get("type", "text")
    if format_type not in ("text", "json_object", "json_schema"):
        checks.refuse("response_format.type", "text, json_object or json_schema", format_type)
    if format_type == "json_schema":
        keys = "schema", "name", "description", "strict"
        wrapper = checks.mapping("response_format.json_schema", given.get("json_schema"), keys)
        return format_type, wrapper
    if "json_schema" in given:
        expected = "json_schema when response_format.json_schema is set"
        checks.refuse("response_format.type", expected, format_type)
    return format_type, {}
