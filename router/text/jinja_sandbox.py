"""Compiles chat templates in a sandbox, in the dialect of Jinja that transformers defines."""

import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


@lru_cache
def compile_template(source: str) -> jinja2.Template:
    helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return _environment().from_string(source, globals=helpers)


def parse_templates(sources: Iterable[str]) -> list[jinja2.nodes.Template]:
    """Returns the syntax trees of those that parse. A broken one fails only when it is rendered."""
    trees = []
    for source in sources:
        with suppress(jinja2.TemplateError):
            trees.append(_environment().parse(source))
    return trees


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment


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
