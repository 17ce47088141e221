"""vLLM's fields for prompts, text and grammars, and what clients put in a chat. No model runs."""

import time
from itertools import pairwise

import pytest
import tokenizers
import transformers

from nanoserve import Chat, NanoserveError, SamplingParams
from nanoserve.common.api import conversion
from nanoserve.common.api.completion import join
from nanoserve.common.api.request import Request
from nanoserve.protos.scheduler_pb2 import Ending
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.api.responses.requests import parse_responses_call
from nanoserve.router.text.tool_formats.registry import TOOL_FORMATS
from tests.router.test_text import stream, token_ids_of
from tests.router.test_tool_formats import ONE_CALL, model_with
from tests.support.checkpoints import BOS, END, START
from tests.support.formats import TemplateOnlyModel
from tests.support.local import text_pipeline
from tests.support.tools import QUESTION, TOOL_TEMPLATE, TOOLS, named

TEXT = "one two three"


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return text_pipeline(tiny_model)


@pytest.fixture(scope="module")
def model():
    return TemplateOnlyModel(TOOL_TEMPLATE.read_text(), reasoning_format="think")


def prompt_ids(pipeline, prompt, max_seq_len=999, **options):
    state = pipeline.prepare(Request(prompt, SamplingParams(**options)), max_seq_len)
    return list(state.prompt_token_ids)


def chat_request(**fields):
    [request] = parse_call({"messages": QUESTION, "request_id": "a"} | fields, True).requests
    return request


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("adds", [None, False, True])
def test_a_prompt_is_cut_and_framed_as_transformers_does_it(tiny, tiny_model, side, adds):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny_model, truncation_side=side or "left")
    rendered = oracle.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    for length in None, 2, 5, 500:
        options = {"truncate_prompt_tokens": length, "truncation_side": side}
        for prompt, text, default in (TEXT, TEXT, True), (Chat(QUESTION), rendered, False):
            expected = oracle.encode(
                text,
                add_special_tokens=default if adds is None else adds,
                truncation=length is not None,
                max_length=length,
            )
            assert prompt_ids(tiny, prompt, add_special_tokens=adds, **options) == expected


def test_minus_one_cuts_a_prompt_to_what_leaves_room_for_the_answer(tiny):
    token_ids = list(range(50))
    options = {"max_seq_len": 20, "truncate_prompt_tokens": -1, "add_special_tokens": True}
    assert prompt_ids(tiny, token_ids, **options) == token_ids[-19:]
    assert prompt_ids(tiny, token_ids, max_tokens=8, **options) == token_ids[-12:]
    assert prompt_ids(tiny, TEXT, max_tokens=14, **options) == [BOS, *token_ids_of(tiny, "three")]
    with pytest.raises(NanoserveError, match="the prompt has 50 tokens"):
        prompt_ids(tiny, token_ids, max_tokens=20, **options)


SHOWN = {"skip_special_tokens": False}
KEPT = {"include_stop_str_in_output": True}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ""}, "abcd"),
        (SHOWN, "a<|start|>bcd"),
        (KEPT, "abcd"),
        (SHOWN | KEPT, "a<|start|>bcd<|end|>"),
        (KEPT | {"stop": ["", "bc"]}, "abc"),
        (KEPT | {"stop": "<|start|>b"}, "ab"),
        (SHOWN | {"stop": "<|start|>b"}, "a"),
        (SHOWN | KEPT | {"stop": "<|sta"}, "a<|sta"),
    ],
    ids=str,
)
def test_control_tokens_and_stops_in_the_text_also_after_a_resume(tiny, options, expected):
    output = token_ids_of(tiny, "a<|start|>bcd<|end|>")
    whole = stream(tiny, "x", output, Ending.ENDING_STOP_TOKEN, **options)
    assert (join(whole).text, output[1], output[-1]) == (expected, START, END)
    for cut in range(1, len(whole)):
        rest = stream(tiny, "x", output[cut:], Ending.ENDING_STOP_TOKEN, output[:cut], **options)
        assert [piece.text for piece in rest] == [piece.text for piece in whole[cut:]]


def test_an_ordinary_stop_token_is_kept_too(tiny):
    answer = stream(tiny, "x", token_ids_of(tiny, "ab"), Ending.ENDING_STOP_TOKEN, **KEPT)
    assert join(answer).text == "ab"


def test_a_bad_word_is_banned_with_and_without_sentencepieces_space(model_copy):
    words = ["<unk>", "▁", "a", "\n", "▁a", "b"]
    vocabulary = {word: index for index, word in enumerate(words)}
    bpe = tokenizers.models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>")
    tokenizer = tokenizers.Tokenizer(bpe)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(model_copy / "tokenizer.json"))
    request = Request([2], SamplingParams(bad_words=[" a", "ab"]))
    bans = text_pipeline(model_copy).prepare(request, 9).logits_processing.bans
    assert bans.token_ids == [2, 4]
    assert [each.token_ids for each in bans.answer_sequences] == [[2, 5], [4, 5]]


