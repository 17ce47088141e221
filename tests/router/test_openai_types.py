"""Walks the request types of the `openai` package, and finds out what we do with each field.

Each field is sent with a few values. It is honoured if they give different requests, a hint if they
all give the same, and refused if only a value that changes nothing is accepted. The findings must
equal the lists below, so this fails when the package gains a field, until someone decides on it.

`tools<function>` is the member of a union that has this `type` or `role`. A type is walked only
where it first appears, and not below a hint or a refusal.
"""

from collections.abc import Iterable
from dataclasses import replace
from types import NoneType, UnionType
from typing import Literal, Required, Union, get_args, get_origin

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming
from openai.types.embedding_create_params import EmbeddingCreateParams
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints, is_typeddict

from nanoserve import NanoserveError
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.api.pooling_routes import parse_embedding_call
from nanoserve.router.api.responses.requests import parse_responses_call
from tests.support.tools import QUESTION, named

CHAT = {
    "honoured": """
        frequency_penalty function_call function_call.name functions functions.description
        functions.name functions.parameters logit_bias logprobs max_completion_tokens max_tokens
        messages messages<assistant>.content messages<assistant>.content<refusal>.refusal
        messages<assistant>.function_call messages<assistant>.function_call.arguments
        messages<assistant>.function_call.name messages<assistant>.name messages<assistant>.refusal
        messages<assistant>.tool_calls messages<assistant>.tool_calls<function>.function
        messages<assistant>.tool_calls<function>.function.arguments
        messages<assistant>.tool_calls<function>.function.name
        messages<assistant>.tool_calls<function>.id messages<developer>.content
        messages<developer>.content.text messages<developer>.name messages<function>.content
        messages<function>.name messages<system>.content messages<system>.name
        messages<tool>.content messages<tool>.tool_call_id messages<user>.content
        messages<user>.name model n parallel_tool_calls presence_penalty reasoning_effort
        response_format response_format<json_schema>.json_schema
        response_format<json_schema>.json_schema.schema
        response_format<json_schema>.json_schema.strict seed stop stream stream_options
        stream_options.include_usage temperature tool_choice
        tool_choice<allowed_tools>.allowed_tools tool_choice<allowed_tools>.allowed_tools.mode
        tool_choice<allowed_tools>.allowed_tools.tools tool_choice<function>.function
        tool_choice<function>.function.name tools tools<function>.function
        tools<function>.function.description tools<function>.function.name
        tools<function>.function.parameters tools<function>.function.strict top_logprobs top_p
    """,
    "hint": """
        messages<developer>.content.prompt_cache_breakpoint metadata prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention
        response_format<json_schema>.json_schema.description
        response_format<json_schema>.json_schema.name safety_identifier service_tier store
        stream_options.include_obfuscation user verbosity
    """,
    "refused": """
        audio messages<assistant>.audio messages<assistant>.tool_calls<custom>
        messages<user>.content<file> messages<user>.content<image_url>
        messages<user>.content<input_audio> modalities moderation tool_choice<custom> tools<custom>
        web_search_options
    """,
}
COMPLETIONS = {
    "honoured": """
        echo frequency_penalty logit_bias logprobs max_tokens model n presence_penalty prompt seed
        stop stream stream_options stream_options.include_usage temperature top_p
    """,
    "hint": """
        stream_options.include_obfuscation user
    """,
    "refused": """
        best_of suffix
    """,
}
RESPONSES = {
    "honoured": """
        input input<additional_tools>.tools input<custom_tool_call>.call_id
        input<custom_tool_call>.input input<custom_tool_call>.name input<custom_tool_call>.namespace
        input<custom_tool_call_output>.call_id input<custom_tool_call_output>.output
        input<function_call>.arguments input<function_call>.call_id input<function_call>.name
        input<function_call>.namespace input<function_call_output>.call_id
        input<function_call_output>.output input<function_call_output>.output<input_text>.text
        input<message>.content input<message>.content<input_text>.text
        input<message>.content<output_text>.text input<message>.content<refusal>.refusal
        input<message>.role input<reasoning>.content input<reasoning>.content.text
        input<reasoning>.summary input<reasoning>.summary.text instructions max_output_tokens model
        parallel_tool_calls reasoning reasoning.effort reasoning.generate_summary reasoning.summary
        stream temperature text text.format text.format<json_schema>.schema
        text.format<json_schema>.strict tool_choice tool_choice<allowed_tools>.mode
        tool_choice<allowed_tools>.tools tool_choice<custom>.name tool_choice<function>.name tools
        tools<custom>.description tools<custom>.format tools<custom>.format<grammar>.definition
        tools<custom>.format<grammar>.syntax tools<custom>.name tools<function>.description
        tools<function>.name tools<function>.parameters tools<function>.strict
        tools<namespace>.description tools<namespace>.name tools<namespace>.tools
        tools<namespace>.tools<function>.description tools<namespace>.tools<function>.name
        tools<namespace>.tools<function>.parameters tools<namespace>.tools<function>.strict top_p
        truncation
    """,
    "hint": """
        access_programs background_options image input<additional_tools>.id
        input<custom_tool_call>.async input<custom_tool_call>.caller input<custom_tool_call>.id
        input<custom_tool_call_output>.caller input<custom_tool_call_output>.id
        input<custom_tool_call_output>.status input<function_call>.async input<function_call>.caller
        input<function_call>.id input<function_call>.status input<function_call_output>.caller
        input<function_call_output>.id input<function_call_output>.name
        input<function_call_output>.namespace
        input<function_call_output>.output<input_text>.prompt_cache_breakpoint
        input<function_call_output>.status
        input<message>.content<input_text>.prompt_cache_breakpoint
        input<message>.content<output_text>.annotations input<message>.content<output_text>.logprobs
        input<message>.id input<message>.phase input<message>.status
        input<reasoning>.encrypted_content input<reasoning>.id input<reasoning>.status
        max_tool_calls metadata prompt_cache_key prompt_cache_options.comparison_response_id
        prompt_cache_options.mode prompt_cache_options.ttl prompt_cache_retention reasoning.context
        safety_identifier service_tier storage_routing store stream_options
        text.format<json_schema>.description text.format<json_schema>.name text.verbosity
        tools<custom>.allowed_callers tools<custom>.async tools<custom>.defer_loading
        tools<function>.allowed_callers tools<function>.async tools<function>.defer_loading
        tools<function>.output_schema tools<namespace>.tools<function>.allowed_callers
        tools<namespace>.tools<function>.async tools<namespace>.tools<function>.defer_loading
        tools<namespace>.tools<function>.output_schema user
    """,
    "refused": """
        background context_management conversation include
        input<additional_tools>.tools<code_interpreter>
        input<additional_tools>.tools<image_generation> input<additional_tools>.tools<local_shell>
        input<additional_tools>.tools<mcp> input<additional_tools>.tools<programmatic_tool_calling>
        input<apply_patch_call> input<apply_patch_call_output> input<clock_call>
        input<clock_call_output> input<code_interpreter_call> input<compaction>
        input<compaction_trigger> input<computer_call> input<computer_call_output>
        input<configuration_update> input<current_time_reminder> input<file_search_call>
        input<function_call_output>.output<input_audio>
        input<function_call_output>.output<input_file>
        input<function_call_output>.output<input_image> input<image_generation_call>
        input<item_reference> input<local_shell_call> input<local_shell_call_output>
        input<mcp_approval_request> input<mcp_approval_response> input<mcp_call>
        input<mcp_list_tools> input<message>.content<input_file> input<message>.content<input_image>
        input<message>.content<input_video_reference> input<program> input<program_output>
        input<reasoning_deadline> input<shell_call> input<shell_call_output> input<tool_search_call>
        input<tool_search_output> input<video_metadata_call> input<video_metadata_call_output>
        input<video_read_call> input<video_read_call_output> input<web_search_call> moderation
        previous_response_id prompt prompt_cache_options.prewarm reasoning.experimental.persistent
        reasoning.mode tool_choice<apply_patch> tool_choice<file_search> tool_choice<mcp>
        tool_choice<programmatic_tool_calling> tool_choice<shell> tools<apply_patch> tools<clock>
        tools<code_interpreter> tools<computer> tools<computer_use_preview> tools<file_search>
        tools<image_generation> tools<local_shell> tools<mcp> tools<programmatic_tool_calling>
        tools<shell> tools<tool_search> tools<video_read> tools<web_search>
        tools<web_search_preview> top_logprobs
    """,
}
EMBEDDINGS = {
    "honoured": """
        dimensions encoding_format input model
    """,
    "hint": """
        user
    """,
    "refused": "",
}

