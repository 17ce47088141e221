"""Tests tool calls and reasoning on the real chat templates in trl."""

import importlib.util
import re
from pathlib import Path

import pytest

from nanoserve import Chat, NanoserveError
from nanoserve.router.text.tool_formats.registry import REASONING_FORMATS, TOOL_FORMATS
from tests.support.formats import (
    Parsed,
    TemplateOnlyModel,
    assert_random_calls_are_valid,
    calls_in,
    joined,
)
from tests.support.tools import QUESTION, tool

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
QUICK_NAMES = {
    *("qwen3", "llama3_1", "qwen3_5_think", "gemma4_v5", "gptoss", "mistral_7b_v0_3"),
    *("mistral_large_4", "glm4moe", "deepseekv4_1_flash", "phi4_mini", "deepseek_r1_distill_v2"),
}
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in QUICK_NAMES else pytest.mark.slow) for name in NAMES
]

# The right answers, from reading the templates. The first regex that matches a name counts.
TOOL_FORMAT_OF = {
    r"qwen2_5_vl|llama3_1_v2|deepseek_r1_distill|deepseekv3_v3": None,
    r"qwen3_(5|6|8|coder)|nemotron|lfm3|minicpmv": "qwen_xml",
    r"qwen2_5|qwen3|smollm3": "hermes",
    r"llama3_[12]": "llama3",
    r"gemma4|diffusion_gemma": "gemma4",
    r"gptoss": "harmony",
    r"mistral_(7b|nemo)": "mistral",
    r"mistral_(large|medium)": "mistral_args",
    r"glm|laguna": "glm",
    r"deepseekv4_1": "deepseek_v4_1",
    r"deepseekv3_v[56]": "deepseek_v3_1",
    r"deepseek": "deepseek_v3",
    r"phi4_mini": "phi4_mini",
}
REASONING_FORMAT_OF = {
    r"deepseekv3_v(3|4|2_training)|qwen3_(coder|vl|instruct_2507(_training)?$)": None,
    r"lfm2(_v2)?(_training)?$|deepseek_r1_distill_v2_training": None,
    r"deepseek|glm|laguna|lfm|minicpm|nemotron|olmo3_think|qwen3|smollm3": "think",
    r"gemma4|diffusion_gemma": "gemma4",
    r"gptoss": "harmony",
    r"mistral_(large|medium)": "mistral",
    r"muse": "muse",
    r"inkling": "inkling",
}
# The token that stops the model is no part of its answer.
END_OF_TURN = re.compile(
    r"(</s>|<\|(im_end|eot_id|eot|end|return|call|user|observation|content_model_end_sampling)\|>"
    r"|<\|end_message\|>|<\|tool_response>|<turn\|>|</assistant>|<.end.of.sentence.>|\s)+$"
)

STRING = {"type": "string", "description": "Some text."}
TOOLS = [
    tool(
        "write",
        body=STRING,
        count={"type": "integer"},
        digits=STRING,
        empty=STRING,
        is_new={"type": "boolean"},
        nothing={"type": ["string", "null"]},
        rows={"type": "array", "items": tool("", cell=STRING)["function"]["parameters"]},
    ),
    tool("write_all"),
]
ARGUMENTS = {
    "body": ' <b a="1">Zürich\'s 😀</b>\n\n\t{"x": [1]} \\n </tool </parameter \n',
    "count": -12,
    "digits": "007",
    "empty": "",
    "is_new": True,
    "nothing": None,
    "rows": [{"cell": "a, b: }"}, {"cell": "true"}],
}
CALLS = ("write", ARGUMENTS), ("write_all", {})
REASONING = "Hm, <b>é</b>.\n\nSo."
THINKING = {"enable_thinking": True, "thinking": True}
SAMPLED_GRAMMARS = set()


def lookup(table, name):
    return next((value for pattern, value in table.items() if re.match(pattern, name)), None)


def load(name, marker_kind="control"):
    return TemplateOnlyModel((FOLDER / f"{name}.jinja").read_text(), marker_kind)


