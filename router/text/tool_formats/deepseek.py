# ruff: noqa: RUF001, RUF002 (DeepSeek's markers have full-width bars)
"""The formats of DeepSeek. V3 and R1 put JSON in a code block, and V3.1 leaves the block out:

<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Paris"}
<｜tool▁call▁end｜><｜tool▁calls▁end｜>

V3.2 and later write DSML, and differ in the names of its tags:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="weather">
<｜DSML｜parameter name="city" string="true">Paris</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜tool_calls>
"""

from dataclasses import replace

from nanoserve.router.text.tool_formats.json_calls import NameAndJsonFormat
from nanoserve.router.text.tool_formats.tag_calls import TagFormat

_CALLS_BEGIN = "<｜tool▁calls▁begin｜>"
_CALLS_END = "<｜tool▁calls▁end｜>"
_CALL_BEGIN = "<｜tool▁call▁begin｜>"
_CALL_END = "<｜tool▁call▁end｜>"
_SEP = "<｜tool▁sep｜>"
_DSML = "｜DSML｜"

V3_1_CALLS = NameAndJsonFormat(
    opening=_CALLS_BEGIN,
    name_opening=_CALL_BEGIN,
    name_closing=_SEP,
    call_closing=_CALL_END,
    list_closing=_CALLS_END,
    markers=(_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP),
)
V3_CALLS = replace(
    V3_1_CALLS,
    name_opening=f"{_CALL_BEGIN}function{_SEP}",
    name_closing="\n```json\n",
    call_closing=f"\n```{_CALL_END}",
)


def _dsml(calls_tag: str, call_tag: str, argument_tag: str) -> TagFormat:
    return TagFormat(
        opening=f"<{_DSML}{calls_tag}>",
        list_opening="\n",
        name_opening=f'<{_DSML}{call_tag} name="',
        name_closing='">',
        key_opening=f'<{_DSML}{argument_tag} name="',
        key_closing='" string="',
        string_flag='true">',
        json_flag='false">',
        value_closing=f"</{_DSML}{argument_tag}>",
        arguments_closing=f"</{_DSML}{call_tag}>",
        list_closing=f"\n</{_DSML}{calls_tag}>",
        markers=(_DSML,),
    )


V3_2_CALLS = _dsml("function_calls", "invoke", "parameter")
V4_CALLS = _dsml("tool_calls", "invoke", "parameter")
V4_1_CALLS = _dsml(" calls", " invoke", " parameter")