SUMS_IN_LARK = """
?start: sum  // rule_0 is a name of our own grammar too
sum: rule_0 ("+" rule_0)*
rule_0: INT | "(" sum ")"
%import common.INT
%ignore " "
"""
SUMS_IN_GBNF = """
    root ::= term ("+" term)*  # a comment
    term ::= [0-9]+ | "(" root ")"
"""


@pytest.mark.parametrize(
    ("grammar", "matching", "other"),
    [
        (SUMS_IN_LARK, "(1 + 22)+3", "(1+"),
        (SUMS_IN_GBNF, "(1+22)+3", "1 + 2"),
        ('root ::= word "x"\nword ::= [a-z]+', "axx", "axa"),
        (r'root ::= "\u00e9\\u0041" [\u0430-\u044f] "\U0001F99C"', r"é\u0041ж🦜", "éAж🦜"),
        ('start: "::=" %json {"type": "integer"}', "::=12", "::=a"),
    ],
    ids=["lark", "gbnf", "no greedy lexer", "escapes", "json"],
)
def test_a_grammar_holds_the_text_and_leaves_the_reasoning_free(model, grammar, matching, other):
    for reasoning in "", "<think>Hm</think>":
        assert model.accepts(Chat(QUESTION), reasoning + matching, grammar=grammar)
        assert not model.accepts(Chat(QUESTION), reasoning + other, grammar=grammar)


def test_each_spelling_of_a_grammar_gives_the_same_request():
    request = chat_request(grammar=SUMS_IN_LARK)
    assert request.sampling.grammar == SUMS_IN_LARK
    assert chat_request(guided_grammar=SUMS_IN_LARK) == request
    structured = {"grammar": SUMS_IN_LARK, "json": None, "disable_any_whitespace": True}
    assert chat_request(structured_outputs=structured) == request


def chain(num_rules, first_name, separator):
    """A grammar in which each rule refers to the next, which is the slowest kind to compile."""
    names = [first_name, *(f"r{index}" for index in range(1, num_rules)), '"b"']
    return "\n".join(f'{name}{separator} "a" {after}' for name, after in pairwise(names))


def test_a_grammar_may_have_as_many_rules_as_the_limit(model):
    assert model.pipeline.prepare(chat_request(grammar=chain(4096, "start", ":")), 999)


@pytest.mark.parametrize(
    ("keywords", "advice"),
    [
        ({"best_of": 4}, "does not take best_of; set n and logprobs=0"),
        ({"best_of": 1, "n": 2}, "does not take best_of"),
        ({"use_beam_search": True}, "no beam search"),
        ({"logits_processors": [print]}, "use logit_bias"),
        ({"max_new_tokens": 5}, "use max_tokens"),
    ],
)
def test_another_librarys_keyword_is_told_what_to_use(keywords, advice):
    with pytest.raises(NanoserveError, match=advice) as caught:
        SamplingParams(**keywords)
    assert caught.value.field == next(iter(keywords))


