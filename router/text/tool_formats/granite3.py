"""The format of Granite 3. Its templates ask for it in words, and cannot render a call.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]
"""

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat

CALLS = JsonObjectFormat(
    opening="<|tool_call|>",
    other_openings=("<tool_call>",),  # Granite 3.1 spells this out, whatever its prompt says
    list_opening="[",
    separator=", ",
    list_closing="]",
    markers=("<|tool_call|>", "<tool_call>"),
    instruction=r"<\|tool_call\|> followed by a JSON list",
)
