"""The format of GLM-4.5 and later. From GLM-4.7 on, it has no line breaks.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Paris</arg_value>
</tool_call>
"""

from nanoserve.router.text.tool_formats.tag_calls import TagFormat

CALLS = TagFormat(
    opening="<tool_call>",
    key_opening="<arg_key>",
    key_closing="</arg_key>\n<arg_value>",
    value_closing="</arg_value>",
    arguments_closing="</tool_call>",
    markers=(
        *("<tool_call>", "</tool_call>"),
        *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
)
