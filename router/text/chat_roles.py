"""The roles that a chat template knows."""

from collections.abc import Iterable, Iterator

from jinja2 import nodes

from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

_STANDARD_ROLES = "system", "user", "assistant", "tool"


class Roles:
    """The roles that a chat may use: OpenAI's, and any other that the template names.

    Many templates paste any role into the prompt, though the model was trained on only these.
    """

    def __init__(self, templates: Iterable[nodes.Template]) -> None:
        words = sorted({word for template in templates for word in _roles_in(template)})
        self._spellings = {word.lower(): word for word in words}  # lower case sorts last, and wins
        for role in _STANDARD_ROLES:
            self._spellings.setdefault(role, role)
        self._spellings.setdefault("developer", self._spellings["system"])  # OpenAI's newer name

    def spelling(self, role: str, index: int) -> str:
        """A message's role, which is in lower case, as the template writes it."""
        if role not in self._spellings:
            hint = suggestion(role, _STANDARD_ROLES) or f"; use {', '.join(_STANDARD_ROLES)}"
            message = f"messages[{index}].role is {quote(role)}, which the chat template lacks"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message + hint)
        return self._spellings[role]


def _roles_in(template: nodes.Template) -> Iterator[str]:
    """Strings that are compared with a role or assigned to one, and keys of role mappings."""
    for node in template.find_all((nodes.Compare, nodes.Test, nodes.Assign)):
        if any("role" in name.lower() for name in _names_in(node)):
            keys = {id(item.arg) for item in node.find_all(nodes.Getitem)}
            yield from _strings(each for each in node.find_all(nodes.Const) if id(each) not in keys)
    for call in template.find_all(nodes.Filter):  # selectattr("role", "equalto", "tool")
        if _strings(call.args[:1]) == ["role"]:
            yield from _strings(call.args[2:])
    for table in template.find_all(nodes.Dict):
        if "user" in (by_role := _strings(pair.key for pair in table.items)):
            yield from by_role


def _names_in(node: nodes.Node) -> list[str]:
    """The names of the variables, attributes and keys that an expression uses."""
    names = [each.name for each in node.find_all(nodes.Name)]
    names += [each.attr for each in node.find_all(nodes.Getattr)]
    return names + _strings(each.arg for each in node.find_all(nodes.Getitem))


def _strings(expressions: Iterable[nodes.Node]) -> list[str]:
    values = (each.value for each in expressions if isinstance(each, nodes.Const))
    return [value for value in values if isinstance(value, str)]
