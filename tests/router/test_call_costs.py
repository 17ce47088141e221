"""A call is limited as a whole, its shared work is done once, and keys share the text threads."""

import asyncio
import json
import random
import threading
import tracemalloc

import pytest
from google.protobuf import json_format

from nanoserve import NanoserveError, SamplingParams
from nanoserve.common.api import checks
from nanoserve.common.api.completion import join
from nanoserve.common.api.request import Request
from nanoserve.common.errors import quote
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.router import text_threads
from nanoserve.router.api import field_count
from nanoserve.router.api.connect.encodings import message_from_json, reply_fragments
from nanoserve.router.api.large_json import LazyList, json_fragments, next_part, to_json
from nanoserve.router.api.openai.replies import Reply
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.text.call_limits import CallLimits
from nanoserve.router.text.stop_strings import StopMatcher, StopStrings
from nanoserve.router.text_threads import TextThreads
from tests.support.formats import TemplateOnlyModel


@pytest.fixture(scope="module")
def pipeline():
    return TemplateOnlyModel("{% for each in messages %}{{ each.content }}{% endfor %}").pipeline


def prepare(pipeline, prompts, max_seq_len=8192, **options):
    params = SamplingParams(**options)
    limits = CallLimits(len(prompts), params, repeats_prompt=True)
    requests = [Request(prompt, params) for prompt in prompts]
    return list(pipeline.prepare_all(requests, max_seq_len, limits=limits))


@pytest.mark.parametrize(
    ("num_prompts", "length", "options", "field", "limit"),
    [
        (4, 6000, {"prompt_logprobs": 20}, "prompt_logprobs", 400_000),
        (1, 6000, {"prompt_logprobs": 20, "n": 4}, "prompt_logprobs", 400_000),
        (2, 8000, {"prompt_logprobs": 1, "n": 128}, "prompt_logprobs", 1 << 20),
        (3, 16_000, {"n": 100}, "prompt", 1 << 22),
        (2, 1, {"n": 128, "logprobs": 20, "max_tokens": 4000}, "logprobs", 1 << 22),
    ],
)
def test_limits_apply_to_the_whole_call(pipeline, num_prompts, length, options, field, limit):
    with pytest.raises(NanoserveError) as caught:
        prepare(pipeline, [[1] * length] * num_prompts, 1 << 14, **options)
    assert (caught.value.field, caught.value.limit) == (field, limit)


def test_a_large_batch_of_lm_evals_is_taken(pipeline):
    states = prepare(pipeline, [[1] * 4096] * 128, logprobs=1, prompt_logprobs=1, max_tokens=1)
    assert len(states) == 128


def test_without_max_tokens_an_answer_ends_where_its_logprobs_reach_the_limit(pipeline):
    [alone] = prepare(pipeline, ["a"], 1 << 17, logprobs=20)
    [many] = prepare(pipeline, ["a"], 1 << 17, logprobs=20, n=128)
    assert (alone.max_length, many.max_length) == (1 << 17, 1 + (1 << 22) // (128 * 21))


@pytest.mark.parametrize(("max_seq_len", "reason"), [(8192, "logprobs_limit"), (1000, None)])
def test_an_answer_that_the_limit_on_logprobs_ends_says_so(pipeline, max_seq_len, reason):
    [state] = prepare(pipeline, ["a"], max_seq_len, logprobs=20, n=128)
    choice = state.choices[0]
    for _ in range(state.max_length - 2):
        choice.advance(Update(token_id=1))
    choice.advance(Update(token_id=1, ending=Ending.ENDING_LENGTH))
    piece = choice.take()
    assert (piece.finish_reason, piece.stop_reason) == ("length", reason)


def test_the_prompts_of_a_call_share_the_work_on_its_options(pipeline):
    first, *others = prepare(pipeline, ["a", "b", [1]], choice=["x", "y"], bad_words=["z"])
    assert all(each.logits_processing is first.logits_processing for each in others)
    assert all(each.params is first.params for each in others)
    assert len({each.sampling.seed for each in (first, *others)}) == 3


@pytest.mark.parametrize("num_bytes", [0, 10_000, 1 << 20])
def test_a_key_with_slow_work_holds_up_only_its_own_of_that_size(num_bytes):
    async def scenario():
        threads = TextThreads()
        release = threading.Event()

        def run(size, work, key):
            return asyncio.create_task(threads.run(size, work, key, may_be_slow=True))

        slow = [run(num_bytes, release.wait, "noisy") for _ in range(20)]
        try:
            async with asyncio.timeout(20):
                assert await run(num_bytes, lambda: "done", "polite") == "done"
                assert await run(0 if num_bytes else 10_000, lambda: "done", "noisy") == "done"
        finally:
            release.set()
        await asyncio.gather(*slow)

    asyncio.run(scenario())


def test_keys_take_turns_when_the_threads_are_all_busy(monkeypatch):
    monkeypatch.setattr(text_threads, "_NUM_LARGE_THREADS", 1)
    order = []

    async def scenario():
        threads = TextThreads()
        jobs = [threads.run(1 << 20, lambda key=key: order.append(key), key) for key in "aaabbc"]
        await asyncio.gather(*jobs)

    asyncio.run(scenario())
    assert "".join(order) == "abcaba"


def test_fragments_join_to_the_same_json():
    def body():
        nested = LazyList(({"a": LazyList(range(size))} for size in (0, 3000)), batch_size=None)
        return {"é": '"😀' * 70_000, "b": [[], {}, None, (1.5, 2)], "c": nested}

    fragments = list(json_fragments(body()))
    assert "".join(fragments) == to_json(body())
    assert max(map(len, fragments)) < len(to_json(body())) // 2


def test_a_large_message_is_written_as_protobufs_own_json():
    logprobs = [{"token": b"ab", "logprob": -0.1, "top": [{"token_id": 1}]}] * 4000
    choice = {"text": "é", "logprobs": logprobs, "token_ids": range(4000), "finish_reason": 1}
    reply = pb.GenerateResponse(seed=2**60, choices=[choice, {}], usage={"prompt_tokens": 1})
    fragments = list(reply_fragments(reply))
    assert json.loads("".join(fragments)) == json_format.MessageToDict(reply)
    assert len(fragments) > 4000


@pytest.mark.slow
def test_a_reply_with_many_logprobs_is_never_whole_in_memory(pipeline):
    length = 1000
    body = {"prompt": [1] * length, "prompt_logprobs": 20, "logprobs": 20, "echo": True}
    call = parse_call(body | {"max_tokens": 0}, is_chat=False)
    state = pipeline.prepare(call.requests[0], 8192)
    rows = {"logprobs": [-1], "top_token_ids": [*range(20)], "top_logprobs": [-2] * 20}
    rows = {name: row * (length - 1) for name, row in rows.items()}
    update = Update(token_id=1, ending=Ending.ENDING_LENGTH, prompt_logprobs=rows)

    tracemalloc.start()
    try:
        state.choices[0].advance(update)
        answers = [join(state.take())]
        fragments = json_fragments(Reply(call, "m", ["p"], is_lazy=True).whole(answers))
        num_bytes = 0
        is_last = False
        while not is_last:
            part, is_last = next_part(fragments)
            num_bytes += len(part)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert num_bytes == len(to_json(Reply(call, "m", ["p"]).whole(answers)))
    assert peak < num_bytes


def test_stop_strings_are_matched_as_a_search_of_the_whole_text_would():
    rng = random.Random(0)

    def word(max_length):
        return "".join(rng.choices("abc", k=rng.randint(1, max_length)))

    for _ in range(500):
        stops = [word(6) for _ in range(3)]
        matcher = StopMatcher(StopStrings(stops, {}))
        text = sent = ""
        while not matcher.matched and len(text) < 30:
            piece = word(3)
            text += piece
            sent += matcher.push(piece, None, is_last=False)
            found = [(text.find(stop), stop) for stop in stops if stop in text]
            starts = [i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops)]
            end, stop = min(found) if found else (min(starts, default=len(text)), None)
            assert (sent, matcher.matched) == (text[:end], stop)