NAMES = "lamp", "weather"
CHAT_TOOLS = [named(name) for name in NAMES]
RESPONSES_TOOLS = [{"type": "function", "name": name} for name in NAMES]
SCHEMAS = {"type": "object"}, {"type": "object", "title": "A"}
PLAIN_SAMPLES = {str: NAMES, int: (1, 2), float: (0.25, 0.5), bool: (False, True), object: SCHEMAS}
# The package types the entries of these lists only as mappings.
SPECIAL_SAMPLES = {
    ("ChatCompletionAllowedToolsParam", "tools"): [CHAT_TOOLS[:1], CHAT_TOOLS],
    ("ToolChoiceAllowedParam", "tools"): [RESPONSES_TOOLS[:1], RESPONSES_TOOLS],
}


def members(annotation):
    """Returns the types in a union, without None."""
    if get_origin(annotation) in (Union, UnionType):
        return [each for each in get_args(annotation) if each is not NoneType]
    return [annotation]


def is_list(annotation):
    origin = get_origin(annotation)
    return origin is not dict and isinstance(origin, type) and issubclass(origin, Iterable)


def fields_of(typed_dict):
    return get_type_hints(typed_dict)


def is_required(typed_dict, name):
    return get_origin(get_type_hints(typed_dict, include_extras=True)[name]) is Required


