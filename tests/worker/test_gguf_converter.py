"""Files from llama.cpp's own converter, llama-quantize and llama-gguf-split, for every family."""

import json
import random
import re
import shutil
import sys
from functools import partial

import gguf
import pytest
import torch
import transformers
from torch.testing import assert_close

from benchmarks.peers.install import llama_cpp_source, model_folder
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models import families
from tests.support import llama_cpp_converter
from tests.support.checkpoints import (
    REAL_MODEL,
    VOCAB_SIZE,
    assert_greedy,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
    save_checkpoint,
)
from tests.support.gguf_files import HEAD_SIZE, SIZES, add_a_merge
from tests.support.hub import NAME, running_hub
from tests.support.local import all_logits, run
from tests.support.servers import post, request, serve
from tests.worker.test_families import FAMILIES, GEMMA, ORIGINAL, WINDOW, YARN

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=100)
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 10 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
# Without these, Phi-3's converter asks for a SentencePiece model, and Qwen's adds a token.
TOKENIZER_CONFIG = {
    "tokenizer_class": "GPT2Tokenizer",
    "unk_token": "<|end|>",
    "pad_token": "<|end|>",
}
MOE = FAMILIES["qwen3-moe"] | {"moe_intermediate_size": 256, "num_experts": 4}
# Each has its config, and the type that llama-quantize is asked for.
MODELS = {
    "llama3": (FAMILIES["llama3"] | {"tie_word_embeddings": True}, "Q4_K_M"),
    "llama-fused": ({"attention_bias": True, "mlp_bias": True}, "Q3_K_M"),
    "mistral": ({"family": "mistral", "sliding_window": None, "head_dim": 64}, "Q5_K_M"),
    "qwen2": ({"family": "qwen2", "rope_parameters": YARN | {"attn_factor": 0.88}}, "Q4_0"),
    "qwen3": ({"family": "qwen3", "rope_parameters": YARN | {"attention_factor": 1.1}}, "IQ4_XS"),
    "qwen3-moe": (MOE, "MXFP4_MOE"),
    "phi3": ({"family": "phi3", "rope_parameters": LONGROPE, **WINDOW, **ORIGINAL}, "Q5_1"),
    "gemma3": (
        {
            **GEMMA,
            "family": "gemma3_text",
            "num_hidden_layers": 6,
            "layer_types": None,
            "query_pre_attn_scalar": HEAD_SIZE,
        },
        "Q6_K",
    ),
}


