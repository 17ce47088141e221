"""Fits a conversation to a chat template, which may expect other shapes than clients send.

A rewrite is used only if the template fails on a sample of its shape, or leaves text out, and shows
the rewritten sample in full. So what a template can show reaches it as it does in transformers.
"""

import re
from collections.abc import Callable
from functools import partial

from nanoserve.common.api.chat import Json
from nanoserve.common.errors import NanoserveError
from nanoserve.router.text.chat import rewrites
from nanoserve.router.text.chat.rewrites import Conversation, Rewrite

# A prompt must have each word of this form that its sample has.
_SHOWN_WORD = re.compile(r"shown_[a-z]+")
# A prompt has this word only if the template printed a whole content part, and not just its text.
_HIDDEN_WORD = "hidden_word"


class ChatAdapter:
    """The rewrites that one template needs."""

    def __init__(self, render: Callable[[Conversation], str], has_tools: bool) -> None:
        """With `has_tools` each sample has tools, for which a model may have another template."""
        self._render = render
        self._rewrites: list[Rewrite] = []
        for rewrite, sample in _rewrites_and_samples():
            if has_tools and not sample.tools:
                sample = sample._replace(tools=[_tool("tool")])
            words = _SHOWN_WORD.findall(repr(sample))
            if not self._shows(sample, words) and self._shows(rewrite(sample), words):
                self._rewrites.append(rewrite)

    def adapt(self, conversation: Conversation) -> Conversation:
        # The order is reversed, as each rewrite was tried with the earlier ones run on its result.
        for rewrite in reversed(self._rewrites):
            conversation = rewrite(conversation)
        return conversation

    def _shows(self, sample: Conversation, words: list[str]) -> bool:
        try:
            prompt = self._render(self.adapt(sample)).lower()
        except NanoserveError:
            return False
        return all(word in prompt for word in words) and _HIDDEN_WORD not in prompt


def _rewrites_and_samples() -> list[tuple[Rewrite, Conversation]]:
    """A sample, and its rewrite's result, may depend on the rewrites that are listed before it."""
    system = {"role": "system", "content": "shown_system"}
    developer = {"role": "developer", "content": "shown_developer"}
    user = {"role": "user", "content": "shown_question"}
    assistant = {"role": "assistant", "content": "shown_answer"}
    result = {"role": "tool", "content": "shown_result", "tool_call_id": "123456789"}
    reasoning = {"reasoning_content": "shown_reasoning"}
    call = _calls(_call())
    two_calls = _calls(_call("shown_first"), _call("shown_second", call_id="987654321"))
    bare_tool = {"type": "function", "function": {"name": "shown_tool"}}
    nullable_tool = _tool("shown_tool", key_type=["string", "null"])

    def again(message: Json) -> Json:
        return {**message, "content": "shown_again"}

    def in_parts(message: Json) -> Json:
        texts = "shown_first", "shown_second"
        parts = [{"type": "text", "text": text, "id": _HIDDEN_WORD} for text in texts]
        return {**message, "content": parts}

    def chat(*messages: Json) -> Conversation:
        return Conversation(messages)

    return [
        (rewrites.wrap_strings_in_parts, chat(user)),
        (rewrites.write_arguments_as_text, chat(user, call, result)),
        (rewrites.fill_missing_content, chat(user, call | {"content": None})),
        (rewrites.write_tools_into_system_message, Conversation([user], [_tool("shown_tool")])),
        (rewrites.fill_missing_tool_keys, Conversation([user], [bare_tool])),
        (rewrites.write_null_types_as_unions, Conversation([user], [nullable_tool])),
        (rewrites.wrap_unparsed_arguments, chat(user, _calls(_call(arguments='{"shown_key')))),
        (rewrites.shorten_call_ids, chat(user, _calls(_call(call_id="call_1")), result)),
        (rewrites.split_parallel_calls, chat(user, two_calls, result)),
        (partial(rewrites.copy_reasoning_to, "reasoning"), chat(user, assistant | reasoning)),
        (partial(rewrites.copy_reasoning_to, "reasoning"), chat(user, call | reasoning, result)),
        (partial(rewrites.copy_reasoning_to, "tool_plan"), chat(user, call | reasoning, result)),
        (rewrites.move_text_to_reasoning, chat(user, call | reasoning | {"content": "So"}, result)),
        (partial(rewrites.join_parts, "system"), chat(in_parts(system), user)),
        (partial(rewrites.join_parts, "developer"), chat(in_parts(developer), user)),
        (partial(rewrites.join_parts, "user"), chat(in_parts(user))),
        (partial(rewrites.join_parts, "assistant"), chat(user, in_parts(assistant), again(user))),
        (partial(rewrites.join_parts, "tool"), chat(user, call, in_parts(result))),
        (partial(rewrites.merge_consecutive, "user"), chat(user, again(user))),
        (partial(rewrites.merge_consecutive, "assistant"), chat(user, assistant, again(assistant))),
        (rewrites.end_turn_after_tool_results, chat(user, call, result, again(user))),
        (rewrites.drop_empty_answers, chat(user, assistant | {"content": ""}, again(user))),
        (rewrites.give_system_text_to_first_user, chat(system, user)),
        (rewrites.give_system_text_to_last_user, chat(system, user, assistant)),
        (partial(rewrites.merge_leading, "system"), chat(system, again(system), user)),
        (partial(rewrites.merge_leading, "developer"), chat(system, developer, user)),
        *(
            (
                partial(rewrites.give_late_messages_to_user, late["role"]),
                chat(system, user, assistant, again(late), user | {"content": "shown_last"}),
            )
            for late in (system, developer)
        ),
    ]


def _tool(name: str, key_type: object = "string") -> Json:
    parameters = {"type": "object", "properties": {"key": {"type": key_type, "description": "A."}}}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _call(name: str = "tool", arguments: str | None = None, call_id: str = "123456789") -> Json:
    function = {"name": name, "arguments": arguments or {"key": "value"}}
    return {"id": call_id, "type": "function", "function": function}


def _calls(*calls: Json) -> dict[str, object]:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}
