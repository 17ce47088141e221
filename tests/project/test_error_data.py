"""Keeps new code from raising an error about a request that holds only English."""

import ast
import re

import pytest

from tests.support.local import ROOT

FOLDERS = "common/api", "router"
# With these reasons, the caller has a field to change.
BLAMES_A_FIELD = (
    "INVALID_FIELD|EMPTY_PROMPT|PROMPT_TOO_LONG|TOKEN_OUT_OF_RANGE|CHAT_TEMPLATE|INVALID_GRAMMAR"
    "|UNKNOWN_MODEL|MODEL_CHANGED"
)


def errors_made_in(folder):
    """Yields the place, the reason's source and the keywords of each NanoserveError(...)."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "NanoserveError":
                place = f"{path.relative_to(ROOT)}:{node.lineno}"
                yield place, ast.unparse(node.args[0]), {each.arg for each in node.keywords}


@pytest.fixture(scope="module")
def errors():
    return [error for folder in FOLDERS for error in errors_made_in(folder)]


def test_an_error_about_a_request_names_its_field(errors):
    blaming = [each for each in errors if re.fullmatch(rf"Reason\.({BLAMES_A_FIELD})", each[1])]
    assert len(blaming) > 20
    bare = [place for place, _, keywords in blaming if "field" not in keywords]
    assert bare == [], "pass field=PATH, or field=None if no one field is at fault"


def test_an_error_that_gets_a_new_message_keeps_its_data(errors):
    rewrapped = [place for place, reason, _ in errors if reason.endswith(".reason")]
    assert rewrapped == [], "use error.reworded(message)"
