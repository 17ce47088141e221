"""The format of Granite 3. Its templates ask for it in words, and cannot render a call.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]
"""

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat

CALLS = JsonObjectFormat(
    opening="<|tool_call|>",
    list_opening="[",
    separator=", ",
    list_closing="]",
    markers=("<|tool_call|>",),
    instruction=r"<\|tool_call\|> followed by a JSON list",
)
