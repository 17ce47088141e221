"""Makes Jinja report a template's loops, calls and output to render_limits.py.

Jinja's sandbox keeps a template from Python's objects, but bounds neither its time nor its memory.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any

import jinja2
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from nanoserve.router.text.chat.render_limits import check_length, current_meter

_MAX_INTEGER_BITS = 1 << 14
_LIST_ITEM_LENGTH = 8  # An item of a list takes as much memory as this many characters.
# A number among the arguments of these filters and methods is a width, or a count of items.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice"}
# The width of these applies to each line or tab.
_INDENTING = {"indent", "expandtabs", "tojson"}


class MeteredEnvironment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A sandbox whose templates must be rendered within `metered`."""

    intercepted_binops = frozenset(["+", "*", "**"])

    def compile_metered(self, source: str, helpers: dict[str, Any]) -> jinja2.Template:
        """Call it once, after the environment's filters are set."""
        for name in *_PADDING, *_INDENTING, "replace", "join":
            if name in self.filters:
                self.filters[name] = _checking_growth(name, self.filters[name])
        self.filters |= {"metered loop": _metered_loop, "metered text": _checked}
        self.finalize = _metered_output
        del self.globals["lipsum"]  # It writes as many paragraphs as it is told to.
        tree = _InsertMeters().visit(self.parse(source))
        return self.from_string(tree.set_environment(self), globals=helpers)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        current_meter.get().count_call()
        text = getattr(function, "__self__", None)
        if isinstance(text, str):
            name = function.__name__
            if name == "join" and arguments:
                arguments = (list(arguments[0]), *arguments[1:])
                _check_growth(name, arguments[0], [text])
            else:
                _check_growth(name, text, [*arguments, *options.values()])
        return _checked(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _checked(left + right)
        if isinstance(left, int) and isinstance(right, int):
            num_bits = left.bit_length()
            num_bits = num_bits * right if operator == "**" else num_bits + right.bit_length()
            if num_bits > _MAX_INTEGER_BITS:
                raise OverflowError("a number is too large")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int):
                check_length(count * _length(repeated))
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        kept = []
        length = 0
        for part in parts:
            length += len(part)
            check_length(length)
            kept.append(part)
        return "".join(kept)


class _InsertMeters(NodeTransformer):
    """Passes the items of each `for`, and the result of each `~`, through a filter of ours."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(node.iter, "metered loop")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "metered text")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


# Jinja does not call a function that takes the context while it compiles, when there is no meter.
@jinja2.pass_context
def _metered_loop(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return current_meter.get().count_loop(items)


@jinja2.pass_context
def _metered_output(context: Context, value: Any) -> str:
    text = value if isinstance(value, str) else str(value)  # A text marked as safe stays so.
    current_meter.get().count_output(len(text))
    return text


def _checked(value: Any) -> Any:
    check_length(_length(value))
    return value


def _length(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    return len(value) * _LIST_ITEM_LENGTH if isinstance(value, list | tuple) else 0


def _checking_growth(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a filter. Jinja passes some filters an argument of its own before their value."""
    value_index = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def checked_filter(*arguments: Any, **options: Any) -> Any:
        value, *rest = arguments[value_index:]
        if name == "join":
            value = list(value)
        _check_growth(name, value, [*rest, *options.values()])
        return _checked(function(*arguments[:value_index], value, *rest, **options))

    return checked_filter


def _check_growth(name: str, value: Any, arguments: list[Any]) -> None:
    """Checks a result's length in advance, where it can be a product of the arguments' sizes."""
    texts = [each for each in arguments if isinstance(each, str)]
    if name == "replace" and len(texts) == 2 and isinstance(value, str):
        old, new = texts
        check_length(value.count(old) * len(new))
    elif name == "join":
        separators = len(value) * sum(map(len, texts))
        check_length(separators + sum(len(each) for each in value if isinstance(each, str)))
    elif name in _PADDING or name in _INDENTING:
        widths = [each for each in arguments if isinstance(each, int)]
        width = max([*widths, *map(len, texts)], default=0)
        check_length(width * _num_lines(value) if width and name in _INDENTING else width)


def _num_lines(value: Any) -> int:
    """Counts a text's lines and tabs, or the values in JSON."""
    if isinstance(value, str):
        return 1 + value.count("\n") + value.count("\t")
    if isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return 1 + sum(map(_num_lines, items))
    return 1
