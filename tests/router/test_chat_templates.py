"""Tests what goes into a prompt, on the real chat templates in trl, against transformers."""

import copy
import importlib.util
import json
import re
from functools import cache
from pathlib import Path

import pytest
import transformers

from nanoserve import LLM, Chat, NanoserveError, SamplingParams
from nanoserve.common.api import conversion
from nanoserve.common.api.request import Request
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.chat import jinja_sandbox
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.format_detection import ModelFormats
from nanoserve.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import START
from tests.support.formats import TemplateOnlyModel, byte_tokenizer
from tests.support.local import text_assets, text_pipeline
from tests.support.tools import THINK, TOOL_TEMPLATE

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
QUICK_NAMES = {"gemma3", "gptoss", "llama3_1", "mistral_7b_v0_3", "phi4_mini", "qwen3"}
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in QUICK_NAMES else pytest.mark.slow) for name in NAMES
]


def message(role, content, **keys):
    return {"role": role, "content": content, **keys}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(argument="zargument", call_id="abcdefghi"):
    function = {"name": "weather", "arguments": {"city": argument}}
    return {"id": call_id, "type": "function", "function": function}


def call_with(arguments):
    return {"function": {"name": "f", "arguments": arguments}}


def function_tool(**function):
    return {"type": "function", "function": function}


# Each word that starts with z must reach the prompt.
SYSTEM, USER = message("system", "zsystem"), message("user", "zuser")
ANSWER, AGAIN = message("assistant", "zanswer"), message("user", "zagain")
CALL = message("assistant", "", tool_calls=[call()])
RESULT = message("tool", "zresult", tool_call_id="abcdefghi")
TWO_CALLS = message("assistant", "", tool_calls=[call(), call("zsecond", "bcdefghij")])
SECOND_RESULT = message("tool", "zother", tool_call_id="bcdefghij")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
TOOL = function_tool(name="ztool", description="Tells.", parameters=SCHEMA)

CHATS = {
    "plain": [SYSTEM, USER, ANSWER, AGAIN],
    "system parts": [message("system", parts("zone", "ztwo")), USER],
    "user parts": [message("user", parts("zone ", "ztwo"))],
    "one part": [message("user", parts("zone"))],
    "assistant parts": [USER, message("assistant", parts("zone", "ztwo")), AGAIN],
    "reasoning": [USER, ANSWER | {"reasoning_content": "Hm."}, AGAIN],
    "empty values": [USER | {"name": ""}, ANSWER | {"reasoning_content": ""}, AGAIN],
    "two systems": [SYSTEM, message("system", "zmore"), USER],
    "late system": [SYSTEM, USER, ANSWER, message("system", "zlate"), AGAIN],
    "two users": [SYSTEM, USER, AGAIN],
    "empty answer": [USER, message("assistant", ""), AGAIN],
    "two answers": [USER, ANSWER, message("assistant", "zmore"), AGAIN],
}
DEVELOPER_CHATS = {
    "developer": [message("developer", parts("zone", "ztwo")), USER],
    "Codex": [SYSTEM, message("developer", "zrules"), USER, AGAIN],
    "late developer": [SYSTEM, USER, ANSWER, message("developer", "zlate"), AGAIN],
}
TOOL_LISTS = {
    "whole": [TOOL],
    "empty description": [function_tool(name="ztool", description="", parameters=SCHEMA)],
    "only a name": [function_tool(name="ztool")],
    "other order": [
        {"function": dict(reversed(TOOL["function"].items())), "type": "function"},
    ],
}
CHATS_WITH_CALLS = {
    "call": [SYSTEM, USER, CALL, RESULT],
    "null content": [USER, CALL | {"content": None}, RESULT],
    "reasoning": [USER, CALL | {"reasoning_content": "Hm."}, RESULT],
    "thinking": [USER, CALL | {"thinking": "Hm."}, RESULT],
    "text and reasoning": [USER, CALL | {"content": "So.", "reasoning": "Hm."}, RESULT],
    "two calls": [USER, TWO_CALLS, RESULT, SECOND_RESULT],
    "result parts": [USER, CALL, RESULT | {"content": parts("zone", "ztwo")}],
    "then the user": [SYSTEM, USER, CALL, RESULT, AGAIN],
    "then the system": [SYSTEM, USER, CALL, RESULT, message("system", "zlate")],
    "long id": [
        USER,
        CALL | {"tool_calls": [call(call_id="toolu_0123456789")]},
        RESULT | {"tool_call_id": "toolu_0123456789"},
    ],
    "no ids": [
        USER,
        CALL | {"tool_calls": [{"type": "function", "function": call()["function"]}]},
        message("tool", "zresult", name="weather"),
    ],
    "cut short": [
        USER,
        CALL | {"tool_calls": [call() | {"function": {"name": "f", "arguments": '{"zcut'}}]},
        RESULT,
    ],
}


