"""Finds out from a chat template how the model writes reasoning and tool calls.

The template renders sample answers, and the model's format is the one that parses them back. The
template's source is never searched, because several formats share their markers.
"""

import json
import os
import re
from collections.abc import Sequence

from nanoserve.common.api.chat import Chat, Json, text_of
from nanoserve.common.api.completion import join_calls
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.tool_formats import hermes
from nanoserve.router.text.tool_formats.reasoning import THINK, ReasoningFormat, ReasoningState
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from nanoserve.router.text.tool_formats.tool_format import ToolFormat

_UNKNOWN_TOOL_FORMAT = (
    "the chat template shows no tool-call format that nanoserve can parse; send the request "
    "without tools, or if the model does write one, name it with --tool-format"
)
_QUESTION = "Sample question?"
_REASONING = "Sample reasoning."
_TEXT = "Sample text."
_TOOL = {
    "name": "sample_tool",
    "description": "Is a sample.",
    "parameters": {
        "type": "object",
        "properties": {
            "count": {"type": "integer", "description": "A number."},
            "word": {"type": "string", "description": "A string."},
        },
        "required": ["count", "word"],
    },
}
_CALLS = [
    {"name": _TOOL["name"], "arguments": {"count": count, "word": 'a "b"'}} for count in (1, 2)
]
# Templates differ in whether they reason by default, and in the name of the switch.
_THINKING_SWITCHES = [{"enable_thinking": is_on, "thinking": is_on} for is_on in (True, False)]
# What may follow a turn's last call: one control token, such as "<|call|>".
_END_OF_TURN = re.compile(r"(<[^<>]*>)?")
# A marker and the line breaks around it fit into this many tokens.
_MAX_MARKER_TOKENS = 48


