"""Tests the public gRPC API on a real cluster."""

import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc._cython import cygrpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from nanoserve import LLM, Client, NanoserveError, SamplingParams
from nanoserve.protos import inference_pb2 as pb
from nanoserve.router.api.grpc_service import is_worth_logging
from tests.support.checkpoints import END, VOCAB_SIZE
from tests.support.servers import reason_of, request, serve
from tests.support.tools import PICTURE

SAMPLED = {
    "seed": 0,
    "max_tokens": 40,
    "ignore_eos": True,
    "top_p": 0.9,
    "top_k": 50,
    "min_p": 0.01,
}


def test_streamed_unary_and_in_process_answers_are_equal(tiny_server, tiny_model):
    asked = request("Hello", {"request_id": "mine\n{0}"}, **SAMPLED)
    whole = tiny_server.stub.Generate(asked)
    first, *rest = messages = list(tiny_server.stub.GenerateStream(asked))
    [local] = LLM(tiny_model).generate("Hello", SamplingParams(**SAMPLED))

    [choice] = whole.choices
    assert [t for m in messages for t in m.delta.token_ids] == choice.token_ids == local.token_ids
    assert "".join(message.delta.text for message in messages) == choice.text == local.text
    for reply in whole, first:
        assert (reply.request_id, reply.model, reply.seed) == ("mine\n{0}", "tiny", 0)
    assert first.HasField("seed")
    assert not any(message.HasField("seed") or message.model for message in rest)
    assert messages[-1].usage == whole.usage == pb.Usage(prompt_tokens=6, completion_tokens=40)
    assert messages[-1].delta.finish_reason == choice.finish_reason == pb.FINISH_REASON_LENGTH
    assert not any(m.HasField("usage") or m.delta.finish_reason for m in messages[:-1])


def test_a_chat_is_the_ids_that_tokenize_reports(tiny_server):
    stub = tiny_server.stub
    chat = {"messages": [{"role": "user", "content": "é"}]}
    token_ids = stub.Tokenize(pb.TokenizeRequest(chat=chat)).token_ids
    text = stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids)).text
    assert text == "<|bos|><|start|>user\né<|end|><|start|>assistant\n"
    from_chat = stub.Generate(pb.GenerateRequest(chat=chat, sampling=SAMPLED))
    assert from_chat.choices == stub.Generate(request(token_ids, **SAMPLED)).choices


def test_the_client_refuses_an_image_because_a_message_carries_only_text(tiny_server):
    with Client(tiny_server.address) as client:
        for call in client.generate, client.tokenize:
            with pytest.raises(NanoserveError, match=r"content\[1\] is an image"):
                call(PICTURE)


def test_cached_tokens_are_reported_for_each_salt(tiny_server):
    asked = [request([9] * 40, {"cache_salt": salt}, max_tokens=1) for salt in "aab"]
    assert [tiny_server.stub.Generate(each).usage.cached_tokens for each in asked] == [0, 32, 0]


def test_a_client_resumes_with_the_ids_that_it_has(tiny_server):
    whole = tiny_server.stub.Generate(request("a", max_tokens=30, ignore_eos=True))
    token_ids = whole.choices[0].token_ids
    resumed = {"resume_token_ids": token_ids[:11]}
    rest = tiny_server.stub.Generate(
        request("a", resumed, max_tokens=30, ignore_eos=True, seed=whole.seed)
    )
    assert (rest.choices[0].token_ids, rest.usage) == (token_ids[11:], whole.usage)


def test_a_stop_id_ends_the_answer(tiny_server):
    token_ids = tiny_server.stub.Generate(request("a", **SAMPLED)).choices[0].token_ids
    [choice] = tiny_server.stub.Generate(
        request("a", stop_token_ids=[token_ids[5]], **SAMPLED)
    ).choices
    assert choice.token_ids == token_ids[: list(token_ids).index(token_ids[5]) + 1]
    assert choice.finish_reason == pb.FINISH_REASON_STOP


def test_model_info(tiny_server):
    info = tiny_server.stub.GetModelInfo(pb.GetModelInfoRequest(model="tiny"))
    assert (info.max_seq_len, info.vocab_size, info.eos_token_ids) == (1024, VOCAB_SIZE, [END])
    assert (info.dtype, info.default_sampling.temperature, info.has_chat_template) == (
        "float32",
        1,
        True,
    )
    assert info.batch_invariant == (info.kernels != "reference")
    assert info.implementation == "native"
    assert f"the native implementation runs the model on the {info.kernels} " in tiny_server.log


def test_llm_describes_its_model_as_a_server_does(tiny_server, tiny_model):
    served = tiny_server.stub.GetModelInfo(pb.GetModelInfoRequest())
    with LLM(tiny_model, served_model_name="tiny", model_impl="native") as llm:
        local = llm.model_info()
    local.num_kvcache_blocks = served.num_kvcache_blocks  # this depends on the free memory
    assert local == served


