"""Runs chat templates in a sandbox, in the dialect of Jinja that transformers defines."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.utils

from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.router.text.chat.metered_jinja import MeteredEnvironment
from nanoserve.router.text.chat.render_limits import metered

# What Jinja and Python raise for a broken template, such as one that is nested too deeply.
SOURCE_ERRORS = jinja2.TemplateError, RecursionError, SyntaxError, ValueError


def render_template(source: str, variables: Mapping[str, Any]) -> str:
    try:
        with metered(variables):
            return compile_template(source).render(variables)
    except NanoserveError:
        raise
    except Exception as error:  # a template is a program, and can raise anything
        message = f"the chat template failed: {first_line(error)}"
        raise NanoserveError(Reason.CHAT_TEMPLATE, message, field="messages") from error


@lru_cache
def compile_template(source: str) -> jinja2.Template:
    helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return _environment().compile_metered(source, helpers)


def parse_templates(sources: Iterable[str]) -> list[jinja2.nodes.Template]:
    """Returns the syntax trees of those that parse. A broken one fails only when it is rendered."""
    trees = []
    for source in sources:
        with suppress(*SOURCE_ERRORS):
            trees.append(_environment().parse(source))
    return trees


def _environment() -> MeteredEnvironment:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment


class _Sandbox(MeteredEnvironment):
    """Skips the checks on a namespace, which holds only what the template itself has put there.

    Templates read one in their inner loops, where the checks would take most of the time.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is jinja2.utils.Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's own filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