def test_such_a_keyword_is_accepted_if_it_is_off_and_a_slip_is_not():
    turned_off = {"best_of": 2, "use_beam_search": False, "logits_processors": None}
    assert SamplingParams(n=2, **turned_off) == SamplingParams(n=2)
    with pytest.raises(TypeError, match="'temprature'; did you mean temperature"):
        SamplingParams(temprature=0)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"grammar": ""}, "grammar", "it has no rules"),
        ({"grammar": '{"grammars": []}'}, "grammar", "it has no rules"),
        ({"grammar": "start: missing"}, "grammar", 'unknown name: "missing"'),
        ({"grammar": 'start: "a"\n}\nx: %lark {\nstart: "b"'}, "grammar", "expecting rule"),
        ({"grammar": "start: a\na[temperature=2]: /.*/"}, "grammar", "a temperature of its own"),
        ({"grammar": 'other ::= "a"'}, "grammar", "No 'root' rule"),
        ({"grammar": "root ::= " + "(" * 9000}, "grammar", "recursion"),
        ({"grammar": r'root ::= "\ud800\UFFFFFFFF"'}, "grammar", "not valid Unicode"),
        ({"grammar": "\n" * 70_000 + 'root ::= "a"'}, "grammar", "65,536 at most"),
        ({"grammar": chain(30_000, "start", ":")}, "grammar", "4,096 at most, not 30,?000"),
        ({"grammar": chain(3000, "root", " ::=")}, "grammar", "1,024 at most, not 3,?000"),
        ({"grammar": "a", "guided_regex": "a"}, "grammar", "cannot go together"),
        ({"bad_words": "word"}, "bad_words", "must be a list"),
        ({"bad_words": ["a", ""]}, "bad_words[1]", "at least one character"),
        ({"bad_words": ["a"] * 257}, "bad_words", "the limit is 256"),
        ({"bad_words": ["a" * 33]}, "bad_words[0]", "32 at most"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least one id"),
        ({"allowed_token_ids": [1, 999]}, "allowed_token_ids[1]", "token ids go from"),
        ({"allowed_token_ids": [1] * 16_385}, "allowed_token_ids", "the limit is 16,384"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncation_side": "top"}, "truncation_side", "'left' or 'right'"),
        ({"skip_special_tokens": "no"}, "skip_special_tokens", "true or false"),
        ({"echo": True}, "echo", "the only value"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "--chat-template"),
        ({"functions": [{"name": "a"}], "tools": TOOLS}, "functions", "cannot go together"),
        ({"tools": [named("api:search")]}, "tools[0].function.name", "letters, digits"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_value_is_refused_quickly_and_by_name(model, fields, field, words):
    start = time.process_time()
    with pytest.raises(NanoserveError, match=words) as caught:
        model.pipeline.prepare(chat_request(**fields), 999)
    assert (caught.value.field, caught.value.reason.http_status) == (field, 400)
    assert time.process_time() - start < 2


def allowing(mode, *names):
    tools = [named(name) for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_only_allowed_tools_can_be_called_although_the_prompt_shows_all(name):
    model = model_with(name)
    free = Chat(QUESTION, tools=TOOLS)
    for mode in "auto", "required":
        for allowed in "lamp", "weather":
            chat = Chat(QUESTION, tools=TOOLS, tool_choice=allowing(mode, allowed))
            assert model.pipeline.encode(chat) == model.pipeline.encode(free)
            assert model.accepts(chat, ONE_CALL[name]) == (allowed == "lamp")
        assert model.accepts(chat, "Hello") == (mode == "auto")


def test_allowed_tools_must_exist_and_survive_grpc():
    for names in ["lamp"], [], None:
        request = Request(Chat(QUESTION, tools=TOOLS, allowed_tools=names))
        assert conversion.prompt_from_proto(conversion.request_to_proto(request)) == request.prompt
    with pytest.raises(NanoserveError, match="allowed_tools must be among the tools, not 'x'"):
        Chat(QUESTION, tools=TOOLS, tool_choice=allowing("auto", "x"))
    with pytest.raises(NanoserveError, match="satisfiable"):
        Chat(QUESTION, tools=TOOLS, tool_choice=allowing("required"))


def history(name="lamp", output="on", call_id="call_1", **extra):
    call = {"id": call_id, "function": {"name": name, "arguments": "{}"}}
    said = {"role": "assistant", "tool_calls": [call], **extra}
    return [*QUESTION, said, {"role": "tool", "tool_call_id": call_id, "content": output}]


def test_hints_and_extra_keys_change_nothing():
    cached = {"cache_control": {"type": "ephemeral"}}
    extra = {"id": "m", "refusal": None, "reasoning_details": [{"data": "x"}], **cached}
    hints = {"store": True, "keep_alive": "5m", "spaces_between_special_tokens": False}
    tools = [tool | cached for tool in TOOLS]
    plain = chat_request(messages=history(), tools=TOOLS)
    assert chat_request(messages=history(**extra), tools=tools, stop="", **hints) == plain


@pytest.mark.parametrize(("output", "text"), [(None, ""), ("a\ud83d b", "a\ufffd b")], ids=ascii)
def test_a_history_from_elsewhere_reaches_the_template_through_every_api(model, output, text):
    name = "api:search"
    items = [
        {"type": "function_call", "call_id": "c", "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    blocks = [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c", "name": name, "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": output}],
        },
    ]
    request = chat_request(messages=history(name, output, "c"))
    for other in (
        parse_responses_call({"input": QUESTION + items}).request,
        parse_messages_call({"messages": QUESTION + blocks}).request,
        conversion.request_from_proto(conversion.request_to_proto(request)),
    ):
        assert other.prompt == request.prompt
    assert request.prompt.messages[-1]["content"] == text
    assert name in model.pipeline.decode(model.pipeline.encode(request.prompt))


def test_the_older_functions_are_tools(model):
    said = {"role": "assistant", "function_call": {"name": "lamp", "arguments": "{}"}}
    result = {"role": "function", "name": "lamp", "content": "on"}
    functions = [tool["function"] for tool in TOOLS]
    old = chat_request(
        messages=[*QUESTION, said, result], functions=functions, function_call={"name": "lamp"}
    )
    messages = history()
    messages[-1]["name"] = "lamp"
    new = chat_request(
        messages=messages, tools=TOOLS, tool_choice=named("lamp"), parallel_tool_calls=False
    )
    assert conversion.request_to_proto(old) == conversion.request_to_proto(new)
    without_call = [Chat([*QUESTION, result | {"role": role}]) for role in ("function", "tool")]
    assert len(set(map(model.pipeline.encode, without_call))) == 1


def test_tools_on_a_template_without_them_get_the_cause_and_the_next_step(tiny):
    words = "does not show tools.*without tools.*--chat-template FILE"
    with pytest.raises(NanoserveError, match=words) as caught:
        tiny.prepare(chat_request(tools=TOOLS), 999)
    assert caught.value.field == "tools"
