"""The format of Qwen3-Coder and Qwen3.5, which Nemotron 3 uses too.

<tool_call>
<function=weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

from nanoserve.router.text.tool_formats.tag_calls import TagFormat

CALLS = TagFormat(
    opening="<tool_call>",
    name_opening="\n<function=",
    name_closing=">",
    key_opening="<parameter=",
    key_closing=">",
    padding="\n",
    value_closing="</parameter>",
    arguments_closing="</function>",
    call_closing="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>", "</function>", "</parameter>"),
)
