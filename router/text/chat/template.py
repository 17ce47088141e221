"""Turns a chat into token ids, with the model's chat template."""

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from nanoserve.common.api.chat import Chat, Json, text_of
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.text.chat.adapter import ChatAdapter
from nanoserve.router.text.chat.control_tokens import (
    ControlTokenEscaper,
    find_turn_markers,
    unescaped,
)
from nanoserve.router.text.chat.jinja_sandbox import parse_templates, render_template
from nanoserve.router.text.chat.reasoning_switch import OPENING_MARKERS, ReasoningSwitch
from nanoserve.router.text.chat.render_limits import time_limit
from nanoserve.router.text.chat.rewrites import (
    SYSTEM_ROLES,
    CallWriter,
    Conversation,
    with_function,
    write_calls_into_text,
)
from nanoserve.router.text.chat.roles import ChatRoles
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.truncation import NO_LIMIT, TokenLimit, TooManyTokensError

# Labels start with this. Digits and an x survive a template's filters, apart from their case.
_LABEL_PREFIX = f"{secrets.randbits(64)}x"
# This follows the text that an answer continues. Its space shows whether the template trims.
_END_LABEL = f"{secrets.randbits(64)}x "
_ROLES_WITH_PARTS = *SYSTEM_ROLES, "user", "assistant", "tool"
_ADVICE_FOR_TOOLS = (
    "send the request without tools, serve a model that was trained to call them, or start the "
    "server with --chat-template FILE and a template that lists them"
)
_SAMPLE = Conversation([{"role": "user", "content": "Hello"}])


class TruncatedChat(NamedTuple):
    """A chat's prompt, after its oldest turns were dropped."""

    token_ids: Sequence[int]
    num_dropped_messages: int


