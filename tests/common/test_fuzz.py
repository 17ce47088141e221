"""Feeds our decoders mutations of good input. Each must succeed or raise NanoserveError."""

import json
import math
import random
from collections import Counter
from pathlib import Path

import pytest
from google.protobuf.message import DecodeError

from nanoserve import NanoserveError
from nanoserve.common.api import conversion
from nanoserve.common.api.chat import Chat
from nanoserve.common.cluster.protocol import PROTOCOL_VERSION
from nanoserve.common.config.settings import Settings
from nanoserve.executors import LocalExecutor
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.scheduler_pb2 import Ending, Submission
from nanoserve.protos.worker_pb2 import Capabilities, Hello, Plan
from nanoserve.router.api.anthropic.requests import parse_messages_call
from nanoserve.router.api.openai.requests import parse_call
from nanoserve.router.api.responses.requests import parse_responses_call
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.server.membership import objection
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner
from nanoserve.worker.models.registry import parse_config
from tests.support.agent_requests import CLAUDE_CODE, CODEX
from tests.support.local import text_pipeline
from tests.support.tools import QUESTION, TOOL_TEMPLATE, TOOLS, named

ROUNDS = 5000
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 3}


def mutations(message, rng):
    """Yields copies of the message with a few bytes changed, if protobuf still parses them."""
    for _ in range(ROUNDS):
        data = bytearray(message.SerializeToString())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            byte = rng.choice([0, 1, 127, 128, 255, rng.randrange(256)])
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = [byte]
        try:
            yield type(message).FromString(bytes(data))
        except DecodeError:
            continue


def json_mutations(good, count):
    """Yields copies of a JSON value, each with one odd value somewhere in it."""
    rng = random.Random(0)
    odd = [None, True, 0, -1, 10**400, 0.5, math.nan, "", "\ud800", "x\n" * 999]
    odd += [[], {}, [[]], {"": 1}]

    def mutated(value):
        if not (value and isinstance(value, dict | list)) or rng.random() < 0.2:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[key] = mutated(value[key])
        return copy

    return (mutated(good) for _ in range(count))


def assert_only_clean_errors(decode, inputs):
    outcomes = Counter()
    for each in inputs:
        try:
            decode(each)
            outcomes["accepted"] += 1
        except NanoserveError as error:
            is_clean = str(error).isprintable() and len(str(error)) < 500
            outcomes["refused" if is_clean else str(error)] += 1
    assert outcomes.keys() == {"accepted", "refused"}
    assert min(outcomes.values()) > 50


@pytest.fixture
def runner(tiny_model):
    runner = ModelRunner(
        Settings(model=tiny_model, max_num_seqs=4, num_kvcache_blocks=8), RankGroup()
    )
    runner.start(8)
    return runner


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt": "hé"},
        {"token_ids": {"ids": [1, 200]}},
        {"chat": {"messages": [{"role": "user", "content": "<|end|>"}]}},
        {
            "chat": conversion.prompt_to_proto(
                Chat(QUESTION, tools=TOOLS[1:], tool_choice="required")
            )["chat"]
        },
    ],
    ids=["text", "ids", "chat", "tools"],
)
def test_requests(tiny_model, prompt):
    pipeline = text_pipeline(tiny_model, chat_template=str(TOOL_TEMPLATE))
    sampling = SAMPLING | {"max_tokens": 9, "stop": ["ab"], "stop_token_ids": [4], "regex": "a+"}
    sampling |= {"n": 1, "logprobs": 1, "logit_bias": {1: 1}, "repetition_penalty": 2}
    good = pb.GenerateRequest(
        sampling=sampling, resume_token_ids=[7], request_id="r", priority=1, **prompt
    )
    inputs = mutations(good, random.Random(0))
    assert_only_clean_errors(
        lambda m: pipeline.prepare(conversion.request_from_proto(m), 999), inputs
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_openai_bodies(tiny_model, is_chat):
    pipeline = text_pipeline(tiny_model, chat_template=str(TOOL_TEMPLATE))
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    said = {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}
    chat = {"messages": [said], "tools": TOOLS, "tool_choice": named("lamp"), "truncation": "auto"}
    chat |= {"chat_template_kwargs": {"a": 1}, "logprobs": True, "top_logprobs": 1}
    chat["messages"] += [{"role": "assistant", "function_call": call["function"]}]
    chat["messages"] += [{"role": "function", "content": "a"}]
    chat["truncate_prompt_tokens"] = 9
    good = (chat if is_chat else {"prompt": ["a", [1]], "echo": True, "logprobs": 1}) | {
        **dict.fromkeys(["n", "best_of", "max_tokens", "seed", "priority", "top_k"], 1),
        **dict.fromkeys(["model", "request_id", "cache_salt", "user"], ""),
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [1]}}},
        "structured_outputs": {},
        "stream_options": {"include_usage": True},
        "logit_bias": {"1": 1},
        "stop": ["a"],
        "bad_words": ["ab"],
        "allowed_token_ids": [1],
        "truncation_side": "left",
    }

    def decode(body):
        call = parse_call(body, is_chat)
        assert isinstance(call.id, str)
        for request in call.requests:
            pipeline.prepare(request, 9999)

    assert_only_clean_errors(decode, json_mutations(good, ROUNDS))