def tags_of(typed_dict):
    """Returns the fields that tell a union's members apart."""
    literals = {
        name: get_args(members(annotation)[0])
        for name, annotation in fields_of(typed_dict).items()
        if name in ("type", "role") and get_origin(members(annotation)[0]) is Literal
    }
    return {name: each[0] for name, each in literals.items() if name == "type" or len(each) == 1}


def field_samples(typed_dict, name):
    special = SPECIAL_SAMPLES.get((typed_dict.__name__, name))
    return special or samples(fields_of(typed_dict)[name])


def smallest(typed_dict):
    """Returns a value of the type with only its required fields."""
    names = [name for name in fields_of(typed_dict) if is_required(typed_dict, name)]
    return {name: field_samples(typed_dict, name)[0] for name in names} | tags_of(typed_dict)


def samples(annotation):
    """Returns some values of each type in a union."""
    values = []
    for member in members(annotation):
        arguments = get_args(member)
        if is_typeddict(member):
            values.append(smallest(member))
        elif get_origin(member) is Literal:
            values += arguments
        elif get_origin(member) is dict:
            is_schema = arguments[1] is object
            values += SCHEMAS if is_schema else [{"1": each} for each in samples(arguments[1])]
        elif is_list(member):
            values += [[each] for each in samples(arguments[0])]
        else:
            values += PLAIN_SAMPLES[member]
    return values


def nested_types(annotation, place):
    """Yields each TypedDict in a field's type, with a function that makes a body from one."""
    for member in members(annotation):
        if is_typeddict(member):
            yield member, place
        elif is_list(member):
            yield from nested_types(get_args(member)[0], lambda value: place([value]))


