"""Files from llama.cpp's own converter, llama-quantize and llama-gguf-split, for every family."""

import json
import random
import re
import shutil
import sys
from functools import partial

import gguf
import pytest
import tokenizers
import torch
import transformers
from torch.testing import assert_close

from benchmarks.peers.install import llama_cpp_source, model_folder
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.gguf.header import read_header
from nanoserve.worker.loading.tokenizer_files import TOKENIZER_FILES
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
from tests.support.expanded import distance
from tests.support.gguf_files import HEAD_SIZE, SIZES, TOKENIZER_CONFIG, add_a_merge
from tests.support.hub import NAME, running_hub
from tests.support.local import all_logits, run, text_assets
from tests.support.servers import post, request, serve
from tests.worker.test_families import FAMILIES, GEMMA, ORIGINAL, WINDOW, YARN
from tests.worker.test_gguf_tokenizer import CHAT, awkward_texts, chat_ids, convert

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=100)
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 10 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
MOE = FAMILIES["qwen3-moe"] | {"moe_intermediate_size": 256, "num_experts": 4}
LOCAL_EXPERTS = {"num_local_experts": 3, "intermediate_size": 256}
QWEN2_MOE = MOE | {"family": "qwen2_moe", "norm_topk_prob": False}
QWEN2_MOE |= {"shared_expert_intermediate_size": 512}
SHARED = {"shared_intermediate_size": 512}
GLM = {"num_hidden_layers": 2, "moe_intermediate_size": 256, "n_routed_experts": 8}
GLM_TOKENS = ["[gMASK]", "<|endoftext|>", "<|user|>", "<|observation|>"]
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
    "gemma2": (FAMILIES["gemma2"] | {"query_pre_attn_scalar": HEAD_SIZE}, "Q4_K_S"),
    "mixtral": (FAMILIES["mixtral"] | LOCAL_EXPERTS | {"sliding_window": None}, "Q4_K_M"),
    "granite": (FAMILIES["granite"], "Q5_0"),
    "granite-moe": (FAMILIES["granite-moe"] | LOCAL_EXPERTS, "Q3_K_M"),
    "granite-shared": (FAMILIES["granite-shared"] | LOCAL_EXPERTS | SHARED, "Q4_K_M"),
    "granite4": (FAMILIES["granite4"] | SHARED | {"num_experts_per_tok": 0}, "Q4_K_M"),
    "granite4-moe": (FAMILIES["granite4"] | LOCAL_EXPERTS | SHARED, "Q4_1"),
    "qwen2-moe": (QWEN2_MOE, "Q4_K_M"),
    "glm4-moe": (FAMILIES["glm4-moe"] | GLM | {"vocab_size": VOCAB_SIZE + 4}, "Q4_K_M"),
}
GRANITES = {
    "granite-3": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "granite-4": "ibm-granite/granite-4.0-350m",
}
# With these, an expert's gate and up differ in type, and so cannot be one matrix.
MIXED_EXPERTS = dict.fromkeys(("mixtral", "granite-shared"), "ffn_gate_exps=q5_k")


def shrink(weights, norm_offset):
    """Keeps activations near 1 in rows of 256, so that the softmax does not magnify rounding."""
    for name, weight in weights.items():
        if weight.ndim >= 2:
            weight /= 4
        elif "norm" in name:
            weight -= norm_offset


