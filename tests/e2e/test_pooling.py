"""Embeddings and reranking through every API of one server, which holds two small models."""

import asyncio
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers

from nanoserve import LLM, AsyncClient, Client, NanoserveError
from nanoserve.protos import inference_pb2 as pb
from tests.support.checkpoints import REAL_MODEL, edit_weights
from tests.support.connect import PROTOCOLS, ConnectStub
from tests.support.local import ROOT, run
from tests.support.pooling_models import MINILM, MS_MARCO, save_encoder, write_modules
from tests.support.servers import bearer, metrics_of, post, run_cli, serve, wait_for

KEY = "key-for-pooling"
TEXTS = ["the cat", "", "a, b; c", "東京", "x" * 90, "the cat"]
QUERY = "where is the cat"
TOO_LONG = "a " * 300
SIZE = 48


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("embedder"))
    pooling = {"word_embedding_dimension": SIZE, "pooling_mode_mean_tokens": True}
    write_modules(folder, Pooling=pooling, Normalize=None)
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("reranker"), head="ForSequenceClassification")


@pytest.fixture(scope="module")
def server(embedder, reranker):
    models = [f"{embedder},served_model_name=e", f"{reranker},served_model_name=r"]
    with serve(models, "--api-keys", KEY) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address, api_key=KEY) as client:
        yield client


def call(server, path, **body):
    reply = post(server, path, body, dict(bearer(KEY)))
    return reply.status, json.loads(reply.text)


def embed(server, inputs, **fields):
    status, reply = call(server, "/v1/embeddings", input=inputs, **fields)
    assert status == 200, reply
    return [item["embedding"] for item in reply["data"]]


def test_a_batch_gives_the_replies_of_the_embeddings_route(server, tmp_path):
    bodies = [
        {"input": TEXTS, "dimensions": 5},
        {"input": "a", "encoding_format": "base64", "model": "e"},
        {"input": TOO_LONG},
    ]
    bodies = [body | {"request_id": "mine"} for body in bodies]
    source = tmp_path / "in.json"
    source.write_text(json.dumps([{"url": "/v1/embeddings", "body": body} for body in bodies]))
    flags = "-o", tmp_path / "out.csv", "--server", server.address, "--api-key", KEY
    run_cli("batch", source, *flags)
    assert "0 answered, 2 kept, 1 failed" in run_cli("batch", source, *flags).stderr
    lines = (tmp_path / "out.csv.jsonl").read_text().splitlines()
    responses = [json.loads(line)["response"] for line in lines]
    expected = [call(server, "/v1/embeddings", **body) for body in bodies]
    assert [(each["status_code"], each["body"]) for each in responses] == expected
    assert json.dumps(expected[0][1]["data"][2]["embedding"]) in (tmp_path / "out.csv").read_text()


def test_every_api_gives_the_embeddings_of_transformers(server, client, embedder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(embedder)
    model = transformers.AutoModel.from_pretrained(embedder)
    token_ids = tokenizer(TEXTS).input_ids
    with torch.no_grad():
        means = [model(torch.tensor([ids])).last_hidden_state[0].mean(0) for ids in token_ids]
    expected = torch.nn.functional.normalize(torch.stack(means))

    vectors = client.embed(TEXTS)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert client.embed(token_ids, model="e") == vectors
    assert embed(server, TEXTS) == embed(server, token_ids) == vectors
    assert embed(server, TEXTS[0]) == embed(server, token_ids[0]) == vectors[:1]
    with LLM(embedder) as llm:
        assert llm.embed(TEXTS) == llm.embed(np.array(TEXTS)) == vectors

    # OpenAI's client asks for base64.
    sdk = openai.OpenAI(base_url=f"{server.http}/v1", api_key=KEY)
    reply = sdk.embeddings.create(model="e", input=TEXTS)
    assert [(item.index, item.embedding) for item in reply.data] == list(enumerate(vectors))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, token_ids))
    assert (reply.model, reply.system_fingerprint) == ("e", client.model_info("e").fingerprint)


