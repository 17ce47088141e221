"""The format of Phi-4-mini. Its template only lists the tools, and cannot render a call.

<|tool_call|>[{"name": "weather", "arguments": {"city": "Paris"}}]<|/tool_call|>
"""

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat

CALLS = JsonObjectFormat(
    opening="<|tool_call|>",
    list_opening="[",
    separator=", ",
    list_closing="]",
    closing="<|/tool_call|>",
    markers=("<|tool_call|>", "<|/tool_call|>"),
    instruction=r"<\|tool\|>\[.*\]<\|/tool\|><\|end\|>",
)
