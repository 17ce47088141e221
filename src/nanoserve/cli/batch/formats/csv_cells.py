"""Gives the text of a table's cell the type of the request field that its column names."""

import json
import re
from typing import Any

from nanoserve.router.api.openai.requests import known_fields

REQUEST_COLUMNS = {"custom_id", *known_fields(is_chat=True), *known_fields(is_chat=False)}

# These stay text even if they look like JSON, as the prompt "42" does.
_TEXT_FIELDS = {
    *("custom_id", "prompt", "model", "request_id", "cache_salt"),
    *("guided_regex", "reasoning_effort", "suffix"),
}
# No value of these reaches 1,000, so a comma in one can only be a decimal comma.
_FRACTION_FIELDS = {
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_THOUSANDS_OR_DECIMALS = re.compile(r"-?\d{1,3}\.\d{3}")


def field_value(name: str, cell: str) -> Any:
    """A cell that is unclear stays text, so that the field's own check refuses it by name."""
    if name in _TEXT_FIELDS:
        return cell
    text = cell.strip()
    if name in _FRACTION_FIELDS:
        try:
            return float(text.replace(",", "."))
        except ValueError:
            return cell
    if _THOUSANDS_OR_DECIMALS.fullmatch(text) or (name == "stop" and not text.startswith("[")):
        return cell
    if text.lower() in ("true", "false"):  # spreadsheets write these in capitals
        return text.lower() == "true"
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return cell
