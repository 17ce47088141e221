"""Client and AsyncClient, and how they resume a stream after a failure."""

import asyncio
import socket
import threading
from contextlib import aclosing, suppress
from dataclasses import replace

import grpc
import pytest

from nanoserve import AsyncClient, Chat, Client, NanoserveError, SamplingParams
from nanoserve.common.api.completion import join
from nanoserve.common.cluster.addresses import split_address
from tests.support.servers import free_port, serve, status_of, wait_for
from tests.support.tools import QUESTION, TOOLS


def test_the_two_clients_agree(tiny_server):
    params = SamplingParams(seed=1, n=2, max_tokens=9, logprobs=1, prompt_logprobs=1)

    async def ask():
        async with client:
            answers = await asyncio.gather(
                *(client.generate(QUESTION, params, request_id="r") for _ in "ab")
            )
            with pytest.raises(NanoserveError, match="is not served here"):
                await client.generate("a", model="other")
            async with aclosing(client.stream("a", SamplingParams(ignore_eos=True))) as pieces:
                await anext(pieces)
            text = await client.detokenize(await client.tokenize("é"))
            return answers, text, await client.model_info()

    client = AsyncClient(tiny_server.address)  # before there is a loop
    with Client(tiny_server.address) as plain:
        answer = plain.generate(QUESTION, params, request_id="r")
        assert asyncio.run(ask()) == ([answer] * 2, "<|bos|>é", plain.model_info())
        assert [each.token_id for each in answer.prompt_logprobs] == plain.tokenize(QUESTION)
        with pytest.raises(NanoserveError, match="did you mean priority"):
            plain.generate("a", priorty=1)


def test_a_server_that_was_never_there_fails_at_once():
    with (
        Client(f"127.0.0.1:{free_port()}", retry_seconds=1e6) as client,
        pytest.raises(NanoserveError) as caught,
    ):
        client.model_info()
    assert caught.value.reason == "UNAVAILABLE"


@pytest.fixture(scope="module")
def server(thinking_model):
    with serve(thinking_model) as server:
        yield server
        assert "Traceback" not in server.log


def contents(answer):
    return [
        replace(choice, usage=choice.usage.completion_tokens, _other_choices=())
        for choice in answer.choices
    ]


@pytest.mark.parametrize("victim", ["worker", "scheduler", "router"])
@pytest.mark.slow
def test_every_feature_survives_a_crash(server, victim):
    long_text = {"type": "string", "pattern": "^[a-zé]{1500}$"}
    tools = [
        {
            "function": {
                "name": "write",
                "parameters": {
                    "properties": {"text": long_text},
                    "required": ["text"],
                    "additionalProperties": False,
                },
            }
        },
        TOOLS[1],
    ]
    chat = Chat(
        QUESTION,
        tools=tools,
        tool_choice="required",
        parallel_tool_calls=False,
        template_arguments={"enable_thinking": False},
    )
    params = SamplingParams(
        seed=2, n=6, frequency_penalty=0.1, repetition_penalty=1.2, logprobs=1, prompt_logprobs=0
    )

    async def disturbed():
        pieces = []
        has_killed = False
        async with AsyncClient(server.address, retry_seconds=90) as client:
            async for piece in client.stream(chat, params, request_id="r"):
                pieces.append(piece)
                if piece.finish_reason and not has_killed:  # the short choices end first
                    server.child(victim).kill()
                    has_killed = True
            return join(pieces), await client.generate(chat, params, request_id="r")

    ours, undisturbed = asyncio.run(disturbed())
    assert contents(ours) == contents(undisturbed)
    assert {choice.tool_calls[0].name for choice in ours.choices} == {"write", "lamp"}


def test_a_new_client_outlives_a_router_that_dies_before_the_first_token(server):
    def kill_the_router():
        wait_for(lambda: status_of(server).open_streams)
        server.child("router").kill()
        worker.resume()

    grpc.channel_ready_future(server.channel).result(60)
    worker = server.child("worker")
    worker.suspend()
    threading.Thread(target=kill_the_router).start()
    with Client(server.address, retry_seconds=90) as client:
        assert client.generate("a", SamplingParams(max_tokens=1)).usage.completion_tokens == 1


@pytest.mark.slow
def test_a_stream_leaves_a_link_that_has_gone_silent(server):
    """The first address is a relay that stops forwarding, but closes no connection."""
    budget = [2000]

    def forward(source, target):
        with suppress(OSError):
            while data := source.recv(500):
                if budget[0] > 0:
                    budget[0] -= len(data)
                    target.sendall(data)

    def relay():
        ends = listener.accept()[0], socket.create_connection(split_address(server.address))
        for pair in ends, ends[::-1]:
            threading.Thread(target=forward, args=pair, daemon=True).start()

    params = SamplingParams(seed=1, max_tokens=3000, ignore_eos=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay).start()
        with Client([f"127.0.0.1:{listener.getsockname()[1]}", server.address]) as client:
            answers = [client.generate("a", params).token_ids for _ in range(2)]
    assert (budget[0] <= 0, answers[0]) == (True, answers[1])
