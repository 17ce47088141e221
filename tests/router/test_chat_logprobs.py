"""A chat's logprobs in OpenAI's format: their bytes join to the content, streamed or not."""

import random

import pytest

from nanoserve.common.api import conversion
from nanoserve.common.api.completion import join
from nanoserve.common.api.request import ChoiceSoFar, Request
from nanoserve.protos import inference_pb2
from nanoserve.protos.scheduler_pb2 import Ending, Update
from nanoserve.router.api.openai.replies import Reply
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.text.tool_formats.registry import TOOL_FORMATS
from tests.router.test_tool_formats import LAMP_TOOL, ONE_CALL, PARSES, PLAIN_TEMPLATE
from tests.support.checkpoints import REAL_MODEL
from tests.support.formats import EOS, TemplateOnlyModel
from tests.support.local import text_pipeline
from tests.support.tools import QUESTION, TOOL_TEMPLATE

BODY = {"messages": QUESTION, "logprobs": True, "seed": 1}


@pytest.fixture(scope="module")
def real():
    """Its tokens span several characters, and markers too, since it has no tokens for those."""
    return text_pipeline(REAL_MODEL, chat_template=str(TOOL_TEMPLATE), reasoning_format="think")


def pieces_of(pipeline, request, token_ids, ending, num_resumed=0):
    """The token at position i has the logprob -i. Each piece makes the trip over gRPC."""
    resumed = [ChoiceSoFar(token_ids[:num_resumed])]
    state = pipeline.prepare(Request(request.prompt, request.sampling, resumed=resumed), 1 << 20)
    pieces = []
    for position, token_id in list(enumerate(token_ids))[num_resumed:]:
        update = Update(token_id=token_id, logprobs={"logprobs": [-position]})
        update.ending = ending if position == len(token_ids) - 1 else 0
        state.choices[0].advance(update)
        message = conversion.piece_to_proto(state.take()[0], "model", is_first=False)
        pieces.append(conversion.piece_from_proto(message, inference_pb2.GenerateRequest()))
        if state.is_finished:
            break
    return pieces


def entries_of(pipeline, token_ids, ending=Ending.ENDING_STOP_TOKEN, **fields):
    """Returns the position and bytes of each entry, after checking what holds for every answer."""
    call = parse_call(BODY | fields, is_chat=True)
    pieces = pieces_of(pipeline, call.requests[0], token_ids, ending)
    [choice] = Reply(call, "model").whole([join(pieces)])["choices"]
    entries = choice["logprobs"]["content"]
    joined = b"".join(bytes(entry["bytes"]) for entry in entries)
    assert joined.decode(errors="replace") == (choice["message"]["content"] or "")

    reply = Reply(parse_call(BODY | fields | {"stream": True}, is_chat=True), "model")
    deltas = [chunk["choices"][0] for piece in pieces for chunk in reply.chunks(0, piece)]
    streamed = [each for delta in deltas for each in (delta["logprobs"] or {}).get("content", [])]
    assert streamed == entries
    found = [(int(-entry["logprob"]), bytes(entry["bytes"])) for entry in entries]
    assert all(data in pipeline.tokenizer.token_name(token_ids[at]) for at, data in found)
    assert len(dict(found)) == len(found)
    return found


def answer(pipeline, text):
    return pipeline.tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False)


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("Hello world", {}, [(0, b"Hello"), (1, b" world")]),
        ("Hello<|im_start|> world", {}, [(0, b"Hello"), (2, b" world")]),
        (
            "Hello<|im_start|>",
            {"skip_special_tokens": False},
            [(0, b"Hello"), (1, b"<|im_start|>")],
        ),
        ("Hello world", {"stop": "lo w"}, [(0, b"Hel")]),
        ("Hello world", {"stop": "lo x"}, [(0, b"Hello"), (1, b" world")]),
        (
            "Hello you",
            {"stop": "o y", "include_stop_str_in_output": True},
            [(0, b"Hello"), (1, b" y")],
        ),
        ("<think>yes</think>yes", {}, [(7, b"yes")]),
        (f"call\n{ONE_CALL['hermes']}", {"tools": [LAMP_TOOL]}, [(0, b"call")]),
        (ONE_CALL["hermes"], {"tools": [LAMP_TOOL]}, []),
    ],
)
def test_the_entries_are_the_contents_tokens_and_no_others(real, text, fields, expected):
    assert entries_of(real, answer(real, text), **fields) == expected


def test_a_character_in_several_tokens_whole_cut_short_or_a_stop(real):
    *token_ids, _ = answer(real, "a🦜")
    assert len(token_ids) > 2
    whole = entries_of(real, token_ids, Ending.ENDING_LENGTH)
    assert [position for position, _ in whole] == list(range(len(token_ids)))
    assert entries_of(real, token_ids[:-1], Ending.ENDING_LENGTH) == whole[:-1]
    assert entries_of(real, token_ids) == whole[:-1]  # the last byte is a stop token
    assert entries_of(real, token_ids, Ending.ENDING_LENGTH, stop="🦜") == whole[:1]


def test_with_the_token_ids_each_id_has_an_entry(real):
    token_ids = answer(real, "<think>a</think>b")
    call = parse_call(BODY | {"return_token_ids": True}, is_chat=True)
    pieces = pieces_of(real, call.requests[0], token_ids, Ending.ENDING_STOP_TOKEN)
    [choice] = Reply(call, "model").whole([join(pieces)])["choices"]
    assert len(choice["logprobs"]["content"]) == len(token_ids)


def test_a_resumed_stream_finds_the_same_tokens(real):
    token_ids = answer(real, "<think>a</think>\nb 🦜 <tool_ or END")
    [request] = parse_call(BODY | {"tools": [LAMP_TOOL], "stop": "ND"}, is_chat=True).requests
    whole = pieces_of(real, request, token_ids, Ending.ENDING_STOP_TOKEN)
    for cut in range(1, len(whole)):
        rest = pieces_of(real, request, token_ids, Ending.ENDING_STOP_TOKEN, num_resumed=cut)
        assert rest == whole[cut:]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damaged_answers_in_every_format(name):
    reasoning = name if name in ("harmony", "gemma4", "mistral") else "think"
    model = TemplateOnlyModel(PLAIN_TEMPLATE, tool_format=name, reasoning_format=reasoning)
    rng = random.Random(0)
    for _ in range(15):
        text = rng.choice(PARSES[name])[0][:200] + rng.choice(["", " é", f"é {ONE_CALL[name]} b"])
        token_ids = model.encode(text)
        start = rng.randrange(len(token_ids))
        token_ids[start : start + rng.choice([0, 1, 5, 999])] = rng.choices(range(256), k=1)
        fields = {
            "tools": [LAMP_TOOL],
            "stop": rng.choice(["", "", "true"]),
            "skip_special_tokens": rng.random() < 0.7,
            "include_stop_str_in_output": rng.random() < 0.3,
        }
        entries_of(model.pipeline, [*token_ids, rng.choice([EOS, token_ids[-1]])], **fields)
