"""Writes a JSON schema as an expression of a grammar, in llguidance's Lark syntax."""

import json
from functools import partial

from nanoserve.common.api.chat import Json
from nanoserve.common.errors import NanoserveError, Reason, quote

# JSON may have a space, or a line break and an indent. If any white space were allowed, a small
# model might write it for ever.
_JSON_WHITE_SPACE = r" |\n[ \t]{0,32}"
_MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles


def json_expression(name: str, schema: Json, is_strict: bool) -> str:
    """Returns the body of a rule that matches the schema's values. Errors call the schema `name`.

    What cannot be enforced is refused in a strict schema, and passed over in any other.
    """
    options = {"whitespace_pattern": _JSON_WHITE_SPACE, "lenient": not is_strict}
    source = json.dumps({**schema, "x-guidance": options})
    json.loads(source, parse_int=partial(_check_exact_integer, name))  # visits every integer
    return f"%json {source}"


def _check_exact_integer(name: str, digits: str) -> None:
    if abs(int(digits)) > _MAX_EXACT_INTEGER:
        message = f"{name}'s integers must lie within 2^53 of zero, and {quote(digits)} does not"
        raise NanoserveError(Reason.INVALID_GRAMMAR, message)
