"""Gathers a conversation's blocks into the messages of a Chat."""

from typing import Any

# A message's content as the caller wrote it: one string, or the texts of its parts.
Content = str | list[str]


class History:
    """A list of messages that is built block by block.

    The assistant's blocks that follow each other become one message, because a chat template
    writes the reasoning, the text and the calls of one answer as one turn.
    """

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_text(self, role: str, content: Content) -> None:
        if role != "assistant":
            self.messages.append({"role": role, "content": _as_chat_content(content)})
            return
        answer = self._answer()
        for text in [content] if isinstance(content, str) else content:
            _add_part(answer, text)

    def add_reasoning(self, text: str) -> None:
        if text:
            answer = self._answer()
            earlier = answer.get("reasoning_content")
            answer["reasoning_content"] = f"{earlier}\n\n{text}" if earlier else text

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._answer().setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Content) -> None:
        message = {"role": "tool", "tool_call_id": call_id, "content": _as_chat_content(content)}
        self.messages.append(message)

    def _answer(self) -> dict[str, Any]:
        """Returns the assistant's message at the end, which is started if there is none."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant"})
        return self.messages[-1]


def _add_part(answer: dict[str, Any], text: str) -> None:
    """The content stays a string, as the model wrote it, until it has a second part."""
    content = answer.get("content")
    if not content:
        answer["content"] = text
        return
    if isinstance(content, str):
        answer["content"] = _as_chat_content([content])
    answer["content"] += _as_chat_content([text])


def _as_chat_content(content: Content) -> Any:
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": text} for text in content]
