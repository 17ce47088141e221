"""Writes a request's constraint and tool calls as one grammar, in llguidance's Lark syntax.

The router only builds and validates the grammar. The workers enforce it while they sample.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial

from llguidance import LLMatcher, regex_to_lark

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import MAX_GRAMMAR_LENGTH, SamplingParams
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.router.text.answer_format import END_THINK, THINK, AnswerFormat
from nanoserve.router.text.json_grammar import json_expression

# The body of each rule of a grammar, by the rule's name.
Rules = dict[str, str]

# This turns off llguidance's token forcing, which would read a literal "<|im_end|>" in the grammar
# as the control token.
_HEADER = '%llguidance {"no_forcing": true}\n'
_NO_ARGUMENTS_SCHEMA = {"additionalProperties": False}
_ANY_TEXT = r"/(?s:.+)/"


def build_grammar(
    params: SamplingParams, answer_format: AnswerFormat, added_ids: Mapping[str, int]
) -> str:
    """Returns the request's grammar, or an empty string if the answer is unconstrained.

    `added_ids` are the tokenizer's added tokens, which a grammar can name only by id.
    """
    has_strict_tool = any(tool.get("strict") for tool in answer_format.tools)
    if not (params.is_constrained or answer_format.must_call or has_strict_tool):
        return ""

    rules = {"start": _reasoning_expression(answer_format, added_ids) + " answer"}
    if answer_format.tools:
        rules |= _tool_call_rules(answer_format, added_ids)
    if answer_format.must_call:
        rules["answer"] = "calls"
    elif params.is_constrained:
        rules["answer"] = "text | calls" if answer_format.tools else "text"
        rules |= _constrained_text_rules(params)
    else:
        rules |= _free_text_or_calls_rules(answer_format, added_ids)

    grammar = _HEADER + "\n".join(f"{name}: {body}" for name, body in rules.items())
    checks.text("the grammar", grammar, MAX_GRAMMAR_LENGTH)
    problem = _validation_error(grammar)
    if problem:
        raise NanoserveError(Reason.INVALID_GRAMMAR, f"cannot enforce the constraint: {problem}")
    return grammar


@lru_cache(128)
def _validation_error(grammar: str) -> str:
    """Returns llguidance's error message on one line, or an empty string for a valid grammar."""
    report = on_deep_stack(partial(LLMatcher.validate_grammar, grammar))
    # Its positions and excerpts refer to our grammar's text, which the user never saw.
    report = re.sub(r"^at \d+\(\d+\): |\n +(\d+ \|.*|\^+)", "", report)
    if not report:
        return ""
    return first_line(Exception(" ".join(report.split())))


def _reasoning_expression(answer_format: AnswerFormat, added_ids: Mapping[str, int]) -> str:
    """Returns what may come before the answer itself. The reasoning is never constrained."""
    if answer_format.reasoning == "none":
        return ""
    after_opening = rf"{_ANY_TEXT}? {_marker(END_THINK, added_ids)} /\n{{1,2}}/?"
    if answer_format.reasoning == "begun":
        return after_opening
    return f"({_marker(THINK, added_ids)} {after_opening})?"


def _constrained_text_rules(params: SamplingParams) -> Rules:
    """Defines `text` by the request's regex, choice or JSON schema."""
    if params.regex is not None:
        num_final_backslashes = len(params.regex) - len(params.regex.rstrip("\\"))
        if num_final_backslashes % 2 == 1:  # llguidance would drop the last one silently
            raise NanoserveError(Reason.INVALID_GRAMMAR, "regex ends in a lone backslash")
        return {"text": f"/{regex_to_lark(params.regex)}/" if params.regex else '""'}
    if params.choice is not None:
        # The choices are one terminal, because a rule may have only so many alternatives.
        return {"text": "CHOICE", "CHOICE": " | ".join(map(_literal, params.choice))}
    schema = checks.json_object("json_schema", params.json_schema)
    return {"text": json_expression("json_schema", schema, params.strict_schema is not False)}


def _tool_call_rules(answer_format: AnswerFormat, added_ids: Mapping[str, int]) -> Rules:
    """Defines `calls`. A format with markers also gets `opened_calls`, for after the first one."""
    call_format = answer_format.call_format
    rules = {}
    bodies = []
    for index, tool in enumerate(answer_format.tools):
        is_strict = tool.get("strict", False)
        # Under tool_choice "auto", only strict tools are held to their schemas. Otherwise one
        # strict tool could get the request refused for the schema of another.
        schema = {}
        if answer_format.must_call or is_strict:
            schema = tool.get("parameters", _NO_ARGUMENTS_SCHEMA)
        name = f"the tool {tool['name']}"
        rules[f"arguments_{index}"] = json_expression(name, {**schema, "type": "object"}, is_strict)
        head = f'{{"name": "{tool["name"]}", "{call_format.arguments_key}": '
        bodies.append(f'{_literal(head)} arguments_{index} "}}"')
    rules["body"] = " | ".join(bodies)

    if not call_format.opening:
        rules["calls"] = "body"
        return rules
    opening = _marker(call_format.opening, added_ids)
    closing = _marker(call_format.closing, added_ids)
    after_opening = rf'"\n" body "\n" {closing}'
    further_calls = "" if answer_format.is_single_call else rf' ("\n" {opening} {after_opening})*'
    rules["calls"] = f"{opening} opened_calls"
    rules["opened_calls"] = after_opening + further_calls
    return rules


def _free_text_or_calls_rules(answer_format: AnswerFormat, added_ids: Mapping[str, int]) -> Rules:
    """Defines `answer` as any text, in which whatever starts like a call must be a valid one."""
    opening = answer_format.call_format.opening
    if not opening:
        # Without a marker, an answer is a call if it starts with a brace.
        return {"answer": r"/\s*[^{\s](?s:.*)/ | calls"}
    if opening in added_ids:
        # The marker is one token, so the text must not spell it out of others.
        return {"answer": "TEXT | TEXT? calls", "TEXT": f"{_ANY_TEXT} & ~/(?s:.*{opening}.*)/"}
    # The marker is ordinary text, and a lazy rule ends where it first appears.
    return {"answer": f"{_ANY_TEXT} | opened opened_calls", "opened[lazy]": f"/(?s:.*{opening})/"}


def _marker(text: str, added_ids: Mapping[str, int]) -> str:
    """Names a marker by its token id if it has one, and otherwise by its text."""
    return f"<[{added_ids[text]}]>" if text in added_ids else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