def test_every_api_gives_the_ranking_of_transformers(server, client, reranker):
    tokenizer = transformers.AutoTokenizer.from_pretrained(reranker)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(reranker)
    pairs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    scores = model(**pairs).logits[:, 0].sigmoid().tolist()

    ranked = client.rerank(QUERY, TEXTS)
    assert dict(ranked) == pytest.approx(dict(enumerate(scores)), abs=1e-5)
    assert ranked == sorted(ranked, key=lambda each: (-each.score, each.index))
    with LLM(reranker) as llm:
        assert llm.rerank(QUERY, TEXTS, top_n=2) == ranked[:2]

    objects = [{"text": text, "id": 7} for text in TEXTS]
    _, reply = call(server, "/v1/rerank", query=QUERY, documents=objects, top_n=3)
    assert reply["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
        for index, score in ranked[:3]
    ]
    assert reply["usage"]["total_tokens"] == pairs.attention_mask.sum()
    _, reply = call(server, "/v2/rerank", query=QUERY, documents=TEXTS, return_documents=False)
    assert reply["results"] == [{"index": i, "relevance_score": score} for i, score in ranked]


def test_the_async_client(server, client):
    async def both():
        async with AsyncClient(server.address, api_key=KEY) as other:
            return await asyncio.gather(other.embed(TEXTS), other.rerank(QUERY, TEXTS, top_n=1))

    assert asyncio.run(both()) == [client.embed(TEXTS), client.rerank(QUERY, TEXTS)[:1]]


def test_dimensions_keeps_the_first_numbers_at_length_one(server, client):
    [whole] = client.embed("the cat")
    [short] = embed(server, "the cat", dimensions=5)
    assert short == pytest.approx([value / math.hypot(*whole[:5]) for value in whole[:5]])
    assert client.embed("the cat", dimensions=5) == [short]
    assert client.embed("the cat", dimensions=SIZE) == [whole]


