"""Structured output: JSON schemas, regexes and choices constrain what is sampled."""

import json
import re

import jsonschema
import pytest

from benchmarks.support.schemas import SCHEMAS
from nanoserve import LLM, NanoserveError, SamplingParams
from nanoserve.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import END, REAL_MODEL
from tests.support.local import answers_despite_failures, text_assets


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model)


def answers(llm, n=8, **options):
    [answer] = llm.generate("a", SamplingParams(n=n, seed=0, **options))
    return answer.choices


@pytest.fixture(scope="module")
def real_llm():
    return LLM(REAL_MODEL)


@pytest.mark.slow
def test_200_answers_of_the_real_model_fit_their_schemas(real_llm):
    chat = [{"role": "user", "content": "Make up an example, as JSON."}]
    # Left to itself, this model hardly ever ends the linked list that one schema describes.
    [null_id] = Tokenizer(text_assets(REAL_MODEL)).encode(" null")
    options = {"n": 23, "seed": 0, "max_tokens": 150, "logit_bias": {null_id: 6}}
    params = [SamplingParams(json_schema=each, **options) for each in SCHEMAS]
    results = real_llm.chat([chat] * len(SCHEMAS), params)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    num_finished = 0
    for schema, result in zip(SCHEMAS, results, strict=True):
        texts = [choice.text for choice in result.choices if choice.finish_reason == "stop"]
        assert texts
        assert len({choice.text for choice in result.choices}) > 1
        num_finished += len(texts)
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=checker)
    assert num_finished >= 200


def test_fixed_text_that_spells_a_control_token_stays_text(real_llm):
    text = "a<|im_end|> <filename>"
    assert json.loads(answers(real_llm, 1, json_schema={"const": text})[0].text) == text


@pytest.mark.parametrize("regex", [r"\d{3}-[a-f]+", r"^(é|😀){2}/\n\\$", "", r'a\/b"', "a\nb"])
def test_a_regex_matches_in_full(llm, regex):
    assert all(re.fullmatch(regex, each.text) for each in answers(llm, regex=regex))


def test_every_choice_and_nothing_else_comes_out(llm):
    options = ["", "y", "yes", 'n"o\\\n\x7f\x00', "😀", "<|end|>"]
    assert {each.text for each in answers(llm, 128, choice=options, temperature=9)} == set(options)


def test_any_json_parses_and_its_white_space_is_bounded(llm):
    spaces = llm._pipeline.tokenizer.encode(" \n\t", add_special_tokens=False)
    favour_spaces = dict.fromkeys(spaces, 100)
    finished = [each for each in answers(llm, 64, json_schema={}) if each.finish_reason == "stop"]
    assert len({type(json.loads(each.text)) for each in finished}) > 1
    for each in answers(llm, json_schema=SCHEMAS[5], logit_bias=favour_spaces):
        jsonschema.validate(json.loads(each.text), SCHEMAS[5])


def chain(length, wrap):
    """Returns a schema in which each definition refers to the next, and the last allows only 7."""
    links = {str(i): wrap({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": links | {str(length): {"const": 7}}, "$ref": "#/$defs/0"}


def test_large_constraints(llm):
    assert answers(llm, 1, json_schema=chain(25_000, dict))[0].text == "7"
    labels = [f"label {i}" for i in range(20_000)]
    assert answers(llm, 1, choice=labels)[0].text in labels
    optional = {f"q{i}": {"const": i} for i in range(1000)}
    schema = {"type": "object", "properties": optional, "additionalProperties": False}
    for each in answers(llm, json_schema=schema, max_tokens=30):
        assert each.error is None


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "word"}}, "Invalid type: word$"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/missing"}}, "missing"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "[]"}, "json_schema must be a JSON object"),
        ({"json_schema": nested(100)}, "nested over 100 deep"),
        ({"json_schema": {"const": float("nan")}}, "one that JSON has"),
        ({"json_schema": {"title": "x" * 2**20}}, "the limit is 1,048,576"),
        ({"json_schema": {"enum": [2**53 + 1]}}, "9007199254740993"),
        ({"json_schema": chain(12_000, lambda link: {"properties": {"a": link}})}, "too large"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"choice": []}, "at least one string"),
        ({"regex": "a", "choice": ["a"]}, "regex and choice cannot go together"),
        ({"regex": "a", "min_tokens": 2}, "min_tokens and ignore_eos"),
        ({"regex": "a", "ignore_eos": True}, "min_tokens and ignore_eos"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_constraint_is_refused_in_one_line(llm, options, message):
    with pytest.raises(NanoserveError, match=message) as caught:
        answers(llm, **options)
    assert str(caught.value).isprintable()


def test_a_grammar_that_allows_no_token_fails_only_its_own_request(llm):
    params = [SamplingParams(regex=r"[^\s\S]", n=2), SamplingParams(regex="ok")]
    stuck, fine = answers_despite_failures(llm.generate, ["a", "a"], params)
    assert (stuck.finish_reason, stuck.error.reason) == ("error", "INVALID_GRAMMAR")
    assert (fine.text, fine.stop_reason) == ("ok", END)