def test_health_and_reflection(tiny_server):
    for service in "", "nanoserve.v1.InferenceService":
        check = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(tiny_server.channel).Check(check)
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(tiny_server.channel)
    assert "nanoserve.v1.InferenceService" in database.get_services()


BAD_REQUESTS = [
    (pb.GenerateRequest(), "EMPTY_PROMPT", "no prompt"),
    (request(""), "EMPTY_PROMPT", "empty"),
    (request([]), "EMPTY_PROMPT", "empty"),
    (request("x" * 100_000), "PROMPT_TOO_LONG", "has at least"),
    (request("x", max_tokens=1023), "PROMPT_TOO_LONG", "context length is 1,024 (max_seq_len)"),
    (request([VOCAB_SIZE]), "TOKEN_OUT_OF_RANGE", "token_ids[0] is 259"),
    (request("x", stop_token_ids=[VOCAB_SIZE]), "TOKEN_OUT_OF_RANGE", "stop_token_ids[0]"),
    (request("x", {"resume_token_ids": [2**32 - 1]}), "TOKEN_OUT_OF_RANGE", "resume_token_ids[0]"),
    (request("x", temperature=math.nan), "INVALID_FIELD", "temperature must be"),
    (request("x", n=0), "INVALID_FIELD", "n must be"),
    (request("x", stop=["y"] * 65), "INVALID_FIELD", "the limit is 64"),
    (request("x", stop_token_ids=[1] * 1025), "INVALID_FIELD", "the limit is 1,024"),
    (request([1] * 3_000_000), "PROMPT_TOO_LONG", "3,000,000 tokens"),
    (pb.GenerateRequest(chat={"messages": [{}] * 10_001}), "INVALID_FIELD", "the limit is 10,000"),
    (request("x", {"request_id": "x" * 257}), "INVALID_FIELD", "the limit is 256"),
    (request("x", {"model": "é\r\n" * 50_000}), "UNKNOWN_MODEL", "'tiny' is"),
]


def test_bad_requests_get_one_line_while_a_neighbour_carries_on(tiny_server):
    stub = tiny_server.stub
    neighbour = request("a", seed=1, max_tokens=1000, ignore_eos=True)
    running = stub.Generate.future(neighbour)
    for asked, reason, words in BAD_REQUESTS:
        for call in stub.Generate, lambda asked: next(stub.GenerateStream(asked)):
            with pytest.raises(grpc.RpcError) as caught:
                call(asked)
            error = caught.value
            code = "NOT_FOUND" if reason == "UNKNOWN_MODEL" else "INVALID_ARGUMENT"
            assert (error.code().name, reason_of(error)) == (code, reason)
            assert words in error.details()
            assert error.details().isprintable()
    assert running.result().choices == stub.Generate(neighbour).choices
    assert "Traceback" not in tiny_server.log


def test_streams_that_run_together_get_their_own_tokens(tiny_server):
    def stream(asked):
        return [t for m in tiny_server.stub.GenerateStream(asked) for t in m.delta.token_ids]

    asked = [request([n], {"request_id": "same"}, seed=n, max_tokens=50) for n in range(64)]
    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(stream, asked)) == [stream(each) for each in asked]


@pytest.fixture(scope="module")
def one_slot(endless_model):
    with serve(endless_model, "--max-num-seqs", 1) as server:
        yield server
        assert "Traceback" not in server.log


def assert_slot_is_free(server):
    assert server.stub.Generate(request("a", max_tokens=1), timeout=30).usage.completion_tokens == 1


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_cancelling_frees_the_slot(one_slot, method):
    endless = request("a", ignore_eos=True)
    call = one_slot.stub.Generate.future if method == "Generate" else one_slot.stub.GenerateStream
    running = call(endless)
    with pytest.raises(grpc.RpcError) as caught:  # this one's deadline passes in the queue
        one_slot.stub.Generate(endless, timeout=0.5)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    running.cancel()
    assert_slot_is_free(one_slot)


def test_only_the_error_of_a_late_disconnect_is_kept_out_of_the_log(caplog):
    """The race is too rare to provoke, so this checks the names that the filter relies on."""
    assert cygrpc._LOGGER.name == "grpc._cython.cygrpc"
    for error in cygrpc.ExecuteBatchError(), ValueError(), None:
        cygrpc._LOGGER.error("failed", exc_info=error)
    assert [is_worth_logging(record) for record in caplog.records] == [False, True, True]


def test_a_deadline_frees_the_slot(one_slot):
    with pytest.raises(grpc.RpcError) as caught:
        list(one_slot.stub.GenerateStream(request("a", ignore_eos=True), timeout=0.5))
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    assert_slot_is_free(one_slot)


def test_a_stop_string_frees_the_slot(one_slot):
    [choice] = one_slot.stub.Generate(
        request("a", ignore_eos=True, seed=0, stop=list("xyz"))
    ).choices
    assert choice.finish_reason == pb.FINISH_REASON_STOP
    assert not set("xyz") & set(choice.text)
    assert_slot_is_free(one_slot)
