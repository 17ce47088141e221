"""Writes what an answer must look like as one grammar, in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache, partial

from llguidance import LLMatcher, regex_to_lark

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Json
from nanoserve.common.api.sampling_params import MAX_GRAMMAR_LENGTH, SamplingParams
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.answer_format import END_THINK, THINK, AnswerFormat

# A space, or a line break and an indent. Left free, a small model may write white space for ever.
_WHITE_SPACE = r" |\n[ \t]{0,32}"
# Forcing tokenizes a grammar's fixed text, in which it would take "<|im_end|>" for the token.
_HEADER = '%llguidance {"no_forcing": true}\n'
_MAX_EXACT_INTEGER = 2**53  # llguidance reads numbers as doubles
_NO_ARGUMENTS = {"additionalProperties": False}
_ANY = r"/(?s:.+)/"


def build_grammar(params: SamplingParams, form: AnswerFormat, added_ids: Mapping[str, int]) -> str:
    """Empty if the answer is free. `added_ids` are tokens that a grammar can name only by id."""
    is_strict = any(tool.get("strict") for tool in form.tools)
    if not (params.is_constrained or form.must_call or is_strict):
        return ""
    rules = {"start": _thought(form, added_ids) + " answer"}
    if form.tools:
        rules |= _call_rules(form, added_ids)
    if form.must_call:
        rules["answer"] = "calls"
    elif params.is_constrained:
        rules |= {"answer": "text | calls" if form.tools else "text"} | _text_rules(params)
    else:
        rules |= _text_or_calls(form, added_ids)
    grammar = _HEADER + "\n".join(f"{name}: {body}" for name, body in rules.items())
    if problem := _problem(checks.text("the grammar", grammar, MAX_GRAMMAR_LENGTH)):
        raise NanoserveError(Reason.INVALID_GRAMMAR, f"cannot enforce the constraint: {problem}")
    return grammar


@lru_cache(128)
def _problem(grammar: str) -> str:
    """llguidance's complaint, without the places and excerpts of a text that the user never saw."""
    report = on_deep_stack(partial(LLMatcher.validate_grammar, grammar))
    report = re.sub(r"^at \d+\(\d+\): |\n +(\d+ \|.*|\^+)", "", report)
    return report and first_line(Exception(" ".join(report.split())))


def _text_rules(params: SamplingParams) -> dict[str, str]:
    if params.regex is not None:
        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:  # llguidance would drop it
            raise NanoserveError(Reason.INVALID_GRAMMAR, "regex ends in a lone backslash")
        return {"text": f"/{regex_to_lark(params.regex)}/" if params.regex else '""'}
    if params.choice is not None:  # as one terminal, since a rule's alternatives are limited
        return {"text": "CHOICE", "CHOICE": " | ".join(map(_literal, params.choice))}
    return {"text": _json(checks.json_object("json_schema", params.json_schema))}


def _thought(form: AnswerFormat, added_ids: Mapping[str, int]) -> str:
    """Reasoning comes first, and is free."""
    if form.reasoning == "none":
        return ""
    rest = rf"{_ANY}? {_marker(END_THINK, added_ids)} /\n{{1,2}}/?"
    return rest if form.reasoning == "begun" else f"({_marker(THINK, added_ids)} {rest})?"


def _call_rules(form: AnswerFormat, added_ids: Mapping[str, int]) -> dict[str, str]:
    rules, bodies = {}, []
    for index, tool in enumerate(form.tools):
        # Under "auto", one strict tool must not get another's loose schema refused.
        is_strict = tool.get("strict", False)
        schema = tool.get("parameters", _NO_ARGUMENTS) if form.must_call or is_strict else {}
        rules[f"arguments_{index}"] = _json({**schema, "type": "object"}, is_lenient=not is_strict)
        head = f'{{"name": "{tool["name"]}", "{form.calls.arguments_key}": '
        bodies.append(f'{_literal(head)} arguments_{index} "}}"')
    rules["body"] = " | ".join(bodies)
    if not form.calls.opening:
        return rules | {"calls": "body"}
    opening, closing = (_marker(m, added_ids) for m in (form.calls.opening, form.calls.closing))
    call = rf'"\n" body "\n" {closing}'
    more = "" if form.is_single_call else rf' ("\n" {opening} {call})*'
    return rules | {"calls": f"{opening} opened_calls", "opened_calls": call + more}


def _text_or_calls(form: AnswerFormat, added_ids: Mapping[str, int]) -> dict[str, str]:
    if not (opening := form.calls.opening):
        return {"answer": r"/\s*[^{\s](?s:.*)/ | calls"}
    if opening in added_ids:
        return {"answer": "TEXT | TEXT? calls", "TEXT": f"{_ANY} & ~/(?s:.*{opening}.*)/"}
    return {"answer": f"{_ANY} | opened opened_calls", "opened[lazy]": f"/(?s:.*{opening})/"}


def _json(schema: Json, is_lenient: bool = False) -> str:
    """A lenient grammar passes over the keywords that it cannot enforce."""
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": is_lenient}
    source = json.dumps({**schema, "x-guidance": options})
    json.loads(source, parse_int=_check_exact)
    return f"%json {source}"


def _check_exact(digits: str) -> None:
    if abs(int(digits)) > _MAX_EXACT_INTEGER:
        message = f"a schema's integers must lie within 2^53 of zero, and {quote(digits)} does not"
        raise NanoserveError(Reason.INVALID_GRAMMAR, message)


def _marker(text: str, added_ids: Mapping[str, int]) -> str:
    return f"<[{added_ids[text]}]>" if text in added_ids else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