@pytest.mark.parametrize(
    ("parse", "good"),
    [
        (parse_responses_call, CODEX | {"tool_choice": {"type": "custom", "name": "patch"}}),
        (parse_messages_call, CLAUDE_CODE | {"tool_choice": {"type": "tool", "name": "Read"}}),
    ],
    ids=["responses", "messages"],
)
def test_agents_bodies(parse, good):
    assert_only_clean_errors(parse, json_mutations(good, ROUNDS // 3))


def test_plans_on_the_real_kernels(runner):
    good = Plan(
        admissions=[
            {
                "slot": 1,
                "num_prompt_tokens": 3,
                "sampling": SAMPLING | {"vocab_size": 259},
                "logits_processing_id": b"a",
                "token_ids": [5, 200, 6],
                "sequence_id": 1,
            }
        ],
        new_logits_processing=[
            {
                "id": b"a",
                "frequency_penalty": 1,
                "logit_bias": {200: 1},
                "min_tokens": 1,
                "grammar": "start: /a+/",
                "stop_token_ids": [200],
            }
        ],
        dropped_logits_processing_ids=[b"a"],
        ended_sequence_ids=[1],
        table_changes=[{"slots": [1, 2], "indices": [0, 1], "block_ids": [3, 7]}],
        blocks_to_zero=[2],
        slots=[2, 1],
        start_positions=[20, 0],
        token_counts=[1, 3],
        should_sample=[True, True],
        token_ids=[-1, 5, 200, 6],
        prompt_logprob_rows=[1],
        prompt_logprob_token_ids=[200],
        sample_logprob_indices=[1],
        num_top_logprobs=2,
    )
    assert_only_clean_errors(
        lambda plan: runner.launch(plan).wait(), mutations(good, random.Random(0))
    )


def test_submissions_each_end_once_on_the_real_kernels(runner):
    fields = {"num_prompt_tokens": 2, "max_length": 5, "timeout_seconds": 9, "age_seconds": 1}
    good = Submission(token_ids=[1, 2**30, 3], sampling=SAMPLING | {"vocab_size": 259}, **fields)
    engine = Engine(LocalExecutor(runner))
    endings = Counter()
    for submission in mutations(good, random.Random(0)):
        updates = engine.scheduler.add(None, submission, now=0)
        while engine.has_work:
            updates += engine.step()
        [ending] = [update.ending for _, update in updates if update.ending]
        endings[ending] += 1
    assert min(endings[Ending.ENDING_LENGTH], endings[Ending.ENDING_INVALID]) > 50


def test_config_json(tiny_model):
    rng = random.Random(0)
    good = json.loads(Path(tiny_model, "config.json").read_text())
    keys = [*good, "rope_scaling", "rope_theta", "rope_type", "type", "factor", "torch_dtype"]
    scalars = [
        None,
        True,
        0,
        -1,
        1,
        7,
        10**400,
        0.5,
        math.nan,
        math.inf,
        "",
        "linear",
        "llama3",
        "x\n" * 999,
    ]

    def value(depth=0):
        nested = [[value(1)], {rng.choice(keys[-4:]): value(1)}, [], {}] if depth == 0 else [[], {}]
        return rng.choice(scalars + nested)

    inputs = (
        good | {rng.choice(keys): value() for _ in range(rng.randint(1, 3))} for _ in range(ROUNDS)
    )
    assert_only_clean_errors(parse_config, inputs)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"kernels": "portable", "num_blocks": 1}, None),
        ({"protocol_version": 1}, f"protocol version differs: 1 against {PROTOCOL_VERSION}"),
        ({"implementation": "transformers"}, "implementation differs: 'transformers' against"),
        ({"fingerprint_parts": {"dtype": "float16"}}, "dtype differs"),
        ({"max_num_seqs": 5}, "max_num_seqs differs"),
        ({"collectives": "NCCL"}, "collectives differs"),
    ],
)
def test_which_ranks_may_join(runner, change, expected):
    first, second = (Hello(rank=rank, capabilities=runner.capabilities) for rank in (0, 1))
    first.capabilities.tensor_parallel_size = 2
    second.capabilities.MergeFrom(Capabilities(tensor_parallel_size=2, **change))
    found = objection(second, [first])
    assert found is None if expected is None else expected in found
