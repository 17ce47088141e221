"""gpt-oss, Gemma 4, Qwen3.5 and Qwen3-Next, from llama.cpp's own converter and llama-quantize."""

import json
import random
import shutil
import sys

import gguf
import pytest
import torch
import transformers
from torch.testing import assert_close

from benchmarks.peers.install import llama_cpp_source
from nanoserve import LLM
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.gguf.header import read_header
from tests.support import llama_cpp_converter
from tests.support.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
)
from tests.support.expanded import distance, logits_with_expanded_weights
from tests.support.gguf_files import TOKENIZER_CONFIG, add_a_merge
from tests.support.hybrid_gguf_files import save_wide_hybrid
from tests.support.local import all_logits, greedy, run
from tests.support.quantizers import write_mxfp4
from tests.worker.test_gguf_tokenizer import CHAT, awkward_texts, chat_ids, convert

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=100)
FUSED = "--fuse-qkv", "--fuse-gate-up-exps"
# Each has its checkpoint, the converter's flags, and the type that llama-quantize is asked for.
MODELS = {
    "gpt-oss": ("gpt-oss", [], "MXFP4_MOE"),
    "gpt-oss-fused": ("gpt-oss", ["--fuse-qkv"], "Q4_K_M"),
    "gemma4-shared": ("gemma4-shared", [], "Q4_K_M"),
    "gemma4-shared-fused": ("gemma4-shared", FUSED, "Q5_0"),
    "gemma4-moe": ("gemma4-moe", [], "Q4_K_M"),
    "gemma4-unified": ("gemma4-unified", [], "Q4_0"),
    "qwen3.5": ("qwen3.5", [], "Q4_K_M"),
    "qwen3.5-moe": ("qwen3.5-moe", ["--no-mtp"], "Q3_K_M"),
    "qwen3.5-moe-fused": ("qwen3.5-moe", FUSED, "IQ4_XS"),
    "qwen3-next": ("qwen3-next", [], "Q4_K_M"),
}


def add_a_prediction_layer(tensors):
    """Qwen's checkpoints have one more layer with attention, for multi-token prediction."""
    for name in [name for name in tensors if "model.layers.2." in name]:
        tensors["mtp.layers.0." + name.partition(".layers.2.")[2]] = tensors[name].clone()
    tensors["mtp.fc.weight"] = torch.ones(256, 512)
    if any(".experts." in name for name in tensors):
        tensors.pop("mtp.layers.0.mlp.up_proj.weight")


def give_the_shared_layers_keys(tensors):
    """Nothing uses these tensors, but the converter needs them to have their true shapes."""
    for layer, source in (3, 1), (4, 2):
        for module in "k_proj", "v_proj", "k_norm":
            name = f"model.language_model.layers.{{}}.self_attn.{module}.weight"
            tensors[name.format(layer)] = -tensors[name.format(source)]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each checkpoint as NAME/, and with each of MODELS as NAME.gguf in float32.

    mxfp4.gguf is from gpt-oss as OpenAI stores it, and mxfp4-expanded/ has the same values.
    """
    root = tmp_path_factory.mktemp("converted")
    for name in {checkpoint for checkpoint, _, _ in MODELS.values()}:
        save_wide_hybrid(root / name, name, with_towers=True)
        if name.startswith("qwen"):
            edit_weights(root / name, add_a_prediction_layer)
        if name == "gemma4-shared":
            edit_weights(root / name, give_the_shared_layers_keys)
        add_a_merge(root / name)
        edit_json(root / name / "tokenizer_config.json", **TOKENIZER_CONFIG)
    values = write_mxfp4(shutil.copytree(root / "gpt-oss", root / "mxfp4"))
    expanded = shutil.copytree(root / "gpt-oss", root / "mxfp4-expanded")
    edit_weights(expanded, lambda tensors: tensors.update(values))

    commands = [
        [f"{root}/{checkpoint}", "--outtype", "f32", "--outfile", f"{root}/{name}.gguf", *flags]
        for name, (checkpoint, flags, _) in (MODELS | {"mxfp4": ("mxfp4", [], None)}).items()
    ]
    source = llama_cpp_source() / "tree"
    run(sys.executable, llama_cpp_converter.__file__, source, json.dumps(commands))
    return root


def logits_of(path):
    return all_logits(path, TOKENS, dtype="float32")


def quantize_and_expand(converted, name, folder):
    """Returns a quantized file, and llama.cpp's own expansion of it to float32."""
    quantized, expanded = folder / "quantized.gguf", folder / "expanded.gguf"
    run("llama-quantize", converted / f"{name}.gguf", quantized, MODELS[name][2], 1)
    run("llama-quantize", "--allow-requantize", quantized, expanded, "F32", 1)
    types = {tensor.type for tensor in read_header(expanded).tensors.values()}
    assert types == {gguf.GGMLQuantizationType.F32}
    return quantized, expanded


