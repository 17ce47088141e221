"""How the files of a model that pools are read: what is refused, fetched and fingerprinted."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from nanoserve import LLM, NanoserveError
from nanoserve.cli.parser import build_parser
from nanoserve.cli.quantize import run_quantize
from nanoserve.common.config.settings import Settings
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models import registry
from tests.support.checkpoints import edit_json, edit_weights
from tests.support.gguf_files import write_gguf
from tests.support.hub import NAME, running_hub
from tests.support.pooling_models import (
    TEXTS,
    pooled,
    save_encoder,
    save_pooling_decoder,
    write_modules,
)

CLASSIFIER = "ForSequenceClassification"
MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
DENSE = "2_Dense/config.json"
TOKENIZER = "tokenizer_config.json"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling")
    embedder = save_encoder(folder / "embedder")
    write_modules(
        embedder, Pooling={}, Dense={"in_features": 48, "out_features": 5}, Normalize=None
    )
    tensors = {"linear.weight": torch.randn(5, 48), "linear.bias": torch.randn(5)}
    save_file(tensors, folder / "embedder/2_Dense/model.safetensors")
    save_encoder(folder / "reranker", head=CLASSIFIER)
    save_pooling_decoder(folder / "decoder")
    save_pooling_decoder(folder / "decoder reranker", head=CLASSIFIER)
    return folder


@pytest.fixture
def embedder(originals, tmp_path):
    return shutil.copytree(originals / "embedder", tmp_path / "model")


def load(model):
    return LoadedModel(Settings(model=str(model)), RankGroup())


def assert_refused_without_weights(model, message):
    (model / "model.safetensors").write_text("not read")
    with pytest.raises(NanoserveError, match=message):
        load(model)


MESSAGE_MODALITY = {"message": {"method": "forward", "method_output_name": "last_hidden_state"}}
POOLER_OUTPUT = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
REFUSALS = [
    ("embedder", POOLING, {"pooling_mode": "weightedmean"}, "pooling_mode 'weightedmean'"),
    ("embedder", POOLING, {"pooling_mode": ["cls", "mean"]}, "pooling_mode"),
    ("embedder", POOLING, {"pooling_mode_mean_sqrt_len_tokens": True}, "mean_sqrt_len_tokens"),
    ("embedder", POOLING, {"include_prompt": "no"}, "include_prompt must be"),
    ("embedder", DENSE, {"use_residual": True}, "2_Dense/config.json: use_residual"),
    ("embedder", DENSE, {"activation_function": "own.Tanh"}, "activation_function 'own.Tanh'"),
    ("embedder", DENSE, {"module_input_name": "token_embeddings"}, "module_input_name"),
    ("embedder", DENSE, {"in_features": 47}, "47 in_features"),
    ("embedder", DENSE, {"out_features": "5"}, "out_features must be"),
    ("embedder", MODEL, {"model_type": "SparseEncoder"}, "model_type 'SparseEncoder'"),
    ("embedder", MODEL, {"model_type": "CrossEncoder"}, "not scores"),
    ("embedder", MODEL, {"default_prompt_name": "title"}, "default_prompt_name 'title'"),
    ("embedder", MODEL, {"prompts": {"query": 1}}, "the prompt 'query' must be"),
    ("embedder", MODEL, {"truncate_dim": 0}, "truncate_dim must be"),
    ("embedder", TRANSFORMER, {"max_seq_length": -1}, "max_seq_length must be"),
    ("embedder", TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
    ("embedder", TRANSFORMER, {"modality_config": MESSAGE_MODALITY}, "modality 'message'"),
    ("embedder", TRANSFORMER, {"modality_config": POOLER_OUTPUT}, "modality_config, the call"),
    ("embedder", TRANSFORMER, {"query_length": 32}, "query_length"),
    ("embedder", TRANSFORMER, {"tokenizer_args": {"do_lower_case": False}}, "tokenizer_args"),
    ("embedder", TOKENIZER, {"truncation_side": "left"}, "truncation_side"),
    ("embedder", TOKENIZER, {"split_special_tokens": True}, "split_special_tokens"),
    ("embedder", TOKENIZER, {"tokenizer_class": "AutoModel"}, "tokenizer_class 'AutoModel'"),
    ("embedder", TOKENIZER, {"tokenizer_class": "ByT5Tokenizer"}, "tokenizer_class 'ByT5"),
    ("embedder", "config.json", {"architectures": ["ModernBertModel"]}, "'ModernBertModel'"),
    ("embedder", "config.json", {"model_type": "distilbert"}, "model_type 'distilbert'"),
    ("embedder", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ("embedder", "config.json", {"position_embedding_type": "alibi"}, "position_embedding_type"),
    ("embedder", "config.json", {"is_decoder": True}, "is_decoder"),
    ("embedder", "config.json", {"hidden_act": "mish"}, "hidden_act 'mish'"),
    ("embedder", "config.json", {"num_attention_heads": 5}, "multiple of its 5 heads"),
    ("reranker", "config.json", {"id2label": {"0": "no", "1": "yes"}}, "num_labels 2"),
    ("reranker", "config.json", {"id2label": None}, "num_labels 2"),
    ("reranker", "config.json", {"sbert_ce_default_activation_function": "own.F"}, "'own.F'"),
    ("reranker", "config.json", {"architectures": [f"DebertaV2{CLASSIFIER}"]}, "DebertaV2"),
    ("decoder", POOLING, {"pooling_mode": "mean"}, "pooling_mode must be lasttoken"),
    ("decoder", "config.json", {"is_causal": False}, "is_causal"),
    ("decoder reranker", TOKENIZER, {"chat_template": "{{ messages }}"}, "a chat template"),
]


@pytest.mark.parametrize(("kind", "filename", "changes", "message"), REFUSALS, ids=str)
def test_an_unsupported_option_is_refused_by_name(
    originals, tmp_path, kind, filename, changes, message
):
    model = shutil.copytree(originals / kind, tmp_path / "model")
    edit_json(model / filename, **changes)
    assert_refused_without_weights(model, message)


@pytest.mark.parametrize(
    ("index", "changes", "message"),
    [
        (0, {"type": "custom_st.Transformer"}, "first module 'custom_st.Transformer'"),
        (0, {"path": "0_Transformer"}, "0_Transformer"),
        (1, {"type": "sentence_transformers.models.Dense"}, "a Pooling module must follow"),
        (1, {"path": "../1_Pooling"}, "path must be"),
        (1, {"path": "absent"}, "absent/config.json is missing"),
        (2, {"type": "sentence_transformers.models.LayerNorm"}, "module 'LayerNorm'"),
        (2, {"type": "sentence_transformers.models.Pooling"}, "not supported in that place"),
        (2, {"type": None}, "type is missing"),
    ],
    ids=str,
)
def test_an_unsupported_module_is_refused_by_name(embedder, index, changes, message):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[index] |= changes
    (embedder / "modules.json").write_text(json.dumps(modules))
    assert_refused_without_weights(embedder, message)


@pytest.mark.parametrize("text", ["", "[]", "{}", "[1]"])
def test_a_damaged_list_of_modules_is_refused(embedder, text):
    (embedder / "modules.json").write_text(text)
    assert_refused_without_weights(embedder, r"modules\.json")


@pytest.mark.parametrize("filename", ["tokenizer.json", "vocab.txt"])
@pytest.mark.parametrize("text", ["", "the\ncat"])
def test_a_vocabulary_that_the_tokenizer_cannot_read_is_refused(embedder, filename, text):
    (embedder / "tokenizer.json").unlink()
    (embedder / filename).write_text(text)
    edit_json(embedder / TOKENIZER, tokenizer_class="RobertaTokenizer")
    assert_refused_without_weights(embedder, f"cannot read {filename}")


def test_a_dense_module_needs_safetensors(embedder):
    (embedder / "2_Dense/model.safetensors").rename(embedder / "2_Dense/pytorch_model.bin")
    assert_refused_without_weights(embedder, r"pytorch_model\.bin, a pickle")


def test_a_decoder_reranker_whose_inputs_end_in_padding_is_refused(originals, tmp_path):
    model = shutil.copytree(originals / "decoder reranker", tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["post_processor"]["pair"].append({"SpecialToken": {"id": "<|bos|>", "type_id": 0}})
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    edit_json(model / "config.json", pad_token_id=258)
    assert_refused_without_weights(model, "pad_token_id")


def test_a_plug_in_is_not_passed_over(embedder, monkeypatch):
    monkeypatch.setitem(registry._registered, "BertModel", dict)
    assert_refused_without_weights(embedder, "plug-ins cannot embed")


def test_a_reranker_that_answers_yes_or_no_is_a_language_model(model_copy):
    write_modules(model_copy, LogitScore={"true_token_id": 1})
    edit_json(model_copy / TRANSFORMER, transformer_task="text-generation")
    assert open_checkpoint(str(model_copy)).read_pooling() is None


def test_a_gguf_encoder_is_refused(tmp_path):
    with pytest.raises(NanoserveError, match="architecture 'bert' is not supported"):
        load(write_gguf(tmp_path / "bert.gguf", "bert", {}, {}))


def test_quantize_refuses_a_model_that_pools(embedder, tmp_path):
    flags = ["quantize", str(embedder), "-o", str(tmp_path / "out"), "--bits", "8"]
    with pytest.raises(NanoserveError, match="serve it with --quantization int8"):
        run_quantize(build_parser().parse_args(flags))


def test_the_oldest_checkpoints_load_too(embedder):
    """They have TensorFlow's names for the norms, and only a list of their tokens."""
    with LLM(embedder) as llm:
        expected = pooled(llm, TEXTS)

    def rename(tensors):
        for name in list(tensors):
            old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
            tensors[f"bert.{old}"] = tensors.pop(name)

    edit_weights(embedder, rename)
    vocabulary = json.loads((embedder / "tokenizer.json").read_text())["model"]["vocab"]
    (embedder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (embedder / "tokenizer.json").unlink()
    (embedder / TOKENIZER).write_text('{"max_len": 200}')
    with LLM(embedder) as llm:
        assert np.array_equal(pooled(llm, TEXTS), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_were_saved_on_windows_give_the_same_model(embedder, encoding):
    vocabulary = json.loads((embedder / "tokenizer.json").read_text())["model"]["vocab"]
    (embedder / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (embedder / "tokenizer.json").unlink()
    expected = load(embedder).fingerprint_parts()
    for path in [*embedder.rglob("*.json"), embedder / "vocab.txt"]:
        path.write_text(path.read_text() + "\n", encoding, newline="\r\n")
    assert load(embedder).fingerprint_parts() == expected


def test_all_that_changes_a_result_changes_the_fingerprint(embedder):
    changes = [
        (POOLING, {"pooling_mode": "cls"}),
        (DENSE, {"activation_function": "torch.nn.ReLU"}),
        (MODEL, {"prompts": {"query": "q: "}}),
        (MODEL, {"default_prompt_name": "query"}),
        (POOLING, {"include_prompt": False}),
        (MODEL, {"truncate_dim": 3}),
        (TRANSFORMER, {"max_seq_length": 50}),
        (TOKENIZER, {"do_lower_case": False}),
        (TRANSFORMER, {"do_lower_case": True}),
        (TOKENIZER, {"model_input_names": ["input_ids"]}),
        ("config.json", {"hidden_act": "relu"}),
    ]
    seen = [load(embedder).fingerprint_parts()]
    assert load(embedder).fingerprint_parts() == seen[0]
    for filename, fields in changes:
        edit_json(embedder / filename, **fields)
        seen.append(load(embedder).fingerprint_parts())
    edit_weights(embedder / "2_Dense", lambda tensors: tensors["linear.bias"].neg_())
    seen.append(load(embedder).fingerprint_parts())
    shorter = LoadedModel(Settings(model=str(embedder), max_seq_len=40), RankGroup())
    seen.append(shorter.fingerprint_parts())
    assert len(set(map(str, seen))) == len(seen)


def test_only_the_files_that_are_needed_are_fetched(embedder, tmp_path, monkeypatch):
    needed = {path.relative_to(embedder).as_posix() for path in embedder.rglob("*.*")}
    (embedder / "onnx").mkdir()
    for name in "pytorch_model.bin", "2_Dense/pytorch_model.bin", "onnx/model.onnx", "vocab.txt":
        (embedder / name).write_text("a copy")
    with running_hub(tmp_path / "cache") as hub:
        hub.push(embedder)
        endpoint = hub.env["HF_ENDPOINT"]
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        open_checkpoint(NAME).download()
        [snapshot] = (tmp_path / "cache").glob("models--*/snapshots/*")
        assert {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.*")} == needed
        hub.requests.clear()
        load(NAME).fingerprint_parts()
        assert hub.requests == []
