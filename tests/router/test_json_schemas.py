"""Tests schemas that cannot be enforced in full, as pydantic, zod and agents' tools write them."""

import json
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest

from nanoserve import LLM, Chat, NanoserveError, SamplingParams
from nanoserve.router.api.openai.requests import parse_call
from tests.support.tools import QUESTION, tool

TEXT = {"type": "string"}
PYDANTIC_TYPES = {
    "set": ("uniqueItems", set[str]),
    "Path": ("format", Path),
    "bytes": ("format", bytes),
    "UUID4": ("format", pydantic.UUID4),
    "int64": ("maximum", pydantic.conint(le=2**63 - 1)),
}
OTHER_SCHEMAS = {
    "z.record": ("propertyNames", {"type": "object", "propertyNames": TEXT}),
    "z.base64": ("format", TEXT | {"format": "base64", "contentEncoding": "base64"}),
    "z.float32": ("maximum", {"type": "number", "maximum": 3.4e38}),
    "lookahead": ("pattern", TEXT | {"pattern": "^(?!-)[a-z-]{1,8}$"}),
    "in a list": ("pattern", {"type": "array", "items": {"anyOf": [{"pattern": r"(a)\1"}]}}),
    "long text": ("maxLength", TEXT | {"maxLength": 2**53 - 1}),
    "inexact": ("const", {"type": "integer", "const": 2**53 + 1}),
    "overlap": ("oneOf", {"oneOf": [TEXT, TEXT | {"maxLength": 3}]}),
    "key pattern": ("patternProperties", {"type": "object", "patternProperties": {"(?!a)": {}}}),
    "other file": ("$ref", {"$ref": "other.json"}),
}


def with_field(field, **keys):
    """The schema has a property that is named like a keyword, and must not be taken for one."""
    properties = {"pattern": {"enum": ["kept"]}, "field": field}
    return tool("f", **properties)["function"]["parameters"] | keys


def pydantic_schema(annotation):
    inner = pydantic.create_model("Inner", field=annotation)
    schema = pydantic.create_model("Outer", inner=inner).model_json_schema()
    return schema | {"properties": {"pattern": {"enum": ["kept"]}, **schema["properties"]}}


CASES = {name: (word, pydantic_schema(each)) for name, (word, each) in PYDANTIC_TYPES.items()}
CASES |= {name: (word, with_field(each)) for name, (word, each) in OTHER_SCHEMAS.items()}
CASES["definition"] = (
    "format",
    with_field(
        {"$ref": "#/definitions/A"},
        definitions={"A": TEXT | {"format": "path"}},
        **{"$schema": "http://json-schema.org/draft-07/schema#"},
    ),
)


@pytest.fixture(scope="module")
def llm(thinking_model):
    return LLM(thinking_model)


def over_http(llm, schema, **wrapper):
    response_format = {"type": "json_schema", "json_schema": {"schema": schema, **wrapper}}
    body = {"prompt": "a", "max_tokens": 24, "seed": 0, "response_format": response_format}
    [request] = parse_call(body, is_chat=False).requests
    return llm.generate("a", request.sampling)[0]


def forced_call(llm, schema, **function):
    tools = [{"function": {"name": "f", "parameters": schema, **function}}]
    chat = Chat(QUESTION, tools=tools, tool_choice="required", reasoning_effort="none")
    return llm.chat(chat, SamplingParams(max_tokens=70, seed=0))[0].tool_calls[0]


@pytest.mark.parametrize("name", CASES)
def test_a_loose_schema_is_enforced_as_far_as_it_can_be(llm, name):
    _, schema = CASES[name]
    schema = schema | {"required": ["pattern", *schema["required"]][-2:]}
    for text in over_http(llm, schema).text, forced_call(llm, schema).arguments:
        assert re.match(r'\{"pattern": ?"kept",', text)


@pytest.mark.parametrize("name", CASES)
def test_a_strict_schema_is_refused_with_the_name_of_the_property(llm, name):
    keyword, schema = CASES[name]
    words = re.escape(f"cannot enforce '{keyword}' of the property 'field' in ")
    with pytest.raises(NanoserveError, match=words + "json_schema") as caught:
        llm.generate("a", SamplingParams(json_schema=schema))
    assert caught.value.reason == "INVALID_GRAMMAR"
    with pytest.raises(NanoserveError, match=words):
        over_http(llm, schema, strict=True)
    with pytest.raises(NanoserveError, match=words + "the tool"):
        forced_call(llm, schema, strict=True)


def test_the_keywords_beside_one_that_is_passed_over_still_hold(llm):
    enforced = {"type": "string", "minLength": 2, "maxLength": 2}
    schema = with_field(enforced | {"pattern": "^(?!-)", "examples": [2**70]})
    params = SamplingParams(json_schema=schema, strict_schema=False, n=8, seed=0)
    for choice in llm.generate("a", params)[0].choices:
        jsonschema.validate(json.loads(choice.text), with_field(enforced))


def test_only_so_many_keywords_are_examined(llm):
    def patterns(count):
        return {"properties": {f"p{i}": {"pattern": f"(?!{i})"} for i in range(count)}}

    assert over_http(llm, patterns(256)).text
    with pytest.raises(NanoserveError, match="look-around"):
        over_http(llm, patterns(257))


def test_a_huge_integer_that_constrains_nothing_is_accepted(llm):
    schema = {"enum": [1], "default": 2**63 - 1}
    assert llm.generate("a", SamplingParams(json_schema=schema))[0].text == "1"


@pytest.mark.parametrize(
    ("field", "words"), [({"type": "str"}, "Invalid type: str"), ({"$ref": "#/gone"}, "gone")]
)
def test_a_mistake_is_refused_in_a_loose_schema_too(llm, field, words):
    with pytest.raises(NanoserveError, match=words):
        over_http(llm, with_field(field))


def test_a_model_that_favours_white_space_gets_only_single_spaces(llm):
    value = {"a": {"b": [1, True], "c": None}, "d": "e"}
    spaces = llm._pipeline.tokenizer.encode(" \n\t", add_special_tokens=False)
    params = SamplingParams(json_schema={"const": value}, logit_bias=dict.fromkeys(spaces, 100))
    assert llm.generate("a", params)[0].text == json.dumps(value)