class ChatTemplate:
    """A model's chat template."""

    def __init__(
        self, sources: Mapping[str, str], tokenizer: Tokenizer, allow_control_tokens: bool
    ) -> None:
        """`sources` holds the templates by name, as TextAssets does."""
        self.source = sources.get("default")
        self._tool_source = sources.get("tool_use", self.source)
        # Format detection sets this if the template cannot render tool calls.
        self.write_calls: CallWriter | None = None
        # It sets this to how an answer starts that skips its reasoning, if the model may reason.
        self.empty_reasoning = ""
        self._default_arguments: Json = {}
        self._roles = ChatRoles(parse_templates(sources.values()))
        self._tokenizer = tokenizer
        self._allow_control_tokens = allow_control_tokens
        self._adapters = {
            has_tools: ChatAdapter(partial(self._render_as_given, variables={}), has_tools)
            for has_tools in (False, True)
        }
        self._switch = ReasoningSwitch(partial(self._render, _SAMPLE))
        render_plain = partial(self._render, variables={})
        tokenizer.add_control_tokens(find_turn_markers(render_plain, tokenizer))
        self._escaper = ControlTokenEscaper(tokenizer)

    def set_default_arguments(self, arguments: Json) -> None:
        """Gives every chat these variables, unless it has its own or a `reasoning_effort`."""
        reserved = arguments.keys() & {*self._reserved_names(), "add_generation_prompt"}
        if reserved:
            message = f"default_chat_template_kwargs cannot set {min(reserved)}"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        self._default_arguments = arguments

    @time_limit()
    def encode(
        self, chat: Chat, messages: Sequence[Json] | None = None, limit: TokenLimit = NO_LIMIT
    ) -> Sequence[int]:
        """Returns the chat's prompt. `messages`, if given, replace the chat's own."""
        conversation = self._conversation(chat, messages or chat.messages)
        variables = self._variables(chat)
        mark = self._escaper.new_mark()
        if not self._allow_control_tokens:
            conversation = Conversation(*self._escaper.escape([*conversation], mark))
            variables = self._escaper.escape(variables, mark)

        if chat.continue_final_message:
            rendered = self._render_open_ended(conversation, variables, mark)
        else:
            rendered = self._render_whole(conversation, variables, mark)
            if self._lacks_switch_for(chat) and variables["add_generation_prompt"]:
                rendered += self.empty_reasoning
        return self._escaper.encode(rendered, mark, limit)

    def encode_truncated(self, chat: Chat, room: int, limit: TokenLimit) -> TruncatedChat:
        """Drops as few of the oldest turns as leave `room` tokens, but never the last turn.

        A turn begins with a user's message, so a tool's result never loses its call. `limit`
        applies to what is left.
        """
        messages = chat.messages

        def encode_from(start: int, limit: TokenLimit) -> TruncatedChat:
            kept = [message for message in messages[:start] if message["role"] in SYSTEM_ROLES]
            kept += messages[start:]
            return TruncatedChat(self.encode(chat, kept, limit), len(messages) - len(kept))

        fitting: dict[int, TruncatedChat] = {}  # by the start

        def fits_from(start: int) -> bool:
            try:
                result = encode_from(start, TokenLimit(max(room, 0)))
            except TooManyTokensError:
                return False
            except NanoserveError as error:
                if error.reason != Reason.PROMPT_TOO_LONG:
                    raise
                return False
            if len(result.token_ids) <= room:
                fitting[start] = result
            return start in fitting

        turn_starts = [index for index, message in enumerate(messages) if message["role"] == "user"]
        start = 0
        if turn_starts and not fits_from(0):
            start = turn_starts[_first_that_fits(turn_starts, fits_from)]
        token_ids, num_dropped = fitting.get(start) or encode_from(start, limit)
        return TruncatedChat(limit.cut(token_ids), num_dropped)

    def render_sample(self, chat: Chat, add_generation_prompt: bool) -> str:
        """Returns the text of a chat that we made up, to find out how the model writes answers.

        Nothing is escaped, and the template may leave parts of the chat out.
        """
        variables = self._variables(chat) | {"add_generation_prompt": add_generation_prompt}
        return self._render(self._conversation(chat, chat.messages), variables)

    def banned_token_ids(self, chat: Chat, vocab_size: int) -> list[int]:
        """A model may reason although its template shows no sign of that."""
        if not self._lacks_switch_for(chat):
            return []
        token_ids = [self._tokenizer.added_ids.get(each, vocab_size) for each in OPENING_MARKERS]
        return [token_id for token_id in token_ids if token_id < vocab_size]

    def _lacks_switch_for(self, chat: Chat) -> bool:
        return chat.reasoning_effort == "none" and not self._switch.can_turn_off

    def _conversation(self, chat: Chat, messages: Sequence[Json]) -> Conversation:
        checked_messages = []
        for index, message in enumerate(messages):
            role = self._roles.known_role(message["role"], index)
            content = message["content"] if role in _ROLES_WITH_PARTS else text_of(message)
            checked_messages.append({**message, "role": role, "content": content})
        tools = [_without_strict_flag(tool) for tool in chat.tools] if chat.callable_tools else []
        return Conversation(checked_messages, tools)

    def _reserved_names(self) -> set[str]:
        return {"messages", "tools", *self._tokenizer.named_tokens}

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """Returns the template's variables, apart from the conversation."""
        arguments = chat.template_arguments or {}
        reserved = arguments.keys() & self._reserved_names()
        if reserved:
            problem = f"template_arguments cannot set {min(reserved)}"
            raise NanoserveError(Reason.INVALID_FIELD, problem, field="template_arguments")
        return {
            "add_generation_prompt": not chat.continue_final_message,
            **self._default_arguments,
            **self._switch.variables(chat.reasoning_effort),
            **arguments,
        }

    def _render_whole(self, conversation: Conversation, variables: Json, mark: str) -> str:
        """Returns a prompt that shows the whole chat, and only the template's control tokens."""
        rendered = self._render(conversation, variables)
        labelled = self._render_labelled(conversation, variables, mark)
        is_same = partial(self._escaper.have_same_control_tokens, rendered)
        if self._allow_control_tokens or is_same(labelled):
            return rendered
        # Either a text gave the template an order, or the template made a control token of it.
        guarded = self._render_guarded(conversation, variables, mark)
        return rendered if is_same(guarded) else guarded

    def _render_guarded(self, conversation: Conversation, variables: Json, mark: str) -> str:
        """No text of the caller's can be a part of a control token in this prompt."""
        messages, tools, variables = self._escaper.escape_delimiters(
            [*conversation, variables], mark
        )
        return self._render(Conversation(messages, tools), variables)

    def _render_labelled(self, conversation: Conversation, variables: Json, mark: str) -> str:
        """Renders the chat with labels in place of its texts and its tools' names.

        Raises if the template skips the tools or a message, as many do without a word.
        """
        problems: list[str] = []  # what it means if a label is missing, by the label's number

        def label(problem: str) -> str:
            problems.append(problem)
            return f"{_LABEL_PREFIX}{len(problems) - 1}x"

        hides_tools = "does not show tools, so this model would never see them"
        tools = [with_function(each, name=label(hides_tools)) for each in conversation.tools]
        messages = [
            _labelled(each, index, label) for index, each in enumerate(conversation.messages)
        ]
        try:
            rendered = self._render_guarded(Conversation(messages, tools), variables, mark)
        except NanoserveError:
            # The template may parse the content, and then only the tools can be checked.
            rendered = self._render_guarded(conversation._replace(tools=tools), variables, mark)
            del problems[len(tools) :]
        shown_numbers = set(map(int, re.findall(rf"{_LABEL_PREFIX}(\d+)", rendered.lower())))
        for number, problem in enumerate(problems):
            if number not in shown_numbers:
                advice = "change the chat, or give the server a chat_template that shows it"
                field = "messages"
                if number < len(tools):
                    advice, field = _ADVICE_FOR_TOOLS, "tools"
                message = f"the chat template {problem}; {advice}"
                raise NanoserveError(Reason.CHAT_TEMPLATE, message, field=field)
        return rendered

    def _render_open_ended(self, conversation: Conversation, variables: Json, mark: str) -> str:
        """Cuts the prompt off where the last message's text ends."""
        *earlier, last = conversation.messages
        content = last["content"]
        if isinstance(content, str):
            text = content
            content = text + _END_LABEL
        else:
            text = content[-1]["text"]
            content = [*content[:-1], {"type": "text", "text": text + _END_LABEL}]
        messages = [*earlier, {**last, "content": content}]
        rendered = self._render_whole(conversation._replace(messages=messages), variables, mark)

        prompt, found_label, rest = rendered.rpartition(_END_LABEL.rstrip())
        if not found_label or unescaped(text.strip(), mark) not in unescaped(prompt, mark):
            problem = "the chat template changes the last message's text"
            message = f"continue_final_message cannot be used, because {problem}"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message, field="continue_final_message")
        is_trimmed = not rest.startswith(" ")
        return prompt.rstrip() if is_trimmed else prompt

    def _render(self, conversation: Conversation, variables: Json) -> str:
        if self.write_calls:
            conversation = write_calls_into_text(self.write_calls, conversation)
        adapter = self._adapters[bool(conversation.tools)]
        return self._render_as_given(adapter.adapt(conversation), variables)

    def _render_as_given(self, conversation: Conversation, variables: Json) -> str:
        source = self._tool_source if conversation.tools else self.source
        if source is None:
            message = "this model has no chat template; send a plain prompt"
            raise NanoserveError(Reason.CHAT_TEMPLATE, message, field="messages")
        all_variables = {
            **self._tokenizer.named_tokens,
            "add_generation_prompt": True,
            "documents": None,
            **variables,
            "messages": [self._as_in_transformers(message) for message in conversation.messages],
            "tools": conversation.tools or None,
        }
        return render_template(source, all_variables)

    def _as_in_transformers(self, message: Json) -> Json:
        """transformers leaves out a null content, and also gives the reasoning as `thinking`."""
        given = {key: value for key, value in message.items() if value is not None}
        given["role"] = self._roles.spelling(message["role"])
        if "reasoning_content" in given:
            given["thinking"] = given["reasoning_content"]
        return given


