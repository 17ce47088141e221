"""The format of Hermes, which Qwen2.5, Qwen3, Granite 4 and SmolLM3 use too.

<tool_call>
{"name": "weather", "arguments": {"city": "Paris"}}
</tool_call>
"""

from nanoserve.router.text.tool_formats.json_calls import JsonObjectFormat

CALLS = JsonObjectFormat(
    opening="<tool_call>",
    call_opening="\n",
    call_closing="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    instruction=r"""<tool_call>\s*\{\s*["'](name|arguments)["']""",
)
