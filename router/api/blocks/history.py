"""Gathers a conversation's blocks into the messages of a Chat."""

from dataclasses import dataclass, field
from typing import Any

# A message's content as the caller wrote it: one string, or the texts of its parts.
Content = str | list[str]
ChatMessage = dict[str, Any]


@dataclass
class _AssistantTurn:
    """The blocks of one earlier answer, which a chat template writes as one turn."""

    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)

    def as_message(self) -> ChatMessage:
        message: ChatMessage = {"role": "assistant"}
        if self.texts:
            # One text is a string, as the model wrote it.
            message["content"] = self.texts[0] if len(self.texts) == 1 else _as_parts(self.texts)
        if self.reasoning:
            message["reasoning_content"] = "\n\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class History:
    """A conversation that is built block by block. The assistant's adjacent blocks are one turn."""

    def __init__(self) -> None:
        self._turns: list[ChatMessage | _AssistantTurn] = []

    def messages(self) -> list[ChatMessage]:
        return [turn if isinstance(turn, dict) else turn.as_message() for turn in self._turns]

    def add_text(self, role: str, content: Content) -> None:
        if role == "assistant":
            self._assistant_turn().texts += [content] if isinstance(content, str) else content
        else:
            self._add_message(content, role=role)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        self._assistant_turn().calls.append(call)

    def add_result(self, call_id: str | None, content: Content) -> None:
        self._add_message(content, role="tool", tool_call_id=call_id)

    def _add_message(self, content: Content, **keys: str | None) -> None:
        chat_content = content if isinstance(content, str) else _as_parts(content)
        self._turns.append({**keys, "content": chat_content})

    def _assistant_turn(self) -> _AssistantTurn:
        """Returns the assistant's turn at the end, which is started if there is none."""
        if self._turns and isinstance(self._turns[-1], _AssistantTurn):
            return self._turns[-1]
        turn = _AssistantTurn()
        self._turns.append(turn)
        return turn


def _as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]