def test_every_way_to_ask_for_truncation(server, client):
    expected = client.embed("a " * 198)
    assert client.embed(TOO_LONG, truncate=True) == expected
    for fields in {"truncate": True}, {"truncation": True}, {"truncate_prompt_tokens": -1}:
        assert embed(server, TOO_LONG, **fields) == expected
    assert embed(server, TOO_LONG, truncate_prompt_tokens=5) == client.embed("a a a")

    _, reply = call(server, "/v2/rerank", query=QUERY, documents=[TOO_LONG], max_tokens_per_doc=3)
    assert reply["results"][0]["relevance_score"] == client.rerank(QUERY, ["a a a"])[0].score


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        ({"input": ["a", TOO_LONG]}, "PROMPT_TOO_LONG", "input[1] has 302 tokens"),
        ({}, "INVALID_FIELD", "input must be"),
        ({"input": {"text": "a"}}, "INVALID_FIELD", "input must be"),
        ({"input": ["a", None]}, "INVALID_FIELD", "input[1] must be a text or a list of token ids"),
        ({"input": ["a", 1.5]}, "INVALID_FIELD", "input[1] must be a text or a list of token ids"),
        ({"input": [2, "a", 3]}, "INVALID_FIELD", "input[0]"),
        ({"input": "\ud800"}, "INVALID_FIELD", "not valid Unicode"),
        ({"input": [2, 9999, 3]}, "TOKEN_OUT_OF_RANGE", "input[0][1]"),
        ({"input": ["a"] * 2049}, "INVALID_FIELD", "the limit is 2,048"),
        ({"input": "a", "dimensions": SIZE + 1}, "INVALID_FIELD", f"from 1 to {SIZE}"),
        ({"input": "a", "dimensions": 0}, "INVALID_FIELD", "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "INVALID_FIELD", "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "INVALID_FIELD", "at least 3"),
        ({"input": "a", "model": "r"}, "INVALID_FIELD", "/v1/rerank"),
        ({"input": "a", "model": "other"}, "UNKNOWN_MODEL", "'other'"),
        ({"input": "a", "fingerprint": "old"}, "MODEL_CHANGED", "'old'"),
        ({"query": "a"}, "INVALID_FIELD", "documents"),
        ({"query": "a", "documents": "abc"}, "INVALID_FIELD", "documents"),
        ({"query": "", "documents": ["a"]}, "EMPTY_PROMPT", "query"),
        ({"query": "a", "documents": [TOO_LONG]}, "PROMPT_TOO_LONG", "documents[0]"),
        ({"query": "a", "documents": [{"image": "x"}]}, "INVALID_FIELD", "only text"),
        ({"query": "a", "documents": [3]}, "INVALID_FIELD", "documents[0]"),
        ({"query": "a", "documents": ["a"], "top_n": 0}, "INVALID_FIELD", "top_n"),
        ({"query": "a", "documents": ["a"], "rank_fields": ["x"]}, "INVALID_FIELD", "rank_fields"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(server, body, code, words):
    _, reply = call(server, "/v1/rerank" if "query" in body else "/v1/embeddings", **body)
    assert reply["error"]["code"] == code
    assert words in reply["error"]["message"]


def test_nothing_in_gives_nothing_out(server, client):
    assert client.embed([]) == embed(server, []) == client.rerank(QUERY, []) == []


def test_calls_need_a_key_and_are_counted(server):
    assert post(server, "/v1/embeddings", {"input": "a"}).status == 401
    assert post(server, "/v1/rerank", {"query": "a", "documents": ["a"]}).status == 401
    with Client(server.address) as client, pytest.raises(NanoserveError, match="API key"):
        client.embed("a")

    before = metrics_of(server)
    request = pb.EmbedRequest(request_id="mine", inputs=[{"text": "a a"}, {"text": "a"}])
    reply = server.stub.Embed(request, metadata=bearer(KEY))
    assert (reply.request_id, reply.model, reply.usage.prompt_tokens) == ("mine", "e", 7)
    added = metrics_of(server) - before
    assert added['nanoserve_prompt_tokens_total{model="e"}'] == 7
    assert added['nanoserve_requests_total{call="embed"}'] == 1
    assert added["nanoserve_output_tokens_total"] == 0


@pytest.mark.slow
def test_a_small_call_passes_a_large_one_which_outlives_its_worker(server, client):
    texts = [f"{'a ' * 150}{'b ' * (index % 40)}" for index in range(2048)]
    expected = client.embed(texts[:40])

    def num_tokens_done():
        return metrics_of(server)['nanoserve_prompt_tokens_total{model="e"}']

    before = num_tokens_done()
    worker = server.child("worker", model="e")
    with ThreadPoolExecutor(1) as thread:
        large = thread.submit(client.embed, texts)
        wait_for(lambda: num_tokens_done() > before)
        assert client.embed(texts[0]) == expected[:1]
        worker.kill()
        assert not large.done()
        assert large.result() == [expected[index % 40] for index in range(2048)]
    assert metrics_of(server)['nanoserve_recoveries_total{model="e"}'] > 0


def test_an_llm_names_the_method_for_its_model(embedder, tiny_model):
    with LLM(embedder) as llm:
        for misuse in llm.generate, llm.add_request, lambda text: llm.rerank(text, [text]):
            with pytest.raises(NanoserveError, match=r"use it with LLM\.embed"):
                misuse("a")
    with LLM(tiny_model) as llm, pytest.raises(NanoserveError, match=r"LLM\.generate"):
        llm.embed("a")


def test_an_embedding_that_is_not_finite_is_an_error(tmp_path):
    folder = save_encoder(tmp_path)
    [bad_id] = transformers.AutoTokenizer.from_pretrained(folder)("b").input_ids[1:-1]
    table = "embeddings.word_embeddings.weight"
    edit_weights(tmp_path, lambda weights: weights[table][bad_id].fill_(3e38))  # It overflows.
    with LLM(folder) as llm:
        with pytest.raises(NanoserveError, match=r"1 of 2 requests failed; prompt 1: .* NaN"):
            llm.embed(["a", "b"])
        assert np.isfinite(llm.embed("a")).all()


@pytest.mark.slow
def test_the_rag_example_answers_from_the_right_paragraph(tmp_path):
    notes = tmp_path / "notes.txt"
    paragraphs = [f"Locker {number} holds a pair of boots." for number in range(30)]
    paragraphs.insert(17, "The office cat is named Biscuit.")
    notes.write_text("\n\n".join(paragraphs))
    question = "What is the name of the office cat?"
    with serve([REAL_MODEL, MINILM, MS_MARCO], ready_seconds=180) as server:
        answer = run(sys.executable, ROOT / "examples/python/rag.py", server.http, question, notes)
    assert "Biscuit" in answer


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_connect_gives_the_embeddings_and_scores_that_grpc_gives(server, protocol):
    stub = ConnectStub(server, protocol, KEY)
    embedding = pb.EmbedRequest(request_id="e", inputs=[{"text": "a b"}, {"text": "c"}] * 20)
    assert stub.Embed(embedding) == server.stub.Embed(embedding, metadata=bearer(KEY))
    reranking = pb.RerankRequest(request_id="r", query="a", documents=["b", "c d"])
    assert stub.Rerank(reranking) == server.stub.Rerank(reranking, metadata=bearer(KEY))