def make_it_like_glm(folder):
    """Adds the tokens that the converter looks for, and a layer for multi-token prediction."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(GLM_TOKENS)
    tokenizer.save(f"{folder}/tokenizer.json")

    def repeat_the_last_layer(weights):
        for name in [name for name in weights if ".layers.1." in name]:
            weights[name.replace(".layers.1.", ".layers.2.")] = weights[name].clone()
        weights["model.layers.2.eh_proj.weight"] = torch.ones(256, 512)

    edit_weights(folder, repeat_the_last_layer)
    edit_json(folder / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each tiny model as NAME/ and as NAME.gguf in float32, and with real.gguf.

    Each of GRANITES is there under the same two names, but without its weights.
    """
    root = tmp_path_factory.mktemp("converted")
    commands = [[str(model_folder(REAL_MODEL)), "--outfile", f"{root}/real.gguf"]]
    for name, (options, _) in MODELS.items():
        folder = save_checkpoint(root / name, **SIZES | options)
        edit_weights(root / name, partial(shrink, norm_offset=1 if "gemma" in name else 0))
        if name == "glm4-moe":
            make_it_like_glm(root / name)
        if (
            "granite4" in name
        ):  # transformers saves another name, which the converter does not know.
            edit_json(root / name / "config.json", layer_types=["attention"] * 2)
        add_a_merge(folder)
        edit_json(root / name / "tokenizer_config.json", **TOKENIZER_CONFIG)
        flags = ["--fuse-qkv"] if name.endswith("fused") else []
        commands.append([folder, "--outtype", "f32", "--outfile", f"{folder}.gguf", *flags])
    for name, model in GRANITES.items():
        files = open_checkpoint(model).files
        (root / name).mkdir()
        for filename in "config.json", "generation_config.json", *TOKENIZER_FILES:
            if path := files.find(filename):
                shutil.copyfile(path, root / name / filename)
        commands.append([f"{root}/{name}", "--vocab-only", "--outfile", f"{root}/{name}.gguf"])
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
    head_size = getattr(config, "head_dim", None) or HEAD_SIZE
    [family] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(family, config.num_hidden_layers + 1)

    def find(name, original_weights):
        if expert := re.fullmatch(r"model\.layers\.(\d+).*experts\.(\d+)\.(\w+).weight", name):
            layer, index, module = expert.groups()
            kind = {"w1": "gate", "w2": "down", "w3": "up"}.get(module, module.split("_")[0])
            return stored[f"blk.{layer}.ffn_{kind}_exps.weight"][int(index)]
        if granite := re.fullmatch(r"model\.layers\.(\d+)\.(\w+)\.(in|out)put_linear.weight", name):
            layer, module, side = granite.groups()
            shared_suffix = "_shexp" if config.num_local_experts else ""
            suffix = shared_suffix if module == "shared_mlp" else "_exps"
            kinds = ["gate", "up"] if side == "in" else ["down"]
            return torch.cat([stored[f"blk.{layer}.ffn_{x}{suffix}.weight"] for x in kinds], -2)
        stored_name = names.get_name(name, [".weight"])
        if stored_name not in stored:
            sizes = [len(original_weights[re.sub("[qkv]_proj", f"{x}_proj", name)]) for x in "qkv"]
            qkv = stored[re.sub("attn_[qkv]", "attn_qkv", stored_name)].split(sizes)
            return qkv["qkv".index(name.removesuffix("_proj.weight")[-1])]
        return stored[stored_name]

    def replace_matrices(weights):
        for name in [name for name, weight in weights.items() if weight.ndim >= 2]:
            matrix = find(name, weights).view_as(weights[name])
            is_interleaved = architecture.startswith(("llama", "granite"))
            if is_interleaved and name.endswith(("q_proj.weight", "k_proj.weight")):
                pairs = matrix.unflatten(0, (-1, head_size // 2, 2))
                matrix = pairs.transpose(1, 2).flatten(0, 2)
            weights[name] = matrix.clone()

    shutil.copytree(original, folder)
    edit_weights(folder, replace_matrices)
    return folder


def logits_of(path):
    return all_logits(path, TOKENS, {"uses_long_rope": "phi3" in path.name}, dtype="float32")


def test_every_built_in_family_is_converted(converted):
    configs = [open_checkpoint(f"{converted}/{name}.gguf").read_config() for name in MODELS]
    # The converter stores Mistral as Llama, and the others as their text models.
    others = re.compile("Mistral|ForConditionalGeneration")
    # test_gguf_hybrid_converter.py converts these.
    hybrids = re.compile("GptOss|Gemma4|Qwen3_5|Qwen3Next")
    expected = {
        name for name in families.FAMILIES if not (others.search(name) or hybrids.match(name))
    }
    assert {config["architectures"][0] for config in configs} == expected


@pytest.mark.parametrize("name", MODELS)
def test_a_float32_file_is_the_original_model(converted, name):
    expected = oracle_logits(oracle(converted / name), TOKENS)
    assert_close(logits_of(converted / f"{name}.gguf"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_and_split_file_matches_its_expanded_weights(converted, name, tmp_path):
    quantized = tmp_path / "quantized.gguf"
    flags = ["--tensor-type", MIXED_EXPERTS[name]] if name in MIXED_EXPERTS else []
    run("llama-quantize", *flags, converted / f"{name}.gguf", quantized, MODELS[name][1], 1)
    if flags:
        tensors = read_header(quantized).tensors
        assert (
            len({tensors[f"blk.1.ffn_{x}_exps.weight"].type for x in ("gate", "up", "down")}) == 3
        )
    run("llama-gguf-split", "--split-max-tensors", 9, quantized, tmp_path / name)
    ours = logits_of(max(tmp_path.glob(f"{name}-*.gguf")))
    expanded = expand(quantized, converted / name, tmp_path / "expanded")
    theirs = oracle_logits(oracle(expanded), TOKENS)
    original = oracle_logits(oracle(converted / name), TOKENS)
    # int8 activations must cost clearly less than the weights' own rounding did.
    assert distance(ours, theirs) < min(0.05, distance(original, theirs) / 2)


@pytest.mark.parametrize("name", GRANITES)
def test_granite_keeps_its_ids_its_chat_and_its_stop_token(converted, name):
    original = transformers.PreTrainedTokenizerFast.from_pretrained(converted / name)
    assets = convert(read_header(converted / f"{name}.gguf").metadata)
    tokenizer = Tokenizer(assets)
    for text in awkward_texts("<|start_of_role|>", "<|end_of_text|>", "<tool_call>"):
        assert tokenizer.encode(text) == original.encode(text)
    expected = original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert chat_ids(assets, tokenizer) == expected
    assert list(assets.eos_token_ids) == [original.eos_token_id]


def test_glm_stops_where_another_role_begins(converted):
    assets = text_assets(converted / "glm4-moe.gguf")
    stop_tokens = Tokenizer(assets).decode(assets.eos_token_ids)
    assert stop_tokens == "<|end|><|endoftext|><|user|><|observation|>"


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