class Walk:
    """Collects the paths of one API's fields, by what its parser does with them."""

    def __init__(self, parse):
        self.found = {"honoured": set(), "hint": set(), "refused": set()}
        self._parse = parse
        self._walked = set()

    def outcome(self, body):
        """Returns what the body asks for, or None if it is refused."""
        try:
            return repr(self._parse(body))
        except NanoserveError as error:
            refusal = error
        assert " cannot have " not in refusal.message, f"no decision on this field: {refusal}"
        assert (refusal.reason.http_status, bool(refusal.field)) == (400, True), refusal
        return None

    def visit(self, typed_dict, path, place, base):
        """`place` makes a body from a value of the type, and `base` is such a value."""
        self._walked.add(typed_dict)
        annotations = fields_of(typed_dict)
        # Tools appear in `input` too, where their paths would be longer.
        for name in sorted(annotations.keys() - tags_of(typed_dict), reverse=True):

            def place_field(value, name=name):
                return place(base | {name: value})

            field_path = f"{path}.{name}".lstrip(".")
            nested = list(nested_types(annotations[name], place_field))
            bodies = [place_field(value) for value in field_samples(typed_dict, name)]
            # A mapping may have no effect until one of its optional fields is set.
            for inner, place_inner in nested:
                bodies += map(place_inner, variations(inner))
            kind = self._kind(self.outcome(place(base)), list(map(self.outcome, bodies)))
            is_mixed = kind == "refused" and len(nested) == 1 and self._accepts(*nested[0])
            if not is_mixed:
                self.found[kind].add(field_path)
            if kind == "honoured" or is_mixed:
                self._visit_nested(field_path, nested)

    def _visit_nested(self, path, nested):
        for inner, place in nested:
            tags = tags_of(inner)
            tag = tags.get("type") or tags.get("role")
            inner_path = f"{path}<{tag}>" if tag and len(nested) > 1 else path
            if inner in self._walked:
                continue
            if self._accepts(inner, place):
                self.visit(inner, inner_path, place, smallest(inner))
            else:
                self._walked.add(inner)
                self.found["refused"].add(inner_path)

    def _accepts(self, typed_dict, place):
        return self.outcome(place(smallest(typed_dict))) is not None

    @staticmethod
    def _kind(unchanged, outcomes):
        assert unchanged is not None
        if set(outcomes) - {unchanged, None}:
            return "honoured"
        return "refused" if None in outcomes else "hint"


def variations(typed_dict):
    base = smallest(typed_dict)
    for name in fields_of(typed_dict):
        yield from (base | {name: value} for value in field_samples(typed_dict, name))


def parse_chat_body(body):
    if "functions" not in body:
        body = {"tools": CHAT_TOOLS} | body
    return parse_call({"logprobs": True, "request_id": "id"} | body, is_chat=True)


def parse_responses_body(body):
    if "tool_choice" in body:
        body = body | {"tools": RESPONSES_TOOLS}
    if isinstance(body["input"], list):
        body = body | {"input": [*QUESTION, *body["input"]]}
    call = parse_responses_call(body | {"request_id": "id"})
    # A response repeats even its hints.
    return replace(call, echoed_fields={}, toolbox=call.toolbox.identities)


def parse_completion_body(body):
    return parse_call(body | {"request_id": "id"}, is_chat=False)


@pytest.mark.parametrize(
    ("params", "parse", "base", "expected"),
    [
        (ChatParams, parse_chat_body, {"messages": QUESTION}, CHAT),
        (CompletionCreateParamsStreaming, parse_completion_body, {"prompt": "a"}, COMPLETIONS),
        (ResponseCreateParamsStreaming, parse_responses_body, {"input": "a"}, RESPONSES),
        (EmbeddingCreateParams, parse_embedding_call, {"input": "a"}, EMBEDDINGS),
    ],
    ids=["chat", "completions", "responses", "embeddings"],
)
def test_each_field_is_honoured_a_hint_or_refused_on_purpose(params, parse, base, expected):
    walk = Walk(parse)
    walk.visit(params, "", lambda body: body, base)
    assert walk.found == {kind: set(paths.split()) for kind, paths in expected.items()}