class ModelFormats:
    """The formats in which one model writes reasoning and tool calls. None means unknown."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        tool_format: str,
        reasoning_format: str = "auto",
    ) -> None:
        """The last two are settings, each of which names a format or is "auto"."""
        self._tokenizer = tokenizer
        samples = _Samples(template)
        self.reasoning_format = (
            REASONING_FORMATS.get(reasoning_format) or samples.find_reasoning_format()
        )
        self.tool_format = TOOL_FORMATS.get(tool_format) or samples.find_tool_format()
        self.is_single_call = samples.takes_one_call_only(self.tool_format)
        if self.tool_format and not samples.shows_calls:
            template.write_calls = self.tool_format.write_calls
        if self.reasoning_format and not self.reasoning_format.is_turned_off_by(samples.prompt):
            template.empty_reasoning = self.reasoning_format.empty

    def answer_format(self, chat: Chat, prompt_token_ids: Sequence[int]) -> AnswerFormat:
        tools = chat.callable_tools
        if tools and self.tool_format is None:
            raise NanoserveError(Reason.CHAT_TEMPLATE, _UNKNOWN_TOOL_FORMAT, field="tools")
        prefill = ""
        if chat.continue_final_message:
            prefill = chat.messages[-1].get("reasoning_content", "") + text_of(chat.messages[-1])
        reasoning = self._reasoning_state(prompt_token_ids, prefill.strip())

        tool_format = self.tool_format or hermes.CALLS
        reasoning_format = self.reasoning_format or THINK
        markers = tool_format.markers if tools else ()
        if reasoning != "none":
            markers += reasoning_format.markers
        wants_one_call = chat.tool_name is not None or not chat.parallel_tool_calls
        return AnswerFormat(
            reasoning=reasoning,
            reasoning_format=reasoning_format,
            is_prefilled=bool(prefill),
            tools=tools,
            tool_format=tool_format,
            must_call=bool(tools) and chat.tool_choice != "auto",
            has_forbidden_tools=0 < len(tools) < len(chat.tools),
            is_single_call=wants_one_call or self.is_single_call,
            marker_ids=self._tokenizer.marker_ids(markers),
        )

    def _reasoning_state(self, prompt_token_ids: Sequence[int], prefill: str) -> ReasoningState:
        """Looks at the prefill and the marker before it, because earlier text may name markers."""
        reasoning = self.reasoning_format
        if reasoning is None:
            return "none"
        num_tokens = len(prefill.encode()) + _MAX_MARKER_TOKENS  # a token has a byte at least
        tail = self._tokenizer.decode(prompt_token_ids[-num_tokens:]).rstrip()
        if not prefill:
            if tail.endswith(reasoning.opening):
                return "begun"
            return "none" if reasoning.is_turned_off_by(tail) else "possible"
        turn = tail[-len(f"{reasoning.opening}\n\n{prefill}") :]
        return "begun" if turn.rfind(reasoning.opening) > turn.rfind(reasoning.closing) else "none"


class _Samples:
    """Renders sample chats with one template, and parses their answers back."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.prompt = self._render()
        self._tool_prompt = self._render(has_tools=True)
        self._one_call = self._answer(_calling(_CALLS[:1]))
        self._end_of_turn = self._answer({"content": _TEXT}).partition(_TEXT)[2].strip()
        self.shows_calls = str(_TOOL["name"]) in self._one_call

    def find_reasoning_format(self) -> ReasoningFormat | None:
        prompts = [self._render(switches=each) for each in (None, *_THINKING_SWITCHES)]
        # Some templates show reasoning only before a call, or only if it is switched on.
        answers = [
            self._answer({**message, "reasoning_content": _REASONING}, _THINKING_SWITCHES[0])
            for message in ({"content": _TEXT}, _calling(_CALLS[:1]))
        ]
        for candidate in REASONING_FORMATS.values():
            answer_format = AnswerFormat(reasoning="possible", reasoning_format=candidate)
            parsers = [_parse(answer_format, answer) for answer in answers]
            if any("".join(parser.reasoning).strip() == _REASONING for parser in parsers):
                return candidate
        # A template that never shows reasoning may still show its markers.
        texts = prompts + answers
        for candidate in REASONING_FORMATS.values():
            if self._strips(candidate) or any(_shows_markers(candidate, each) for each in texts):
                return candidate
        return None

    def find_tool_format(self) -> ToolFormat | None:
        formats = TOOL_FORMATS.values()
        if self.shows_calls:
            found = [each for each in formats if self._parses_back(each, self._one_call, 1)]
            return found[0] if found else None
        # The prompt is all there is to go by. It must ask for one format, and for no other.
        prompt = self._tool_prompt
        found = [
            each for each in formats if each.instruction and re.search(each.instruction, prompt)
        ]
        return found[0] if len(found) == 1 else None

    def takes_one_call_only(self, tool_format: ToolFormat | None) -> bool:
        """Returns whether a turn with two calls could not come back as history."""
        if tool_format is None or not self._parses_back(tool_format, self._one_call, 1):
            return False
        return not self._parses_back(tool_format, self._answer(_calling(_CALLS)), 2)

    def _parses_back(self, tool_format: ToolFormat, answer: str, num_calls: int) -> bool:
        """Returns whether the answer is the sample calls in this format, and nothing else."""
        for reasoning_format in REASONING_FORMATS.values():
            answer = _without_empty_reasoning(reasoning_format, answer)
        parser = _parse(AnswerFormat(tools=[_TOOL], tool_format=tool_format), answer)
        try:
            calls = [
                {"name": call.name, "arguments": json.loads(call.arguments)}
                for call in join_calls(parser.tool_calls)
            ]
        except ValueError:
            return False
        rest = "".join(parser.text).strip()
        is_end_of_turn = rest == self._end_of_turn or _END_OF_TURN.fullmatch(rest)
        return (
            calls == _CALLS[:num_calls] and bool(is_end_of_turn) and answer.strip().endswith(rest)
        )

    def _strips(self, reasoning: ReasoningFormat) -> bool:
        """Returns whether the template cuts such reasoning out of an earlier turn's text."""
        content = f"{reasoning.opening}{_REASONING}{reasoning.closing}{_TEXT}"
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": "More?"}]
        rendered = self._render([*turns, {"role": "assistant", "content": "No."}])
        return _TEXT in rendered and _REASONING not in rendered

    def _answer(self, message: Json, switches: Json | None = None) -> str:
        """Returns what the model would write for this message, with any reasoning markers."""
        has_tools = "tool_calls" in message
        prompt = self._render([], has_tools, switches).rpartition(_QUESTION)[2]
        whole = self._render([{"role": "assistant", **message}], has_tools, switches)
        answer = whole.rpartition(_QUESTION)[2]
        # The prompt may go on into the answer, by opening or closing the reasoning.
        for reasoning in REASONING_FORMATS.values():
            for marker in reasoning.closing, reasoning.opening:
                if prompt.rstrip().endswith(marker):
                    prompt = prompt.rstrip().removesuffix(marker)
        return answer.removeprefix(os.path.commonprefix([prompt, answer]))  # noqa: RUF071

    def _render(
        self, turns: Sequence[Json] = (), has_tools: bool = False, switches: Json | None = None
    ) -> str:
        """Renders the question and these turns, or the prompt if there are none. Never fails."""
        chat = Chat(
            [{"role": "user", "content": _QUESTION}, *turns],
            tools=[{"type": "function", "function": _TOOL}] if has_tools else (),
            template_arguments=switches,
        )
        try:
            return self._template.render_sample(chat, add_generation_prompt=not turns)
        except NanoserveError:
            return ""


def _calling(functions: Sequence[Json]) -> Json:
    calls = [{"id": f"sampleid{index}", "function": each} for index, each in enumerate(functions)]
    return {"tool_calls": calls}


def _parse(answer_format: AnswerFormat, answer: str) -> AnswerParser:
    parser = AnswerParser(answer_format, call_id_seed="")
    parser.push(answer, is_last=True)
    return parser


def _without_empty_reasoning(reasoning: ReasoningFormat, answer: str) -> str:
    rest = answer.lstrip().removeprefix(reasoning.opening).lstrip()
    return rest.removeprefix(reasoning.closing) if rest.startswith(reasoning.closing) else answer


def _shows_markers(reasoning: ReasoningFormat, text: str) -> bool:
    """Returns whether a text ends by opening the reasoning, or has both its markers.

    A closing marker alone proves nothing, because some are just the start of an assistant's turn.
    """
    has_both = reasoning.opening in text and reasoning.closing in text
    return has_both or text.rstrip().endswith(reasoning.opening)
