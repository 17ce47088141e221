"""Models that embed or rerank: their results, their batches, and the settings that they take."""

import numpy as np
import pytest
import torch
import transformers

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.pooling_models import PAIRS, TEXTS, pooled, save_encoder, save_pooling_decoder

ENCODERS = "bert", "roberta", "xlm-roberta", "mpnet"
CLASSIFIER = "ForSequenceClassification"
needs_kernels = pytest.mark.skipif(not usable_instruction_sets(), reason="they are not built")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), "mpnet")


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save_pooling_decoder(tmp_path_factory.mktemp("decoder"))


@torch.inference_mode()
def transformers_outputs(model, inputs, head=""):
    """sentence-transformers takes too long to import for the quick suite."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    oracle = getattr(transformers, f"AutoModel{head}").from_pretrained(model)
    return [oracle(**tokenizer([each], truncation=True, return_tensors="pt")) for each in inputs]


@pytest.mark.parametrize("family", ENCODERS)
def test_a_plain_encoder_gives_the_mean_of_its_tokens(tmp_path, family):
    model = save_encoder(tmp_path, family, "ForMaskedLM")
    expected = [each.last_hidden_state[0].mean(0) for each in transformers_outputs(model, TEXTS)]
    with LLM(model) as llm:
        np.testing.assert_allclose(pooled(llm, TEXTS), np.stack(expected), atol=1e-5)


@pytest.mark.parametrize("family", [*ENCODERS, "qwen3"])
def test_a_classifier_gives_the_sigmoid_of_its_logit(tmp_path, family):
    save = save_encoder if family in ENCODERS else save_pooling_decoder
    model = save(tmp_path, family, CLASSIFIER)
    expected = [each.logits[0].sigmoid() for each in transformers_outputs(model, PAIRS, CLASSIFIER)]
    with LLM(model) as llm:
        np.testing.assert_allclose(pooled(llm, PAIRS), np.stack(expected), atol=1e-5)


def test_a_decoder_pools_its_last_token_after_chunks_and_cache_hits(decoder):
    last = [each.last_hidden_state[0, -1] for each in transformers_outputs(decoder, TEXTS)]
    expected = torch.nn.functional.normalize(torch.stack(last))
    with LLM(decoder, max_num_batched_tokens=24) as llm:
        np.testing.assert_allclose(pooled(llm, TEXTS), expected, atol=1e-5)
        plans = record_plans(llm)
        np.testing.assert_allclose(pooled(llm, TEXTS[-1:]), expected[-1:], atol=1e-5)
    assert [list(plan.start_positions) for plan in plans] == [[192]]


def record_plans(llm):
    runner = llm._engine._executor._runner
    launch = runner.launch
    plans = []
    runner.launch = lambda plan: plans.append(plan) or launch(plan)
    return plans


@needs_kernels
@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_embedding_is_the_same_alone_and_in_any_batch(request, kind, settings):
    model = request.getfixturevalue(kind)
    with LLM(model, **settings, num_threads=1) as llm:
        alone = np.concatenate([pooled(llm, [text]) for text in TEXTS])
    with LLM(model, **settings, num_threads=2, max_num_batched_tokens=230) as llm:
        assert np.array_equal(pooled(llm, TEXTS), alone)
        assert np.array_equal(pooled(llm, TEXTS[::-1] * 2), np.tile(alone[::-1], (2, 1)))


@pytest.mark.parametrize(
    ("settings", "min_similarity"),
    [
        ({"dtype": "bfloat16"}, 0.999),
        ({"dtype": "float16"}, 0.9999),
        ({"quantization": "int8"}, 0.999),
        ({"quantization": "int4"}, 0.9),
        ({"kv_cache_dtype": "int8"}, 0.999),
        ({"cpu_kernels": "reference"}, 0.999999),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_other_number_formats_stay_close(request, kind, settings, min_similarity):
    model = request.getfixturevalue(kind)
    with LLM(model) as exact, LLM(model, **settings) as rounded:
        results = [torch.tensor(pooled(llm, TEXTS)) for llm in (exact, rounded)]
    assert torch.cosine_similarity(*results).min() > min_similarity


def test_no_padding_is_computed(encoder, monkeypatch):
    lengths = map(len, transformers.AutoTokenizer.from_pretrained(encoder)(TEXTS[:-1]).input_ids)
    with LLM(encoder) as llm:
        kernels = llm._engine._executor._runner._loaded.kernels
        embed = kernels.embed
        rows = []
        monkeypatch.setattr(
            kernels, "embed", lambda x, *rest: rows.append(len(x)) or embed(x, *rest)
        )
        pooled(llm, TEXTS[:-1])
    assert rows == [sum(lengths)]


def test_the_default_cache_is_small(encoder, decoder):
    limits = ModelRunner(Settings(model=encoder), RankGroup()).capabilities
    assert limits.num_blocks * limits.block_bytes < 1 << 20
    assert limits.num_blocks * limits.block_size >= 2 * limits.max_num_batched_tokens
    limits = ModelRunner(Settings(model=decoder), RankGroup()).capabilities
    assert limits.num_blocks * limits.block_size == 4 * limits.max_num_batched_tokens


def test_max_seq_len_may_rise_to_the_positions_that_the_model_has(tmp_path):
    model = save_encoder(tmp_path, "roberta")
    expected = transformers_outputs(model, TEXTS[-1:])[0].last_hidden_state.mean(1)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=20)
    with LLM(model) as llm, pytest.raises(NanoserveError, match="context length is 20"):
        llm.embed(TEXTS[-1])
    with LLM(model, max_seq_len=200) as llm:
        np.testing.assert_allclose(pooled(llm, TEXTS[-1:]), expected, atol=1e-5)


def test_an_input_that_overflows_harms_no_other(tmp_path):
    model = save_encoder(tmp_path)
    edit_weights(tmp_path, lambda each: each["embeddings.word_embeddings.weight"][9].fill_(3e38))
    runner = ModelRunner(Settings(model=model), RankGroup())
    runner.start(runner.capabilities.num_blocks)

    def run(*prompts):
        plan = Plan(
            slots=range(len(prompts)),
            start_positions=[0] * len(prompts),
            token_counts=map(len, prompts),
            should_sample=[True] * len(prompts),
            token_ids=[token_id for prompt in prompts for token_id in prompt],
        )
        return np.frombuffer(runner.launch(plan).wait().pooled, "<f4").reshape(len(prompts), -1)

    before, failed, after = run([2, 8, 3], [2, 9, 3], [2, 8, 3])
    assert np.isnan(failed).all()
    np.testing.assert_allclose([before, after], run([2, 8, 3], [2, 8, 3]), equal_nan=False)

    chunk = Plan(slots=[0], start_positions=[1], token_counts=[1], should_sample=[1], token_ids=[2])
    with pytest.raises(NanoserveError, match="damaged"):
        runner.launch(chunk)


def test_dummy_weights_give_distinct_embeddings(encoder):
    with LLM(encoder, load_format="dummy") as llm:
        first, second = pooled(llm, ["the cat", "a"])
    assert np.abs(first - second).max() > 0.01


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("encoder", {"pipeline_parallel_size": 2}, "pipeline_parallel_size is 2, and an encoder"),
        ("encoder", {"tensor_parallel_size": 4}, "tensor_parallel_size is 4"),
        ("encoder", {"max_num_batched_tokens": 199}, "max_num_batched_tokens is 199"),
        ("encoder", {"max_seq_len": 201}, "max_seq_len is 201; the model's limit is 200"),
        ("encoder", {"lora_dir": "."}, "lora_dir is set"),
        ("decoder", {"lora_dir": "."}, "lora_dir is set"),
        ("encoder", {"speculative_model": "ngram"}, "speculative_model is set"),
        ("decoder", {"speculative_model": "ngram"}, "speculative_model is set"),
        ("encoder", {"model_impl": "transformers"}, "model_impl 'transformers' is not supported"),
        ("decoder", {"model_impl": "transformers"}, "model_impl 'transformers' is not supported"),
    ],
)
def test_settings_that_cannot_apply_are_refused(request, kind, settings, message):
    with pytest.raises(NanoserveError, match=message):
        ModelRunner(Settings(model=request.getfixturevalue(kind), **settings), RankGroup())


def test_a_model_that_pools_cannot_draft(tiny_model, decoder):
    with pytest.raises(NanoserveError, match=r"speculative_model: .* cannot draft"):
        LLM(tiny_model, speculative_model=decoder)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "setting"),
    [("encoder", "tensor_parallel_size"), ("decoder", "pipeline_parallel_size")],
)
def test_two_ranks_equal_one(request, kind, setting):
    """The encoder's three heads, and their position bias, are split unevenly."""
    model = request.getfixturevalue(kind)
    with LLM(model) as one, LLM(model, **{setting: 2}) as two:
        np.testing.assert_allclose(pooled(two, TEXTS), pooled(one, TEXTS), atol=1e-5)
