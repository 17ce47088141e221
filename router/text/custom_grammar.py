"""Turns a caller's grammar, in Lark's syntax or in GBNF, into an expression of our own grammar."""

import re
from functools import lru_cache

from llguidance.gbnf_to_lark import gbnf_to_lark

from nanoserve.common.api import checks
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.grammar_check import validation_error
from nanoserve.router.text.lark_scanner import scan_lark
from nanoserve.router.text.tokenizer import Tokenizer

# llguidance converts GBNF in Python, in a time that can grow with the square of the length.
_MAX_GBNF_LENGTH = 1 << 16
# Compiling is quadratic in the rules too. With these many, it takes about half a second.
_MAX_LARK_RULES = 4096
_MAX_GBNF_RULES = 1024
_LARK_RULE = re.compile(r"^[ \t]*[?!]?[\w.-]+[ \t]*(?:\[[^\]\n]*\][ \t]*)?:", re.MULTILINE)
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
# Lark's `rule[temperature=0.5]: ...`, which llguidance leaves to the sampler.
_TEMPERATURE = re.compile(r"^[ \t]*[?!]?[\w.-]+[ \t]*\[[^\]\n]*\btemperature\b", re.MULTILINE)
_ROOT_TERMINAL = "WHOLE_GBNF_GRAMMAR"
# In `<[5,7-9]>`, these are 5 and 7.
_RANGE_START = re.compile(r"[\[,](\d{1,10})")


def grammar_expression(grammar: str) -> str:
    """Returns the body of a rule. The caller's rules are nested in it, so no names can clash."""
    lark = _convert_gbnf(grammar) if _GBNF_RULE.search(grammar) else grammar
    _check_rule_count(lark, _LARK_RULE, _MAX_LARK_RULES)
    if _TEMPERATURE.search(lark):
        raise _invalid("a rule cannot have a temperature of its own")
    # Checked alone, it cannot close the braces below, and an error has the caller's line numbers.
    # llguidance would read a text that starts with a brace as JSON.
    problem = "it has no rules" if lark.lstrip()[:1] in "{" else validation_error(lark)
    if problem:
        raise _invalid(problem)
    return f"%lark {{\n{lark}\n}}"


def check_special_tokens(grammar: str, tokenizer: Tokenizer) -> None:
    """Refuses a `<name>` or an `<[id]>` that the model lacks. Validation knows no tokenizer."""
    for kind, token, _ in scan_lark(grammar):
        if kind != "token":
            continue
        is_known = token in tokenizer.added_ids
        if token.startswith("<[") and token.endswith("]>"):
            is_known = all(int(start) < tokenizer.size for start in _RANGE_START.findall(token))
        if not is_known:
            advice = "to match it as text, put it in double quotes"
            message = f"grammar names the token {quote(token)}, which this model lacks; {advice}"
            raise checks.invalid("grammar", message, reason=Reason.INVALID_GRAMMAR)


@lru_cache(16)  # clients send the same grammar again and again
def _convert_gbnf(gbnf: str) -> str:
    checks.at_most("grammar", "the length of a GBNF grammar", len(gbnf), _MAX_GBNF_LENGTH)
    _check_rule_count(gbnf, _GBNF_RULE, _MAX_GBNF_RULES)
    try:
        lark = gbnf_to_lark(_GBNF_ESCAPE.sub(_without_unicode_escape, gbnf))
    except Exception as error:  # The converter raises nothing narrower.
        raise _invalid(first_line(error)) from None
    # The lexer is greedy between terminals, so `[a-z]+ "x"` would never get to its end. Within one
    # terminal it is exact, and any grammar without recursion can be one.
    as_one_terminal = lark.replace("\nstart:", f"\nstart: {_ROOT_TERMINAL}\n{_ROOT_TERMINAL}:", 1)
    return lark if validation_error(as_one_terminal) else as_one_terminal


def _check_rule_count(grammar: str, rule: re.Pattern[str], limit: int) -> None:
    checks.at_most("grammar", "the number of a grammar's rules", len(rule.findall(grammar)), limit)


def _without_unicode_escape(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of such an escape, and llguidance then refuses it."""
    digits = escape[1] or escape[2]
    if digits is None:
        return escape[0]
    code_point = int(digits, 16)
    if code_point < 0x100:
        return f"\\x{code_point:02x}"
    return checks.text("an escape", chr(code_point))


def _invalid(problem: str) -> NanoserveError:
    message = f"grammar is not valid in Lark's syntax or in GBNF: {problem}"
    return checks.invalid("grammar", message, reason=Reason.INVALID_GRAMMAR)