@pytest.mark.parametrize(
    ("item", "words"), [("[]", r"number of '\[' and '\{'"), (r'"a\\"', "number of strings")]
)
def test_wide_json_is_refused_before_it_is_parsed(item, words):
    with pytest.raises(NanoserveError, match=words):
        checks.parse_json("the body", f"[{f'{item},' * 600_000}".encode())


def test_large_json_is_read_as_small_json_is():
    value = {"text": '"' * 1_100_000, "numbers": [1, -2, 0.5, 1e30, {"a": None}]}
    assert checks.parse_json("the body", json.dumps(value)) == value


def test_a_schema_or_argument_of_countless_values_is_refused():
    with pytest.raises(NanoserveError, match="json_schema has over 262,144 values"):
        SamplingParams(json_schema={"enum": [1] * 300_000})


def test_long_texts_in_a_json_message_reach_their_fields():
    text = "é" * 70_000
    body = {"chat": {"messages": [{"content": text}]}, "sampling": {"stop": ["a", f"b{text}"]}}
    body["sampling"]["logit_bias"] = {"1": 2}
    parsed = message_from_json(json.dumps(body).encode(), pb.GenerateRequest)
    assert parsed == json_format.ParseDict(body, pb.GenerateRequest())
    with pytest.raises(NanoserveError, match="not a valid"):
        message_from_json(json.dumps({"prompt": f"{text}\ud800"}).encode(), pb.GenerateRequest)


def test_a_message_of_countless_empty_parts_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(field_count, "MAX_FIELDS", 1000)

    def check(**fields):
        data = pb.GenerateRequest(**fields).SerializeToString()
        field_count.check_field_count(data, pb.GenerateRequest)

    check(token_ids={"ids": range(5000)}, sampling={"temperature": 1, "seed": -1})
    check(chat={"messages": [{"content": "\n\0" * 5000}] * 499})
    with pytest.raises(NanoserveError, match="message's fields must be 1,000 at most"):
        check(chat={"messages": [{"tool_calls": [{}] * 1000}]})


def test_the_text_of_many_long_tokens_is_refused_before_it_is_made(pipeline):
    longest = max(range(pipeline.vocab_size), key=lambda i: len(pipeline.tokenizer.token_name(i)))
    with pytest.raises(NanoserveError, match="bytes of text in token_ids"):
        pipeline.decode([longest] * (1 << 20))


def test_an_error_looks_at_only_the_start_of_a_huge_value():
    class Unquotable:
        def __repr__(self):
            raise AssertionError

    numbers = list(range(1000))
    assert quote({"a": [*numbers, Unquotable()]}) == repr({"a": numbers})[:120] + "..."
