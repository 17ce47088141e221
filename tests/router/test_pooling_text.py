"""The inputs of models that pool, against transformers' own tokenizing and truncation."""

import random

import pytest
import transformers

from nanoserve import NanoserveError
from nanoserve.common.api.pooling import EmbeddingRequest, RerankingRequest
from nanoserve.protos.worker_pb2 import Capabilities, PoolingAssets, TextAssets
from nanoserve.router.text.pooling import PoolingPipeline
from nanoserve.router.text.tokenizer import Tokenizer
from tests.support.pooling_models import TEXTS, encoder_tokenizer


def prepare(oracle, request, max_seq_len=20, **assets):
    """Returns each input's token ids, and where its second segment starts."""
    tokenizer = Tokenizer(TextAssets(tokenizer_json=oracle.backend_tokenizer.to_str()))
    pipeline = PoolingPipeline(PoolingAssets(**assets), tokenizer, tokenizer.size)
    limits = Capabilities(max_seq_len=max_seq_len, pooled_size=8)
    states = pipeline.prepare(request, limits, "fingerprint")
    return [(list(each.prompt_token_ids), each.second_segment_start) for each in states]


@pytest.fixture(scope="module")
def bert():
    return encoder_tokenizer("bert")


@pytest.mark.parametrize("family", ["bert", "mpnet", "roberta", "xlm-roberta"])
def test_texts_and_pairs_are_truncated_as_transformers_does(family):
    oracle = encoder_tokenizer(family)
    rng = random.Random(0)
    texts = [*(text[:100] for text in TEXTS), *("a" * rng.randrange(1, 24) for _ in range(12))]
    for limit in 19, 20:
        options = {"truncation": True, "max_length": limit, "return_token_type_ids": True}
        inputs = prepare(oracle, EmbeddingRequest(texts, truncate=True), limit)
        assert inputs == [(ids, 0) for ids in oracle(texts, **options).input_ids]

        for query in filter(None, texts):
            expected = oracle([query] * len(texts), texts, **options)
            starts = [types.index(1) if 1 in types else 0 for types in expected.token_type_ids]
            inputs = prepare(oracle, RerankingRequest(query, texts, truncate=True), limit)
            assert inputs == list(zip(expected.input_ids, starts, strict=True)), query


def test_a_decoder_s_tokenizer_needs_no_special_tokens(tiny_model):
    oracle = transformers.AutoTokenizer.from_pretrained(tiny_model)
    oracle.backend_tokenizer.post_processor = None
    assert prepare(oracle, EmbeddingRequest(["hi"])) == [(oracle("hi").input_ids, 0)]
    assert prepare(oracle, EmbeddingRequest([[5, 6]])) == [([5, 6], 0)]
    with pytest.raises(NanoserveError, match=r"inputs\[1\] is empty"):
        prepare(oracle, EmbeddingRequest(["hi", ""]))


def test_the_longest_input_fits_and_a_longer_one_is_refused(bert):
    [(token_ids, _)] = prepare(bert, EmbeddingRequest(["a" * 18]))
    assert len(token_ids) == 20
    with pytest.raises(NanoserveError, match=r"inputs\[1\] has 21 tokens; .* is 20: .* truncate"):
        prepare(bert, EmbeddingRequest(["a", "a" * 19]))
    with pytest.raises(NanoserveError, match=r"documents\[0\] with the query has 21 tokens"):
        prepare(bert, RerankingRequest("a" * 9, ["a" * 9]))


def test_token_ids_keep_their_special_tokens_when_they_are_cut(bert):
    from_ids = prepare(bert, EmbeddingRequest([bert("a" * 50).input_ids], truncate=True))
    assert from_ids == prepare(bert, EmbeddingRequest(["a" * 50], truncate=True))


@pytest.mark.parametrize("token_ids", [[9906, 1917], [7, 8, 9], [2], [2, 7], [7, 3], []])
def test_another_tokenizer_s_ids_are_refused(bert, token_ids):
    with pytest.raises(NanoserveError, match=r"gives \[2, \.\.\., 3\].*check_embedding_ctx_length"):
        prepare(bert, EmbeddingRequest([token_ids]))


def test_prompts_go_before_the_text(bert):
    assets = {"prompts": {"query": "q ", "document": "d "}, "default_prompt_name": "document"}
    for name, text in ("query", "q cat"), ("", "d cat"):
        inputs = prepare(bert, EmbeddingRequest(["cat"], prompt_name=name), **assets)
        assert inputs == [(bert(text).input_ids, 0)]
    [(token_ids, _)] = prepare(bert, RerankingRequest("the", ["cat"]), **assets)
    assert token_ids == bert("d the", "cat").input_ids
    with pytest.raises(NanoserveError, match=r"one of \['document', 'query'\], not 'passage'"):
        prepare(bert, EmbeddingRequest(["cat"], prompt_name="passage"), **assets)