@pytest.mark.parametrize("name", MODELS)
def test_a_float32_file_is_the_original_model(converted, name):
    expected = oracle_logits(oracle(converted / MODELS[name][0]), TOKENS)
    assert_close(logits_of(converted / f"{name}.gguf"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_file_matches_its_expansion_by_llama_cpp(converted, name, tmp_path):
    quantized, expanded = quantize_and_expand(converted, name, tmp_path)
    exact = logits_of(expanded)
    assert_close(logits_with_expanded_weights(quantized, TOKENS), exact, rtol=0, atol=1e-3)
    # int8 activations must cost clearly less than the weights' own rounding did.
    cost_of_weights = distance(logits_of(converted / f"{name}.gguf"), exact)
    assert distance(logits_of(quantized), exact) < cost_of_weights / 2


def test_mxfp4_experts_are_the_same_in_safetensors_and_in_gguf(converted):
    ours = logits_of(converted / "mxfp4.gguf")
    assert_close(ours, logits_of(converted / "mxfp4"), rtol=0, atol=1e-4)
    assert distance(ours, oracle_logits(oracle(converted / "mxfp4-expanded"), TOKENS)) < 0.02


def test_two_ranks_share_quantized_value_heads(converted, tmp_path):
    """Each rank's inputs of out_proj are spread over all the blocks of a row."""
    quantized, expanded = quantize_and_expand(converted, "qwen3.5", tmp_path)
    with LLM(quantized, tensor_parallel_size=2, dtype="float32", max_seq_len=64) as llm:
        [answer] = llm.generate(TOKENS[:40], greedy(8, logprobs=1))
    logprobs = all_logits(expanded, TOKENS[:40] + answer.token_ids)[39:-1].log_softmax(1)
    ours = torch.tensor([each.logprob for each in answer.logprobs])
    assert_close(ours, logprobs[range(8), answer.token_ids], rtol=0, atol=0.15)


def test_gemma_4_keeps_its_real_ids_its_chat_and_its_stop_tokens():
    """llama.cpp keeps the vocabulary, with texts and the ids that Google's tokenizer gave them."""
    path = llama_cpp_source() / "tree/models/ggml-vocab-gemma-4.gguf"
    metadata = read_header(path).metadata
    assets = convert(metadata)
    tokenizer = Tokenizer(assets)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        assert tokenizer.encode(text) == [2, *map(int, line.split())]
    assert list(assets.eos_token_ids) == [1, 50, 106]  # as in Google's generation_config.json

    tokens = metadata["tokenizer.ggml.tokens"]
    types = metadata["tokenizer.ggml.token_type"]
    added_types = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
    special = [token for token, kind in zip(tokens, types, strict=True) if kind in added_types]
    original = transformers.GemmaTokenizer(
        vocab={token: token_id for token_id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]],
        extra_special_tokens=special,
        chat_template=metadata["tokenizer.chat_template"],
    )
    assert sorted(tokenizer.control_ids) == sorted(special)
    for text in awkward_texts("<|turn>", "<channel|>", '<|"|>', "<table>", "</s>"):
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        assert token_ids == original.encode(text, add_special_tokens=False)
        assert tokenizer.decode(token_ids) == text
    expected = original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert chat_ids(assets, tokenizer) == expected
