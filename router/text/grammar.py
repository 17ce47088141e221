"""Writes a request's constraint and tool calls as one grammar, in llguidance's Lark syntax.

The router only builds and validates the grammar. The workers enforce it while they sample.
"""

import json

from llguidance import regex_to_lark

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Json
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.custom_grammar import check_special_tokens, grammar_expression
from nanoserve.router.text.grammar_check import validation_error
from nanoserve.router.text.json_grammar import json_expression, may_have_inexact_integer
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.tool_formats.closed_objects import close_objects
from nanoserve.router.text.tool_formats.rules import LINE_BREAKS, Rules, quoted
from nanoserve.router.text.tool_formats.schemas import Schema

_NO_ARGUMENTS_SCHEMA = {"additionalProperties": False}


def build_grammar(params: SamplingParams, answer_format: AnswerFormat, tokenizer: Tokenizer) -> str:
    """Returns the request's grammar, or an empty string if the answer is unconstrained."""
    has_strict_tool = any(tool.get("strict") for tool in answer_format.tools)
    constrains_calls = answer_format.must_call or answer_format.has_forbidden_tools
    if not (params.is_constrained or constrains_calls or has_strict_tool):
        return ""

    field = "tools" if answer_format.must_call else params.constraint_name or "tools"
    # Nearly every grammar is valid as a whole, and then its schemas need no checks of their own.
    for checks_keywords in False, True:
        rules = Rules(answer_format.marker_ids, checks_keywords)
        grammar = _write_grammar(rules, params, answer_format)
        with checks.blaming(field):
            problem = validation_error(grammar)
        if not problem and not may_have_inexact_integer(grammar):
            break
    if problem:
        raise NanoserveError(
            Reason.INVALID_GRAMMAR, f"cannot enforce the constraint: {problem}", field=field
        )
    if field == "grammar":
        check_special_tokens(grammar, tokenizer)
    return grammar


def _write_grammar(rules: Rules, params: SamplingParams, answer_format: AnswerFormat) -> str:
    reasoning = text_opening = ""
    if answer_format.reasoning != "none":
        reasoning_format = answer_format.reasoning_format
        reasoning = reasoning_format.expression(rules, is_begun=answer_format.reasoning == "begun")
        text_opening = rules.literal(reasoning_format.text_opening)

    answers = []
    if answer_format.tools:
        tool_format = answer_format.tool_format
        with checks.blaming("tools"):
            tools = {
                tool["name"]: _enforced_schema(tool, answer_format.must_call)
                for tool in answer_format.tools
            }
            calls = tool_format.calls_expression(rules, tools, answer_format.is_single_call)
        answers.append(f"{LINE_BREAKS} {rules.literal(tool_format.opening)} {calls}")
        if not answer_format.must_call and not params.is_constrained:
            answers.append(f"{text_opening} {tool_format.free_text_expression(rules, calls)}")
    if params.constraint_name and not answer_format.must_call:
        with checks.blaming(params.constraint_name):
            answers.append(f"{text_opening} {_constrained_text_expression(rules, params)}")
    return rules.grammar(start=f"{reasoning} {rules.one_of(answers)}")


def _enforced_schema(tool: Json, must_call: bool) -> Schema:
    """Under tool_choice "auto", only strict tools are held to their schemas.

    Otherwise one strict tool could get the request refused for the schema of another.
    """
    parameters: Json = {}
    if must_call or tool.get("strict"):
        parameters = close_objects(tool.get("parameters", _NO_ARGUMENTS_SCHEMA))
    return Schema.of_arguments({**tool, "parameters": parameters})


def _constrained_text_expression(rules: Rules, params: SamplingParams) -> str:
    """Matches the request's grammar, regex, choice or JSON schema."""
    if params.grammar is not None:
        return rules.rule(grammar_expression(params.grammar))
    if params.regex is not None:
        num_final_backslashes = len(params.regex) - len(params.regex.rstrip("\\"))
        if num_final_backslashes % 2 == 1:  # llguidance would drop the last one silently
            raise NanoserveError(
                Reason.INVALID_GRAMMAR, "regex ends in a lone backslash", field="regex"
            )
        return rules.rule(f"/{regex_to_lark(params.regex)}/" if params.regex else '""')
    if params.choice is not None:
        # The choices are one terminal, because a rule may have only so many alternatives.
        return rules.terminal(" | ".join(map(quoted, params.choice)))
    schema = json.loads(str(params.json_schema))  # SamplingParams has checked it, and made it text
    is_strict = params.strict_schema is not False
    return rules.rule(json_expression("json_schema", schema, is_strict, rules.checks_keywords))