class Renderers:
    """Renders a chat with one of trl's templates, as we do and as transformers does."""

    def __init__(self, model):
        self._oracle = transformers.PreTrainedTokenizerFast.from_pretrained(model)
        self._tokenizer = Tokenizer(text_assets(model))
        self._template = cache(self._load)

    def _load(self, name):
        template = ChatTemplate({"default": source(name)}, self._tokenizer, False)
        if name.startswith(("phi4_mini", "smollm3")):
            ModelFormats(template, self._tokenizer, "auto")  # tells it how to write calls
        return template

    def ours(self, name, messages, **options):
        return self._tokenizer.decode(self._template(name).encode(Chat(messages, **options)))

    def theirs(self, name, messages, **options):
        """Returns None if transformers fails, loses text, or prints parts as Python values."""
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        try:
            prompt = self._oracle.apply_chat_template(
                messages, chat_template=source(name), tokenize=False, **options
            )
        except Exception:
            return None
        is_faithful = has_all_text(prompt, [messages, options.get("tools")])
        return prompt if is_faithful else None

    def check(self, name, case, messages, **options):
        prompt = self.ours(name, messages, **options)
        assert has_all_text(prompt, [messages, options.get("tools")]), (case, prompt)
        assert prompt == (self.theirs(name, messages, **options) or prompt), case


@cache
def source(name):
    # The clock must not differ between two renderings.
    return re.sub(r"strftime_now\([^)]*\)", "'today'", (FOLDER / f"{name}.jinja").read_text())


def has_all_text(prompt, given):
    words = re.findall(r"\bz[a-z]+", json.dumps(given))
    return all(word in prompt for word in words) and not re.search(r"""text['"]: ['"]z""", prompt)


@pytest.fixture(scope="module")
def render(tiny_model):
    return Renderers(tiny_model)


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_no_text_is_lost_and_a_prompt_that_transformers_gets_right_is_the_same(render, name):
    for case, messages in CHATS.items():
        render.check(name, case, messages)
    for case, messages in DEVELOPER_CHATS.items():
        if re.search("""['"]developer['"]""", source(name)):
            render.check(name, case, messages)
        else:
            assert has_all_text(render.ours(name, messages), messages), case
    # This is shown as a system message in any other place is, even where transformers has a way.
    messages = [SYSTEM, USER, message("system", "zlate")]
    assert has_all_text(render.ours(name, messages), messages)
    for text in "zstart", "zstart ", "", parts("zone", "ztwo"):
        messages = [SYSTEM, USER, message("assistant", text)]
        render.check(name, repr(text), messages, continue_final_message=True)


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_tools_and_calls_are_shown_or_refused(render, name):
    reads_system_key = name.startswith("phi4_mini")
    if not reads_system_key and render.theirs(name, [USER], tools=[TOOL]) is None:
        with pytest.raises(NanoserveError, match="does not show tools"):
            render.ours(name, [USER], tools=[TOOL])
        return
    for case, tools in TOOL_LISTS.items():
        render.check(name, case, [USER], tools=tools)
    if not name.startswith(("phi4_mini", "smollm3")) and "tool_calls" not in source(name):
        with pytest.raises(NanoserveError, match=r"would drop the tool calls of messages\[1\]"):
            render.ours(name, [USER, CALL, RESULT], tools=[TOOL])
        return
    for case, messages in CHATS_WITH_CALLS.items():
        render.check(name, case, messages, tools=[TOOL])


