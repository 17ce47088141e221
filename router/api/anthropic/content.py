"""Reads the `system` and the `messages` of a Messages call.

Clients send earlier blocks back with whatever keys they had, and add hints such as
`cache_control`. So a block's type must be known, but the keys that hold no content are not checked.
"""

from itertools import groupby
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import MAX_MESSAGES, Json
from nanoserve.router.api.anthropic.signatures import read_signature
from nanoserve.router.api.anthropic.tools import ToolCatalog
from nanoserve.router.api.blocks.fields import named_items, one_of, text_field, type_of
from nanoserve.router.api.blocks.history import Content, History

_BLOCK_TYPES = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
    "system": ("text", "tool_addition", "tool_removal"),
}
_MESSAGE_KEYS = "role", "content", "clear_at", "output_config"
# Claude Code sends a label for Anthropic's billing as its first system block. It differs between
# conversations, so in the prompt it would keep them from sharing a cached prefix.
_BILLING_LABEL = "x-anthropic-billing-header:"


class ConversationReader:
    """Builds a Chat's messages, and applies the changes to the tools that the blocks make."""

    def __init__(self, tools: ToolCatalog) -> None:
        self.history = History()
        self.effort: str | None = None  # as set by the last system message that has one
        self._tools = tools

    def read_system(self, value: object) -> None:
        content: Content
        if isinstance(value, str):
            content = checks.text("system", value)
        else:
            content = [_read_text(path, block) for path, block in named_items("system", value)]
            if content and content[0].startswith(_BILLING_LABEL) and "\n" not in content[0]:
                del content[0]
        if content:
            self.history.add_text("system", content)

    def read_messages(self, value: object) -> None:
        entries = named_items("messages", value, MAX_MESSAGES)
        if not entries:
            checks.refuse("messages", "a list of at least one message", value)
        messages = [(path, checks.mapping(path, each, _MESSAGE_KEYS)) for path, each in entries]
        user_indices = [i for i, (_, each) in enumerate(messages) if each.get("role") == "user"]
        last_user_index = max(user_indices, default=0)
        for index, (path, message) in enumerate(messages):
            if not _expires(path, message) or index >= last_user_index:
                self._read_message(path, message)

    def _read_message(self, path: str, message: Json) -> None:
        role = one_of(f"{path}.role", message.get("role"), _BLOCK_TYPES)
        config = message.get("output_config", {})
        config = checks.mapping(f"{path}.output_config", config, ("effort",))
        self.effort = config.get("effort", self.effort)
        content = message.get("content", [] if config else None)
        if role == "user" and content == []:
            content = ""  # Without this turn, the answer before it would become a prefill.
        if not isinstance(content, list):
            self.history.add_text(role, checks.text(f"{path}.content", content))
            return

        def type_of_block(entry: tuple[str, Any]) -> str:
            return type_of(*entry, _BLOCK_TYPES[role])

        # Text blocks that follow each other are the parts of one message.
        for kind, entries in groupby(named_items(f"{path}.content", content), type_of_block):
            if kind == "text":
                self.history.add_text(role, [_read_text(*entry) for entry in entries])
                continue
            for block_path, block in entries:
                self._read_block(block_path, block)

    def _read_block(self, path: str, block: Json) -> None:
        """A redacted_thinking block adds nothing, because only Anthropic can read it."""
        if block["type"] == "thinking":
            self.history.add_reasoning(_read_thinking(path, block))
        elif block["type"] == "tool_use":
            arguments = checks.json_object(f"{path}.input", block.get("input"))
            name = text_field(path, block, "name")
            self.history.add_call(text_field(path, block, "id"), name, arguments)
        elif block["type"] == "tool_result":
            call_id = text_field(path, block, "tool_use_id")
            self.history.add_result(call_id, self._read_result(path, block))
        elif block["type"] == "tool_addition":
            self._tools.show(self._read_changed_tool(f"{path}.tool", block.get("tool")))
        elif block["type"] == "tool_removal":
            self._tools.hide(self._read_changed_tool(f"{path}.tool", block.get("tool")))

    def _read_result(self, path: str, block: Json) -> Content:
        value = block.get("content")
        content: Content
        if isinstance(value, str):
            content = checks.tool_output(f"{path}.content", value)
        else:
            content = [
                self._read_result_part(*part) for part in named_items(f"{path}.content", value)
            ]
        if not checks.flag(f"{path}.is_error", block.get("is_error")):
            return content
        # Templates have no flag for a call that failed, so the text must say so.
        text = content if isinstance(content, str) else "\n".join(content)
        return f"Error: {text}"

    def _read_result_part(self, path: str, part: Any) -> str:
        if type_of(path, part, ("text", "tool_reference")) == "text":
            return checks.tool_output(f"{path}.text", part.get("text"))
        name = text_field(path, part, "tool_name")
        self._tools.show(name)
        return f"The tool {name} can now be called."

    def _read_changed_tool(self, path: str, tool: Any) -> str:
        """Returns the name of the tool that a system message adds or removes."""
        if type_of(path, tool, ("tool_reference", "tool_definition")) == "tool_reference":
            return text_field(path, tool, "name")
        return self._tools.define(f"{path}.definition", tool.get("definition"))


def _expires(path: str, message: Json) -> bool:
    """Whether the model sees the message only until the next one from the user."""
    allowed = ("never", "next_user_message") if message.get("role") == "system" else ("never",)
    return one_of(f"{path}.clear_at", message.get("clear_at", "never"), allowed) != "never"


def _read_text(path: str, block: Any) -> str:
    type_of(path, block, ("text",))
    return text_field(path, block, "text")


def _read_thinking(path: str, block: Json) -> str:
    shown = checks.text(f"{path}.thinking", block.get("thinking") or "")
    signature = checks.text(f"{path}.signature", block.get("signature") or "")
    return shown or read_signature(f"{path}.signature", signature)