def _first_that_fits(starts: Sequence[int], fits_from: Callable[[int], bool]) -> int:
    """Returns the index of the first start from which a chat fits, or else that of the last.

    The search widens from the end, so that it renders little more than what fits.
    """
    high = len(starts) - 1
    step = 8
    while high >= step and fits_from(starts[high - step]):
        high -= step
        step *= 4
    return bisect_left(starts, True, max(high - step + 1, 0), high, key=fits_from)


def _without_strict_flag(tool: Json) -> Json:
    """`strict` is meant for the grammar, and the model should not see it."""
    function = {key: value for key, value in tool["function"].items() if key != "strict"}
    return {**tool, "function": function}


def _labelled(message: Json, index: int, label: Callable[[str], str]) -> Json:
    """Replaces each text of a message with a label.

    Templates may omit the text beside tool calls, so there the calls' names get the labels.
    """
    name = f"messages[{index}], whose role is {quote(message['role'])}"
    if "tool_calls" in message:
        problem = f"would drop the tool calls of {name}"
        calls = [with_function(call, name=label(problem)) for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}

    def replace(text: str) -> str:
        return label(f"would drop {name}") if text else ""

    if isinstance(message["content"], str):
        return {**message, "content": replace(message["content"])}
    parts = [{**part, "text": replace(part["text"])} for part in message["content"]]
    return {**message, "content": parts}