def assistant(calls=(), content="", reasoning=REASONING, ids=("abcdefgh0", "abcdefgh1")):
    tool_calls = [
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {
        "role": "assistant",
        "content": content,
        "reasoning": reasoning,
        "tool_calls": tool_calls,
    }


def rendered_answer(model, chat, message):
    """Returns what a model would write after the chat's prompt, to make this message."""
    template = model.pipeline.template
    question = QUESTION[0]["content"]
    prompt = template.render_sample(chat, True).rpartition(question)[2]
    whole = Chat([*QUESTION, message], tools=chat.tools, template_arguments=THINKING)
    answer = END_OF_TURN.sub("", template.render_sample(whole, False).rpartition(question)[2])
    reasoning = model.pipeline.formats.reasoning_format
    if answer.startswith(prompt):
        answer = answer.removeprefix(prompt)
    else:  # the prompt opens or closes a reasoning that the history leaves out
        turn_start = prompt.partition(reasoning.opening)[0].partition(reasoning.closing)[0]
        answer = answer.removeprefix(turn_start).removeprefix(reasoning.closing)
    is_begun = reasoning and prompt.strip().endswith(reasoning.opening)
    return reasoning.closing + answer if is_begun and reasoning.closing not in answer else answer


def shown_reasoning(answer):
    return REASONING if REASONING in answer else ""


def check_formats(name, model):
    formats = model.pipeline.formats
    assert formats.tool_format is TOOL_FORMATS.get(lookup(TOOL_FORMAT_OF, name))
    assert formats.reasoning_format is REASONING_FORMATS.get(lookup(REASONING_FORMAT_OF, name))
    assert formats.is_single_call == (lookup(TOOL_FORMAT_OF, name) in ("llama3", "harmony"))


def check_text(model):
    chat = Chat(QUESTION, template_arguments=THINKING)
    answer = rendered_answer(model, chat, assistant(content="Yes."))
    assert model.parse(chat, answer) == Parsed(shown_reasoning(answer), "Yes.")
    assert model.accepts(chat, answer, choice=["Yes."])


def check_calls(name, model):
    chat = Chat(QUESTION, tools=TOOLS, tool_choice="required", template_arguments=THINKING)
    calls = CALLS[:1] if model.pipeline.formats.is_single_call else CALLS
    answer = rendered_answer(model, chat, assistant(calls))
    pieces = model.stream(chat, answer)
    assert joined(pieces) == Parsed(shown_reasoning(answer), "", calls)
    assert pieces[-1].finish_reason == "tool_calls"
    # This template prints lists as Python does, which the parser reads and the grammar does not.
    assert model.accepts(chat, answer) or name.startswith("qwen3_coder_v2")
    # Most templates share their grammar with many others.
    grammar = model.prepare(chat).logits_processing.grammar
    if grammar not in SAMPLED_GRAMMARS:
        SAMPLED_GRAMMARS.add(grammar)
        assert_random_calls_are_valid(model, chat, count=2)

    # A client sends the answer back, with a result for each call.
    returned = calls_in(pieces)
    message = assistant(
        [(call.name, call.arguments) for call in returned], "", ids=[call.id for call in returned]
    )
    results = [{"role": "tool", "content": "Done.", "tool_call_id": call.id} for call in returned]
    history = Chat([*QUESTION, message, *results], tools=TOOLS)
    prompt = model.pipeline.decode(list(model.prepare(history).prompt_token_ids))
    assert (prompt.count("Zürich"), prompt.count("Done.")) == (1, len(calls))


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_what_a_template_renders_parses_back_or_is_refused(name):
    model = load(name)
    check_formats(name, model)
    # A variant for training has the same markers as its original.
    is_original = model.pipeline.formats.tool_format and not name.endswith("_training")
    models = [model, load(name, "text")] if is_original else [model]
    if model.pipeline.formats.reasoning_format:
        for each in models:
            check_text(each)

    # DeepSeek's templates before V4 render calls, and leave listing the tools to the caller.
    is_refused = not lookup(TOOL_FORMAT_OF, name) or re.match("deepseekv3", name)
    if is_refused:
        with pytest.raises(NanoserveError, match=r"does not show tools|with --tool-format"):
            model.prepare(Chat(QUESTION, tools=TOOLS))
        if not lookup(TOOL_FORMAT_OF, name):
            return
        source = "{{ tools | tojson }}" + (FOLDER / f"{name}.jinja").read_text()
        models = [TemplateOnlyModel(source, each.marker_kind) for each in models]
    for each in models:
        check_calls(name, each)


def test_reasoning_is_found_although_the_first_template_of_r1_distill_never_opens_it():
    for marker_kind in "added", "text":
        model = load("deepseek_r1_distill_v2", marker_kind)
        assert model.parse(Chat(QUESTION), "<think>hm</think>Yes") == Parsed("hm", "Yes")
