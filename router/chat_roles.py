"""The roles that a chat template knows."""

from collections.abc import Iterable, Iterator

from jinja2 import nodes

from nanoserve.common.errors import NanoserveError, Reason, quote, suggestion

_STANDARD_ROLES = "system", "user", "assistant", "tool"


class Roles:
    """OpenAI's roles, and any other that the template compares a value with or has as a key.

    Many templates paste any role into the prompt, though the model was trained on only these.
    """

    def __init__(self, templates: Iterable[nodes.Template]) -> None:
        words = sorted({word for template in templates for word in _words_in(template)})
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


def _words_in(template: nodes.Template) -> Iterator[str]:
    for parent in template.find_all((nodes.Compare, nodes.Test, nodes.Pair)):
        # In `message["role"] == "user"`, "role" is a key and no value.
        keys = {id(item.arg) for item in parent.find_all(nodes.Getitem)}
        for constant in parent.find_all(nodes.Const):
            if isinstance(constant.value, str) and id(constant) not in keys:
                yield constant.value
