"""Finds the roles that a chat template knows, by reading its syntax tree."""

from collections.abc import Iterable, Iterator

from jinja2 import nodes

from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

_STANDARD_ROLES = "system", "user", "assistant", "tool"


class ChatRoles:
    """The roles that a chat may use: OpenAI's, and any other that the template names.

    Others are refused, because many templates would paste any role into the prompt, although the
    model was trained on only these.
    """

    def __init__(self, templates: Iterable[nodes.Template]) -> None:
        named_roles: set[str] = set()
        for template in templates:
            named_roles.update(_roles_in(template))
        # If a template spells a role in several ways, the lower-case one sorts last, and wins.
        self._spellings = {role.lower(): role for role in sorted(named_roles)}
        for role in _STANDARD_ROLES:
            self._spellings.setdefault(role, role)
        # "developer" is OpenAI's newer name for "system".
        self._spellings.setdefault("developer", self._spellings["system"])
        # "function" is its older name for "tool".
        self._spellings.setdefault("function", self._spellings["tool"])

    def spelling(self, role: str) -> str:
        """Takes a known role in lower case, and returns it as the template writes it."""
        return self._spellings[role]

    def known_role(self, role: str, message_index: int) -> str:
        """Returns the role, in lower case, under which the template gets such a message."""
        if role in self._spellings:
            return self._spellings[role].lower()
        path = f"messages[{message_index}].role"
        problem = f"{path} is {quote(role)}, which the chat template lacks"
        hint = suggestion(role, _STANDARD_ROLES) or f"; use {', '.join(_STANDARD_ROLES)}"
        raise NanoserveError(Reason.CHAT_TEMPLATE, problem + hint, field=path)


def _roles_in(template: nodes.Template) -> Iterator[str]:
    """Yields each string that the template uses as a role."""
    # A string is compared with a role or assigned to one: message["role"] == "user".
    for node in template.find_all((nodes.Compare, nodes.Test, nodes.Assign)):
        if any("role" in name.lower() for name in _names_in(node)):
            subscripts = {id(item.arg) for item in node.find_all(nodes.Getitem)}
            constants = node.find_all(nodes.Const)
            yield from _strings(each for each in constants if id(each) not in subscripts)
    # A filter selects by role: selectattr("role", "equalto", "tool").
    for filter_call in template.find_all(nodes.Filter):
        if _strings(filter_call.args[:1]) == ["role"]:
            yield from _strings(filter_call.args[2:])
    # A mapping is keyed by role: {"user": "Human", "assistant": "AI"}.
    for mapping in template.find_all(nodes.Dict):
        keys = _strings(pair.key for pair in mapping.items)
        if "user" in keys:
            yield from keys


def _names_in(node: nodes.Node) -> list[str]:
    """Returns the names of the variables, attributes and keys that an expression uses."""
    variables = [each.name for each in node.find_all(nodes.Name)]
    attributes = [each.attr for each in node.find_all(nodes.Getattr)]
    keys = _strings(each.arg for each in node.find_all(nodes.Getitem))
    return variables + attributes + keys


def _strings(expressions: Iterable[nodes.Node]) -> list[str]:
    """Returns the values of those expressions that are string constants."""
    values = (each.value for each in expressions if isinstance(each, nodes.Const))
    return [value for value in values if isinstance(value, str)]