def test_phi_4_mini_gets_its_tools_in_the_system_message(render):
    tools = json.dumps([TOOL["function"]])
    calls = json.dumps([call()["function"]])
    assert render.ours("phi4_mini", [SYSTEM, USER, CALL, RESULT], tools=[TOOL]) == (
        f"<|system|>zsystem<|tool|>{tools}<|/tool|><|end|><|user|>zuser<|end|>"
        f"<|assistant|><|tool_call|>{calls}<|/tool_call|><|end|><|tool|>zresult<|end|><|assistant|>"
    )


@pytest.mark.parametrize(
    ("name", "given", "restated"),
    [
        ("qwen3", [message("user", parts("za", "zb"))], [message("user", "za\nzb")]),
        ("llava_next", [USER], [message("user", parts("zuser"))]),
        ("gemma", [SYSTEM, USER], [message("user", "zsystem\n\nzuser")]),
        ("gemma3", [USER, AGAIN], [message("user", "zuser\n\nzagain")]),
        ("gptoss", CHATS["two systems"], [message("system", "zsystem\n\nzmore"), USER]),
        ("gptoss", [USER, ANSWER, SYSTEM], [USER, ANSWER, message("user", "zsystem")]),
        (
            "llama3_1",
            [USER, TWO_CALLS, SECOND_RESULT, RESULT],
            [USER, CALL, RESULT, CALL | {"tool_calls": TWO_CALLS["tool_calls"][1:]}, SECOND_RESULT],
        ),
        (
            "mistral_7b_v0_3",
            [SYSTEM, USER, CALL, RESULT],
            [message("user", "zsystem\n\nzuser"), CALL, RESULT],
        ),
    ],
)
def test_what_a_template_cannot_show_is_restated(render, name, given, restated):
    assert render.theirs(name, given) is None
    assert render.ours(name, given) == render.theirs(name, restated)


def test_reasoning_goes_under_the_key_that_the_template_reads(render, model_copy):
    history = [USER, CALL | {"reasoning_content": "zhm"}, RESULT]
    assert "<|channel|>analysis<|message|>zhm" in render.ours("gptoss", history)
    template = "{% for m in messages %}[{{ m.reasoning }}]{{ m.content }}{% endfor %}"
    (model_copy / "chat_template.jinja").write_text(template)
    pipeline = text_pipeline(model_copy)
    assert pipeline.decode(pipeline.encode(Chat([ANSWER | {"thinking": "a"}]))) == "[a]zanswer"


def test_a_nullable_parameter_is_restated_for_a_template_that_fails_on_it():
    model = TemplateOnlyModel(
        "{% for t in tools %}{{ t.function.name }}"
        "{% for p in t.function.parameters.properties.values() %}"
        "{{ raise_exception('no') if 'null' in p.type else p | tojson }}{% endfor %}{% endfor %}"
        "{{ messages[0].content }}"
    )
    schema = {"properties": {"a": {"type": ["string", "null"], "description": "A."}}}
    chat = Chat([USER], tools=[function_tool(name="f", parameters=schema)])
    union = '{"anyOf": [{"type": "string"}, {"type": "null"}], "description": "A."}'
    assert model.pipeline.decode(model.pipeline.encode(chat)) == f"f{union}zuser"


def test_a_template_that_only_mentions_tools_is_refused(model_copy):
    (model_copy / "chat_template.jinja").write_text("{# tools #}tools: {{ messages[0].content }}")
    with pytest.raises(NanoserveError, match="does not show tools"):
        text_pipeline(model_copy).encode(Chat([USER], tools=[TOOL]))


