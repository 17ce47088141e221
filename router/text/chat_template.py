"""Turns a conversation into token ids, with the checkpoint's Jinja template in a sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.router.text.answer_format import (
    CALL_FORMATS,
    END_THINK,
    THINK,
    AnswerFormat,
    call_format_of,
)
from nanoserve.router.text.chat_roles import Roles
from nanoserve.router.text.tokenizer import Tokenizer

_TAIL_TOKENS = 8
_LABEL = f"{secrets.randbits(64)}x"  # no filter of a template changes digits


class ChatTemplate:
    """A model's chat template, and what it tells about the form of the model's answers."""

    def __init__(
        self,
        sources: Mapping[str, str],
        tokenizer: Tokenizer,
        tool_format: str,
        allow_control_tokens: bool,
    ) -> None:
        """`sources` are by name, as in TextAssets."""
        self.source = sources.get("default")
        self._tool_source = sources.get("tool_use", self.source)
        self._calls = CALL_FORMATS.get(tool_format) or call_format_of(self._tool_source or "")
        self._may_think = END_THINK in tokenizer.added_ids and THINK in (self.source or "")
        self._roles = Roles(_syntax_trees(sources.values()))
        self._tokenizer = tokenizer
        self._allow_control = allow_control_tokens
        longest_first = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, chat: Chat, messages: Sequence[Json] | None = None) -> list[int]:
        """Typed control tokens stay text, so that a message cannot forge another turn."""
        mark = secrets.token_hex(16)

        def hide(text: str) -> str:
            return self._control.sub(lambda found: f"{mark}{found[0].encode().hex()}x", text)

        def reveal(text: str) -> str:
            return re.sub(
                f"{mark}([0-9a-f]+)x", lambda found: bytes.fromhex(found[1]).decode(), text
            )

        variables = self._variables(chat, messages or chat.messages)
        rendered = self._render(variables if self._allow_control else _map_text(hide, variables))
        self._check_all_shown(variables)
        if mark not in rendered:  # the template writes its own BOS
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        token_ids = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                token_ids.append(self._tokenizer.control_ids[piece])
            else:
                token_ids += self._tokenizer.encode_as_text(reveal(piece))
        return token_ids

    def answer_format(self, chat: Chat, prompt: Sequence[int]) -> AnswerFormat:
        form = AnswerFormat()
        if self._may_think:
            tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
            if not tail.endswith(END_THINK):  # which is how a template turns reasoning off
                form = AnswerFormat("begun" if tail.endswith(THINK) else "possible")
        if not (tools := chat.callable_tools):
            return form
        if self._calls is None:
            message = "cannot tell how this model writes tool calls; the server needs tool_format"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message)
        is_single = chat.tool_name is not None or not chat.parallel_tool_calls
        return AnswerFormat(
            form.reasoning, tools, self._calls, chat.tool_choice != "auto", is_single
        )

    def _variables(self, chat: Chat, messages: Sequence[Json]) -> dict[str, Any]:
        arguments = chat.template_arguments or {}
        for name in arguments.keys() & {"messages", "tools", *self._tokenizer.named_tokens}:
            raise NanoserveError(Reason.INVALID_FIELD, f"template_arguments cannot set {name}")
        messages = [
            {**message, "role": self._roles.spelling(message["role"], index)}
            for index, message in enumerate(messages)
        ]
        tools = [
            {**tool, "function": {k: v for k, v in tool["function"].items() if k != "strict"}}
            for tool in (chat.tools if chat.callable_tools else ())
        ]
        usual = {"add_generation_prompt": True, "documents": None, "tools": tools or None}
        return {**usual, **arguments, "messages": messages}

    def _check_all_shown(self, variables: dict[str, Any]) -> None:
        """Many templates pass over a message whose role they do not expect, or not at that place.

        To find out, the chat is rendered again with a label in each message.
        """
        messages = variables["messages"]
        labelled = [_with_label(message, index) for index, message in enumerate(messages)]
        try:
            rendered = self._render(variables | {"messages": labelled})
        except NanoserveError:
            return  # the template parses the content, so labels cannot stand in for it
        shown = set(map(int, re.findall(rf"{_LABEL}(\d+)", rendered.lower())))
        for index, message in enumerate(messages):
            if index not in shown and labelled[index] is not message:
                what = "the tool calls of " if "tool_calls" in message else ""
                what += f"messages[{index}], whose role is {quote(message['role'])}"
                advice = "change the chat, or give the server a chat_template that shows it"
                problem = f"the chat template would drop {what}; {advice}"
                raise NanoserveError(Reason.CHAT_TEMPLATE, problem)

    def _render(self, variables: dict[str, Any]) -> str:
        source = self._tool_source if variables["tools"] else self.source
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


def _with_label(message: Json, index: int) -> Json:
    """Labels a message's content, or its tool calls: templates may omit the text beside those."""
    label = f"{_LABEL}{index}x"
    if calls := message.get("tool_calls"):
        renamed = [{**call, "function": {**call["function"], "name": label}} for call in calls]
        return {**message, "tool_calls": renamed}
    return {**message, "content": label} if message["content"] else message


def _environment() -> jinja2.Environment:
    """In the dialect that templates are written for, which is transformers'."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment


@lru_cache
def compile_template(source: str) -> jinja2.Template:
    helpers = {"raise_exception": _refuse, "strftime_now": _format_now}
    return _environment().from_string(source, globals=helpers)


def _syntax_trees(sources: Iterable[str]) -> Iterator[jinja2.nodes.Template]:
    for source in sources:
        with suppress(jinja2.TemplateError):  # a broken one fails the chats that need it
            yield _environment().parse(source)


def _map_text(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
