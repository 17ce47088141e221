"""A grammar that would take long to compile is refused before llguidance sees it."""

import time
from unittest.mock import patch

import pytest

from nanoserve import Chat, NanoserveError, SamplingParams
from nanoserve.router.text import grammar_check
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.grammar import build_grammar
from nanoserve.router.text.lark_scanner import scan_lark
from tests.support.formats import TemplateOnlyModel
from tests.support.tools import QUESTION, TOOL_TEMPLATE, tool


@pytest.fixture(scope="module")
def model():
    return TemplateOnlyModel(TOOL_TEMPLATE.read_text())


@pytest.fixture
def validate():
    with patch.object(grammar_check, "LLMatcher", wraps=grammar_check.LLMatcher) as matcher:
        yield matcher.validate_grammar


def object_of(count, schema_of):
    return {"type": "object", "properties": {f"p{i}": schema_of(i) for i in range(count)}}


COSTLY = {
    "property names": {"json_schema": object_of(12_000, lambda _: True)},
    "literals": {"grammar": "start: " + " ".join(f'"a{i}"' for i in range(12_000))},
    "different": {"json_schema": {"enum": [{"a": i} for i in range(12_000)]}},
    "numeric bounds": {"json_schema": object_of(4000, lambda i: {"minimum": i, "maximum": 9e9})},
    "multipleOf": {"json_schema": object_of(3, lambda i: {"multipleOf": 60_007 + i})},
    "patternProperties": {"json_schema": {"patternProperties": {f"^{i}": {} for i in range(500)}}},
    "Unicode classes": {"regex": r"\p{L}" * 50_000},
    "ignore case": {"regex": "(?i)" + r"[\x00-\x{10FFFF}]" * 300},
    "wide classes": {"grammar": "start: " + r"/[\s\S]/i " * 300},
    "repetitions": {"grammar": "start: " + '("a")?' * 45_000},
    "substring": {"grammar": 'start: A\nA: %regex {"substring_chars": "' + "a" * 300_000 + '"}'},
}


@pytest.mark.parametrize("cause", COSTLY)
def test_a_costly_grammar_is_refused_by_name(model, validate, cause):
    with pytest.raises(NanoserveError, match=f"too complex to compile.*{cause}") as caught:
        model.prepare(Chat(QUESTION), **COSTLY[cause])
    error = caught.value
    assert (error.reason, [error.field]) == ("INVALID_GRAMMAR", list(COSTLY[cause]))
    assert error.value > error.limit
    validate.assert_not_called()


def test_256_large_tools_are_checked_once(model, validate):
    validate.return_value = ""  # Only the estimate is tested, and llguidance would take a second.
    kinds = [
        *[{"type": "string"}] * 4,
        {"type": "string", "format": "date-time"},
        {"type": "string", "pattern": r"^\w+$"},
        {"type": "integer", "minimum": 0, "maximum": 100},
        {"type": "number", "multipleOf": 0.01},
        {"enum": ["low", "medium", "high"]},
        {"type": "array", "items": {"type": "string"}},
    ]
    properties = {f"parameter_{i}": kinds[i % 10] for i in range(20)}
    tools = [tool(f"tool_{i}", **properties, **{f"own_{i}": {}})["function"] for i in range(256)]
    answer_format = AnswerFormat(tools=tools, must_call=True)
    for _ in range(2):
        assert "own_255" in build_grammar(SamplingParams(), answer_format, model.pipeline.tokenizer)
    assert validate.call_count == 1


@pytest.mark.parametrize("token", ["<nothing>", "<[99999]>", "<[1,99999-100000]>"])
def test_a_token_that_the_model_lacks_is_refused_by_name(model, token):
    with pytest.raises(NanoserveError, match="which this model lacks") as caught:
        model.prepare(Chat(QUESTION), grammar=f'start: "a" {token}')
    assert (caught.value.reason, caught.value.field) == ("INVALID_GRAMMAR", "grammar")
    assert token in caught.value.message


def test_only_what_llguidance_reads_as_a_token_is_one(model):
    grammar = 'start: "<a>" /<b>/ x <[65]> </s> // <c>\nx: %json {"const": "\\"<d>"}  # <e>'
    assert not model.matcher(Chat(QUESTION), grammar=grammar).is_error()


@pytest.mark.parametrize("piece", ['"\\', "/\\", "<", "<a", " ", "\n a", "%json ", "a"])
def test_scanning_takes_linear_time(piece):
    start = time.process_time()
    list(scan_lark(piece * 100_000))
    assert time.process_time() - start < 0.5
