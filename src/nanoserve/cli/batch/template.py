"""What all the rows of a batch share: a prompt template, and default request fields."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote

Fields = dict[str, Any]

# str.format would read ".", "[", ":" and "!" as operators, and a column's name may have them.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


class RequestTemplate:
    """Turns a row's fields into a request, in OpenAI's batch format or as a plain body."""

    def __init__(
        self, prompt: str | None, system: str | None, is_chat: bool, defaults: Fields
    ) -> None:
        """Without `prompt`, the fields are a request already, and only the defaults are added."""
        self._prompt = prompt
        self._system = system
        self._is_chat = is_chat
        # The order of the flags must not change a request's digest.
        self._defaults = dict(sorted(defaults.items()))
        found = [name for text in (system, prompt) for name in _PLACEHOLDER.findall(text or "")]
        self.names = list(dict.fromkeys(filter(None, found)))
        if prompt is not None and not self.names:
            message = "--prompt-template uses no column; write one in single braces, as in {text}"
            raise NanoserveError(Reason.INVALID_SETTING, message)

    def apply(self, fields: Fields) -> Fields:
        """The result has no `custom_id`."""
        if self._prompt is not None:
            return self._with_defaults(self._fill_in(self._prompt, fields))
        request = without_custom_id(fields)
        if isinstance(request.get("body"), dict):
            return request | {"body": self._with_defaults(request["body"])}
        return request if "url" in request else self._with_defaults(request)

    def _with_defaults(self, body: Fields) -> Fields:
        unset = {name: value for name, value in self._defaults.items() if body.get(name) is None}
        return body | unset

    def _fill_in(self, prompt: str, fields: Fields) -> Fields:
        values = {name: _as_text(name, fields) for name in self.names}
        if not any(value.strip() for value in values.values()):
            message = f"the template has nothing to fill in: {quote(self.names[0])} is empty"
            raise NanoserveError(Reason.EMPTY_PROMPT, message)
        if not self._is_chat:
            return {"prompt": _render(prompt, values)}
        messages = [{"role": "user", "content": _render(prompt, values)}]
        if self._system is not None:
            messages.insert(0, {"role": "system", "content": _render(self._system, values)})
        return {"messages": messages}


def without_custom_id(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name != "custom_id"}


def _as_text(name: str, fields: Fields) -> str:
    if name not in fields:
        message = f"the template needs {quote(name)}, and the fields are {quote(list(fields))}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    value = fields[name]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _render(template: str, values: Mapping[str, str]) -> str:
    """One pass fills in every value, so braces in a value stay text."""
    return _PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else match[0][0], template)