def shrink(weights, norm_offset):
    """Keeps activations near 1 in rows of 256, so that the softmax does not magnify rounding."""
    for name, weight in weights.items():
        if weight.ndim == 2:
            weight /= 4
        elif "norm" in name:
            weight -= norm_offset


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each tiny model as NAME/ and as NAME.gguf in float32, and with real.gguf."""
    root = tmp_path_factory.mktemp("converted")
    commands = [[str(model_folder(REAL_MODEL)), "--outfile", f"{root}/real.gguf"]]
    for name, (options, _) in MODELS.items():
        folder = save_checkpoint(root / name, **SIZES | options)
        edit_weights(root / name, partial(shrink, norm_offset=1 if name == "gemma3" else 0))
        add_a_merge(folder)
        edit_json(root / name / "tokenizer_config.json", **TOKENIZER_CONFIG)
        flags = ["--fuse-qkv"] if name.endswith("fused") else []
        commands.append([folder, "--outtype", "f32", "--outfile", f"{folder}.gguf", *flags])
    source = llama_cpp_source() / "tree"
    run(sys.executable, llama_cpp_converter.__file__, source, json.dumps(commands))
    return root


def expand(path, original, folder):
    """Copies the checkpoint `original`, and gives its matrices the values that the file has."""
    reader = gguf.GGUFReader(path)
    stored = {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type))
        for each in reader.tensors
    }
    config = transformers.AutoConfig.from_pretrained(original)
    architecture = reader.fields["general.architecture"].contents()
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )

    def find(name, original_weights):
        if expert := re.fullmatch(r"model\.layers\.(\d+).*experts\.(\d+)\.(\w+)_proj.weight", name):
            layer, index, kind = expert.groups()
            return stored[f"blk.{layer}.ffn_{kind}_exps.weight"][int(index)]
        stored_name = names.get_name(name, [".weight"])
        if stored_name not in stored:
            sizes = [len(original_weights[re.sub("[qkv]_proj", f"{x}_proj", name)]) for x in "qkv"]
            qkv = stored[re.sub("attn_[qkv]", "attn_qkv", stored_name)].split(sizes)
            return qkv["qkv".index(name.removesuffix("_proj.weight")[-1])]
        return stored[stored_name]

    def replace_matrices(weights):
        for name in [name for name, weight in weights.items() if weight.ndim == 2]:
            matrix = find(name, weights)
            if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                pairs = matrix.unflatten(0, (-1, config.head_dim // 2, 2))
                matrix = pairs.transpose(1, 2).flatten(0, 2)
            weights[name] = matrix.clone()

    shutil.copytree(original, folder)
    edit_weights(folder, replace_matrices)
    return folder


def logits_of(path):
    return all_logits(path, TOKENS, {"uses_long_rope": "phi3" in path.name}, dtype="float32")


def test_every_built_in_family_is_converted(converted):
    configs = [open_checkpoint(f"{converted}/{name}.gguf").read_config() for name in MODELS]
    # The converter stores these two as Llama and as Gemma 3 without its vision tower.
    stored_as_others = {"MistralForCausalLM", "Gemma3ForConditionalGeneration"}
    found = {config["architectures"][0] for config in configs}
    assert found == families.FAMILIES.keys() - stored_as_others


@pytest.mark.parametrize("name", MODELS)
def test_a_float32_file_is_the_original_model(converted, name):
    expected = oracle_logits(oracle(converted / name), TOKENS)
    assert_close(logits_of(converted / f"{name}.gguf"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_and_split_file_matches_its_expanded_weights(converted, name, tmp_path):
    quantized = tmp_path / "quantized.gguf"
    run("llama-quantize", converted / f"{name}.gguf", quantized, MODELS[name][1], 1)
    run("llama-gguf-split", "--split-max-tensors", 9, quantized, tmp_path / name)
    ours = logits_of(max(tmp_path.glob(f"{name}-*.gguf")))
    expanded = expand(quantized, converted / name, tmp_path / "expanded")
    theirs = oracle_logits(oracle(expanded), TOKENS)
    original = oracle_logits(oracle(converted / name), TOKENS)

    def distance(logits):
        """The median passes over the few tokens that rounding sends to another expert."""
        return (logits.log_softmax(1) - theirs.log_softmax(1)).abs().mean(1).median()

    # int8 activations must cost clearly less than the weights' own rounding did.
    assert distance(ours) < min(0.05, distance(original) / 2)


def test_real_weights_through_a_server_by_their_hub_name(converted, tmp_path):
    quantized = tmp_path / "repository/smol-Q4_K_M.gguf"
    quantized.parent.mkdir()
    run("llama-quantize", converted / "real.gguf", quantized, "Q4_K_M")
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = "The river rose through the night, and by morning"
    with running_hub(tmp_path / "cache") as hub:
        hub.push(quantized.parent)
        with serve(f"{NAME}:Q4_K_M", env=hub.env) as server:
            body = {"model": f"{NAME}:Q4_K_M", "messages": messages, "temperature": 0}
            chat = json.loads(post(server, "/v1/chat/completions", body).text)
            call = server.stub.GenerateStream(request(prompt, max_tokens=32, temperature=0))
            token_ids = [token for message in call for token in message.delta.token_ids]

    [choice] = chat["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    templated = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert chat["usage"]["prompt_tokens"] == len(templated["input_ids"])
    expanded = expand(quantized, model_folder(REAL_MODEL), tmp_path / "expanded")
    assert_greedy(oracle(expanded), tokenizer.encode(prompt), token_ids, tolerance=0.3)
