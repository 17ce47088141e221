"""Embeddings and scores against sentence-transformers, on published and on random models."""

import numpy as np
import pytest
import torch

from nanoserve import LLM
from tests.support.checkpoints import edit_json
from tests.support.pooling_models import (
    MINILM,
    MS_MARCO,
    PAIRS,
    TEXTS,
    oracle_pooled,
    pooled,
    save_encoder,
    save_pooling_decoder,
    write_modules,
)

pytestmark = pytest.mark.slow

CLASSIFIER = "ForSequenceClassification"
ENCODERS = "bert", "roberta", "xlm-roberta", "mpnet"


@pytest.fixture
def library():
    import sentence_transformers.sentence_transformer.modules  # slow to import

    return sentence_transformers


def assert_equal_to_the_library(model, inputs=TEXTS, **options):
    with LLM(model) as llm:
        ours = pooled(llm, inputs, **options)
    np.testing.assert_allclose(ours, oracle_pooled(model, inputs, **options), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "model", [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2", MS_MARCO]
)
def test_published_models(model):
    assert_equal_to_the_library(model, PAIRS if model == MS_MARCO else TEXTS)


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_published_model_in_fewer_bits(settings):
    with LLM(MINILM) as exact, LLM(MINILM, **settings) as rounded:
        similarities = (pooled(exact, TEXTS) * pooled(rounded, TEXTS)).sum(1)
    assert similarities.min() > 0.99  # An empty text has the fewest tokens to average errors over.
    assert similarities[0] > 0.999


@pytest.mark.parametrize("head", ["", CLASSIFIER])
@pytest.mark.parametrize("family", [*ENCODERS, "qwen3", "qwen2", "llama", "mistral"])
def test_each_family_as_published_and_as_the_library_saves_it(library, tmp_path, family, head):
    save = save_encoder if family in ENCODERS else save_pooling_decoder
    model = save(tmp_path / "published", family, head)
    (library.CrossEncoder if head else library.SentenceTransformer)(model).save(f"{tmp_path}/saved")
    for each in model, tmp_path / "saved":
        assert_equal_to_the_library(each, PAIRS if head else TEXTS)


@pytest.mark.parametrize("mode", ["mean", "max", "cls", "lasttoken"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_modes_dense_modules_and_prompts(library, tmp_path, mode, include_prompt):
    modules = library.sentence_transformer.modules
    stack = [
        modules.Transformer(save_encoder(tmp_path / "encoder", "roberta"), max_seq_length=70),
        modules.Pooling(48, mode, include_prompt),
        modules.Dense(48, 20),
        modules.Dropout(),
        modules.Normalize(),
        modules.Dense(20, 7, bias=False, activation_function=torch.nn.GELU()),
    ]
    prompts = {"query": "Find this: ", "title": "# "}
    options = {"prompts": prompts, "default_prompt_name": "title", "truncate_dim": 6}
    library.SentenceTransformer(modules=stack, **options).save(f"{tmp_path}/saved")
    assert_equal_to_the_library(tmp_path / "saved")
    assert_equal_to_the_library(tmp_path / "saved", prompt_name="query")


@pytest.mark.parametrize("flag", ["cls_token", "max_tokens", "lasttoken", "mean_tokens"])
def test_the_files_of_early_versions(tmp_path, flag):
    model = save_encoder(tmp_path, "xlm-roberta")
    write_modules(model, Pooling={"word_embedding_dimension": 48, f"pooling_mode_{flag}": True})
    edit_json(tmp_path / "sentence_xlm-roberta_config.json", max_seq_length=30, do_lower_case=True)
    assert_equal_to_the_library(model)


def test_model_type_decides_where_the_architecture_disagrees(tmp_path):
    model = save_encoder(tmp_path, "roberta")
    edit_json(tmp_path / "config.json", architectures=["BertModel"])
    assert_equal_to_the_library(model)


def test_a_prompt_before_a_decoder(tmp_path):
    assert_equal_to_the_library(save_pooling_decoder(tmp_path), prompt_name="query")


@pytest.mark.parametrize(
    ("filename", "changes"),
    [
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.Identity"}),
        ("config.json", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1}),
        # These override tokenizer.json, and the last gives no token types.
        ("tokenizer_config.json", {"do_lower_case": False, "tokenize_chinese_chars": False}),
        ("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
    ids=str,
)
def test_a_reranker_follows_its_options(tmp_path, filename, changes):
    model = save_encoder(tmp_path, head=CLASSIFIER)
    edit_json(tmp_path / filename, **changes)
    assert_equal_to_the_library(model, PAIRS)


def test_a_reranker_made_of_modules(library, tmp_path):
    modules = library.sentence_transformer.modules
    stack = [
        modules.Transformer(save_encoder(tmp_path / "encoder")),
        modules.Pooling(48, "mean", include_prompt=False),
        modules.Dense(48, 1, activation_function=None, module_output_name="scores"),
    ]
    options = {"prompts": {"ask": "Is it so? "}, "default_prompt_name": "ask"}
    reranker = library.CrossEncoder(modules=stack, activation_fn=torch.nn.Tanh(), **options)
    reranker.save(f"{tmp_path}/saved")
    assert_equal_to_the_library(tmp_path / "saved", PAIRS)
