"""Turns a chat into token ids, with the model's chat template."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.chat_roles import ChatRoles
from nanoserve.router.text.jinja_sandbox import compile_template, parse_templates
from nanoserve.router.text.tokenizer import Tokenizer

# Truncation never drops a message with one of these roles.
_KEPT_ROLES = "system", "developer"
# `_check_no_message_is_dropped` marks each message with a label that starts with this. Digits and
# an x survive a template's filters, apart from their case.
_LABEL_PREFIX = f"{secrets.randbits(64)}x"
_MATCHES_NOTHING = "(?!)"


class TruncatedChat(NamedTuple):
    """A chat's prompt, after its oldest turns were dropped."""

    token_ids: list[int]
    num_dropped_messages: int


class ChatTemplate:
    """A model's chat template."""

    def __init__(
        self, sources: Mapping[str, str], tokenizer: Tokenizer, allow_control_tokens: bool
    ) -> None:
        """`sources` holds the templates by name, as TextAssets does."""
        self.source = sources.get("default")
        self.tool_source = sources.get("tool_use", self.source)
        self._roles = ChatRoles(parse_templates(sources.values()))
        self._tokenizer = tokenizer
        self._allow_control_tokens = allow_control_tokens
        longest_first = sorted(tokenizer.control_ids, key=len, reverse=True)
        any_control_token = "|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING
        self._control_token_regex = re.compile(f"({any_control_token})")

    def encode(self, chat: Chat, messages: Sequence[Json] | None = None) -> list[int]:
        """Returns the chat's prompt. `messages`, if given, replace the chat's own.

        A control token that the caller typed stays text, so that a message cannot forge another
        turn. Such tokens are escaped before the template runs, so any that are in its output
        were written by the template itself.
        """
        escape_mark = secrets.token_hex(16)

        def escape(text: str) -> str:
            return self._control_token_regex.sub(
                lambda match: f"{escape_mark}{match[0].encode().hex()}x", text
            )

        def unescape(text: str) -> str:
            return re.sub(
                f"{escape_mark}([0-9a-f]+)x", lambda match: bytes.fromhex(match[1]).decode(), text
            )

        variables = self._variables(chat, messages or chat.messages)
        if self._allow_control_tokens:
            rendered = self._render(variables)
        else:
            rendered = self._render(_map_strings(escape, variables))
        self._check_no_message_is_dropped(variables)

        if escape_mark not in rendered:
            # The template writes its own BOS, so the tokenizer must not add one.
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        token_ids = []
        for index, part in enumerate(self._control_token_regex.split(rendered)):
            is_control_token = index % 2 == 1  # split() alternates between text and matches
            if is_control_token:
                token_ids.append(self._tokenizer.control_ids[part])
            else:
                token_ids += self._tokenizer.encode_as_text(unescape(part))
        return token_ids

    def encode_truncated(self, chat: Chat, max_prompt_tokens: int) -> TruncatedChat:
        """Drops as few of the oldest turns as make the chat fit, but never the last turn.

        A turn begins with a user's message, so a tool's result never loses its call.
        """
        messages = chat.messages

        @cache
        def encode_from(start: int) -> TruncatedChat:
            kept = [message for message in messages[:start] if message["role"] in _KEPT_ROLES]
            kept += messages[start:]
            return TruncatedChat(self.encode(chat, kept), len(messages) - len(kept))

        def fits_from(start: int) -> bool:
            return len(encode_from(start).token_ids) <= max_prompt_tokens

        turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        if not turn_starts or fits_from(0):
            return encode_from(0)
        # A binary search finds the first turn from which the chat fits, or else the last turn.
        first_kept_turn = bisect_left(turn_starts, True, hi=len(turn_starts) - 1, key=fits_from)
        return encode_from(turn_starts[first_kept_turn])

    def render_sample(self, chat: Chat, add_generation_prompt: bool) -> str:
        """Returns the text of a chat that we made up, to find out how the model writes answers.

        Nothing is escaped, and the template may leave parts of the chat out.
        """
        variables = self._variables(chat, chat.messages)
        return self._render(variables | {"add_generation_prompt": add_generation_prompt})

    def _variables(self, chat: Chat, messages: Sequence[Json]) -> dict[str, Any]:
        """Returns the variables to render the template with."""
        arguments = chat.template_arguments or {}
        reserved = arguments.keys() & {"messages", "tools", *self._tokenizer.named_tokens}
        if reserved:
            problem = f"template_arguments cannot set {min(reserved)}"
            raise NanoserveError(Reason.INVALID_FIELD, problem)
        respelled_messages = [
            {**message, "role": self._roles.spelling(message["role"], index)}
            for index, message in enumerate(messages)
        ]
        tools = None
        if chat.callable_tools:
            tools = [_without_strict_flag(tool) for tool in chat.tools]
        defaults = {"add_generation_prompt": True, "documents": None, "tools": tools}
        return {**defaults, **arguments, "messages": respelled_messages}

    def _check_no_message_is_dropped(self, variables: dict[str, Any]) -> None:
        """Many templates skip a message whose role they do not expect, or not at that place.

        To find out, the chat is rendered again with a label in each message.
        """
        messages = variables["messages"]
        labelled = [_with_label(message, index) for index, message in enumerate(messages)]
        try:
            rendered = self._render(variables | {"messages": labelled})
        except NanoserveError:
            return  # the template parses the content, so labels cannot replace it
        shown_indices = set(map(int, re.findall(rf"{_LABEL_PREFIX}(\d+)", rendered.lower())))
        for index, message in enumerate(messages):
            has_label = labelled[index] is not message
            if has_label and index not in shown_indices:
                dropped = f"messages[{index}], whose role is {quote(message['role'])}"
                if "tool_calls" in message:
                    dropped = f"the tool calls of {dropped}"
                advice = "change the chat, or give the server a chat_template that shows it"
                problem = f"the chat template would drop {dropped}; {advice}"
                raise NanoserveError(Reason.CHAT_TEMPLATE, problem)

    def _render(self, variables: dict[str, Any]) -> str:
        source = self.tool_source if variables["tools"] else self.source
        if source is None:
            message = "this model has no chat template; send a plain prompt"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message)
        if variables["tools"] and not re.search(r"\btools\b", source):
            message = (
                "this chat template does not show tools; the server needs a chat_template that does"
            )
            raise NanoserveError(Reason.CHAT_TEMPLATE, message)
        try:
            return compile_template(source).render(self._tokenizer.named_tokens | variables)
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the chat template failed: {first_line(error)}"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message) from error


def _without_strict_flag(tool: Json) -> Json:
    """`strict` is meant for the grammar, and the model should not see it."""
    function = {key: value for key, value in tool["function"].items() if key != "strict"}
    return {**tool, "function": function}


def _with_label(message: Json, index: int) -> Json:
    """Replaces a message's content with a label. An empty message is returned as it is.

    Templates may omit the text beside tool calls, so there the calls' names get the label.
    """
    label = f"{_LABEL_PREFIX}{index}x"
    calls = message.get("tool_calls")
    if calls:
        renamed = [{**call, "function": {**call["function"], "name": label}} for call in calls]
        return {**message, "tool_calls": renamed}
    if message["content"]:
        return {**message, "content": label}
    return message


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    """Returns a copy of a JSON value with `change` applied to every string, keys included."""
    if isinstance(value, dict):
        return {change(key): _map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(change, item) for item in value]
    if isinstance(value, str):
        return change(value)
    return value