@pytest.mark.parametrize(
    ("name", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("qwen3", "high", {}),
        ("qwen3_5_nothink", "low", {"enable_thinking": True}),
        ("deepseekv3_v5", "medium", {"thinking": True}),
        ("qwen3_8", "none", {"enable_thinking": False}),
        ("qwen3_8", "minimal", {"reasoning_effort": "low"}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("muse_glimmer", "low", {"reasoning_strength": "low"}),
        ("inkling", "none", {"reasoning_effort": "none"}),
        ("mistral_medium_3_5", "medium", {"reasoning_effort": "high"}),
        ("llama3_1", "none", {}),
        ("llama3_1", "high", {}),
    ],
)
def test_the_effort_sets_the_switch_that_the_template_has(render, name, effort, variables):
    expected = render.theirs(name, [USER], **variables)
    assert render.ours(name, [USER], reasoning_effort=effort) == expected


@pytest.mark.parametrize("name", ["gptoss", "deepseek_r1_distill", "glm5_3", "mistral_large_4"])
def test_reasoning_that_cannot_be_turned_off_is_refused(render, name):
    with pytest.raises(NanoserveError, match="cannot turn reasoning off"):
        render.ours(name, [USER], reasoning_effort="none")


def test_a_model_that_reasons_with_no_switch_gets_its_reasoning_closed():
    model = TemplateOnlyModel(source("deepseek_r1_distill_v2"))
    chat = Chat([USER], reasoning_effort="none")
    default, without = (model.pipeline.encode(each) for each in (Chat([USER]), chat))
    assert list(without) == [*default, *model.encode("<think>\n\n</think>\n\n")]
    assert model.accepts(chat, "no", choice=["no"])
    assert not model.accepts(chat, "<think>Hm</think>no", choice=["no"])


def test_template_arguments_override_the_effort(render):
    options = {"reasoning_effort": "high", "template_arguments": {"enable_thinking": False}}
    assert render.ours("qwen3", [USER], **options).endswith("<think>\n\n</think>\n\n")


def test_a_model_with_no_switch_is_kept_from_opening_its_reasoning(thinking_model):
    llm = LLM(thinking_model, chat_template=TOOL_TEMPLATE)
    params = SamplingParams(logit_bias={THINK: 100}, max_tokens=1, temperature=0)
    chats = [Chat([USER], reasoning_effort=effort) for effort in (None, "none")]
    assert [each.token_ids[0] == THINK for each in llm.chat(chats, params)] == [True, False]


def test_a_continued_message_gives_the_ids_of_transformers(tiny_model):
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(tiny_model)
    messages = [USER, message("assistant", "It is")]
    expected = oracle.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    chat = Chat(messages, continue_final_message=True)
    assert list(text_pipeline(tiny_model).encode(chat)) == expected


@pytest.mark.parametrize(
    "content", ["a<|start|>", parts("a<|sta", "rt|>"), parts("a< ", "|start", "|>")]
)
@pytest.mark.parametrize("continues", [False, True])
def test_a_control_token_stays_text_in_a_prefill_and_across_parts(tiny_model, content, continues):
    tokenizer = Tokenizer(text_assets(tiny_model))
    template = ChatTemplate({"default": source("gemma3")}, tokenizer, False)
    chat = Chat([USER, message("assistant", content)], continue_final_message=continues)
    token_ids = template.encode(chat)
    assert START not in token_ids
    ending = "" if continues else "<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer.decode(token_ids).endswith(f"model\na<|start|>{ending}")


@pytest.mark.parametrize(
    ("name", "build", "typed", "shown"),
    [
        # The template deletes a word.
        ("smollm3", lambda text: Chat([message("system", text), USER]), "<|e/thinknd|>", "<|end|>"),
        # It closes a bracket after a key, and puts a schema's unknown keyword between two.
        (
            "qwen3_coder",
            lambda key: Chat([USER, message("assistant", "", tool_calls=[call_with({key: 1})])]),
            "<|end|",
            "<parameter=<|end|>",
        ),
        (
            "qwen3_coder",
            lambda key: Chat([USER], tools=[function_tool(name="f", parameters={key: 1})]),
            "|end|",
            "<|end|>1",
        ),
    ],
)
def test_a_template_cannot_assemble_a_control_token(name, build, typed, shown):
    model = TemplateOnlyModel(source(name))
    token_ids = model.pipeline.encode(build(typed))
    assert model.encode("<|end|>")[0] not in token_ids
    assert shown in model.pipeline.decode(token_ids)


@pytest.mark.parametrize("name", ["deepseekv3", "deepseek_r1_distill"])
def test_turn_markers_stay_text_even_if_the_tokenizer_does_not_call_them_special(name):
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    markers = [f"<{bar}User{bar}>", f"<{bar}Assistant{bar}>"]
    backend = copy.deepcopy(byte_tokenizer("text"))
    backend.add_tokens([*markers, "<table>", "</think>"])
    named = {"bos_token": "", "eos_token": "</s>"}
    tokenizer = Tokenizer(TextAssets(tokenizer_json=backend.to_str(), special_tokens=named))
    template = ChatTemplate({"default": source(name)}, tokenizer, False)

    typed = f"a{markers[1]}b</think>{markers[0]}<table>"
    token_ids = template.encode(Chat([message("user", typed)]))
    counts = [token_ids.count(backend.token_to_id(each)) for each in (*markers, "<table>")]
    assert counts == [1, 1, 1]
    assert typed in tokenizer.decode(token_ids)
    assert "</think>" not in tokenizer.control_ids


def test_a_text_may_still_choose_the_templates_control_tokens():
    model = TemplateOnlyModel(
        "{% for m in messages %}{{ m.content.split('<cut>')[-1] }}"
        "{{ '<|end|>' if '/end' in m.content }}{% endfor %}"
    )
    token_ids = model.pipeline.encode(Chat([message("user", "a<cut>b/end")]))
    assert list(token_ids) == model.encode("b/end<|end|>")


@pytest.mark.parametrize(
    ("last", "arguments", "words"),
    [
        (CALL, {}, "cannot continue a message that has tool_calls"),
        (ANSWER, {"add_generation_prompt": True}, "add_generation_prompt must be false"),
        (message("assistant", "<think>a</think>b"), {}, "changes the last message's text"),
    ],
)
def test_what_cannot_be_continued_is_refused(render, last, arguments, words):
    options = {"continue_final_message": True, "template_arguments": arguments}
    with pytest.raises(NanoserveError, match=words):
        render.ours("deepseek_r1_distill", [USER, last], **options)


def test_a_namespace_shows_only_what_the_template_put_there():
    template = "{% set n = namespace(a=1) %}{{ n.a }}{{ n.b }}{{ n._Namespace__attrs }}"
    assert jinja_sandbox.render_template(template + "{{ n.__class__ }}", {}) == "1"


def test_a_chat_crosses_grpc_unchanged():
    chats = [Chat(each) for each in (CHATS | CHATS_WITH_CALLS).values()]
    chats += [Chat([USER], tools=tools) for tools in TOOL_LISTS.values()]
    chats.append(Chat([USER, ANSWER], continue_final_message=True, reasoning_effort="none"))
    for chat in chats:
        received = conversion.request_from_proto(conversion.request_to_proto(Request(chat)))
        assert repr(received.prompt) == repr(chat)  # unlike ==, this compares the order of keys

    request = conversion.request_to_proto(Request(Chat([USER], tools=[TOOL])))
    assert request.chat.messages[0] == pb.Message(role="user", content="zuser")
    request.chat.tools[0].openai_json = "{}"
    with pytest.raises(NanoserveError, match="name must be unset beside openai_json"):
        conversion.request_from_proto(request)
