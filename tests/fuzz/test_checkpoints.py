"""Loads damaged checkpoints and adapters in an `LLM`, and runs those that it accepts."""

import json
import math
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants as hub_constants
from safetensors.torch import save_file

from nanoserve import LLM
from tests.fuzz.damaged_files import damage_file, damage_gguf_metadata, damage_gguf_tensor
from tests.fuzz.mutations import JsonMutator, damage_bytes
from tests.fuzz.properties import check_cases, counts
from tests.support import sentencepiece_models
from tests.support.adapters import save_adapter
from tests.support.checkpoints import VOCAB_SIZE, edit_json, save_checkpoint
from tests.support.gguf_files import TinyGguf, write_gguf
from tests.support.hybrid_families import HYBRIDS, save_hybrid
from tests.support.hybrid_gguf_files import ARCHITECTURES, TinyHybridGguf, save_wide_hybrid
from tests.support.int8 import run_quantize
from tests.support.local import greedy
from tests.support.pooling_models import save_encoder, save_pooling_decoder, write_modules
from tests.support.quantizers import write_compressed, write_mxfp4
from tests.support.tools import QUESTION
from tests.worker.test_families import FAMILIES
from tests.worker.test_quantized_safetensors import EXPERTS, FORMATS, SIZES

SMALL = {"max_num_seqs": 2, "num_kvcache_blocks": 32, "max_num_batched_tokens": 256}
SMALL |= {"num_threads": 1, "model_impl": "native"}
GENERATION = {"temperature": 0.6, "top_p": 0.9, "top_k": 5, "do_sample": True, "max_new_tokens": 9}
GENERATION |= {"repetition_penalty": 1.1, "suppress_tokens": [3], "bad_words_ids": [[4]]}
TOKENIZER_OPTIONS = {"add_bos_token": True, "additional_special_tokens": ["<|start|>"]}
TOKENIZER_OPTIONS |= {"added_tokens_decoder": {"257": {"content": "<|end|>", "special": True}}}
TOKENIZER_OPTIONS |= {"chat_template": [{"name": "default", "template": "{{ messages }}"}]}
# Keys that the small GGUF files lack. Those with a dot in front go after the architecture's name.
GGUF_KEYS = {".rope.freq_base": 500.0, ".rope.dimension_count": 32, ".rope.scaling.type": "yarn"}
GGUF_KEYS |= {".rope.scaling.factor": 2.0, ".attention.sliding_window": 16, ".vocab_size": 259}
GGUF_KEYS |= {".attention.key_length": 32, "general.name": "a", "general.file_type": 1}
GGUF_KEYS |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 5, "split.count": 1}
GGUF_KEYS |= {"tokenizer.ggml.eot_token_id": 256, "tokenizer.ggml.unknown_token_id": 0}
GGUF_KEYS |= {"tokenizer.ggml.add_eos_token": True, "tokenizer.ggml.add_space_prefix": True}
GGUF_KEYS |= {"tokenizer.chat_templates": ["a"], "tokenizer.ggml.padding_token_id": 0}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A damaged name in a file must not start a download."""
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)


def use_model(path):
    with closing(LLM(path, **SMALL)) as llm:
        info = llm.model_info()
        if info.task == "embed":
            values = llm.embed(["the cat", "a"], use_tqdm=False)[0]
        elif info.task == "rerank":
            values = [each.score for each in llm.rerank("a", ["the cat"], use_tqdm=False)]
        else:
            if info.has_chat_template:
                llm.chat(QUESTION, greedy(1), use_tqdm=False)
            [answer] = llm.generate("hé ab", greedy(2, logprobs=0), use_tqdm=False)
            values = [each.logprob for each in answer.logprobs]
    assert all(map(math.isfinite, values)), "the answer is not finite"


def check_folders(name, num_cases, folders, patterns, use=use_model):
    """Each case damages one file of one folder. A pattern that is repeated is picked more often."""
    examples = [json.loads(path.read_text()) for each in folders for path in each.rglob("*.json")]
    mutate_json = JsonMutator(examples)
    for folder in folders:
        use(folder)

    def attempt(rng, notes):
        folder = rng.choice(folders)
        notes.append(folder.name)
        matches = [found for pattern in patterns if (found := sorted(folder.glob(pattern)))]
        path = rng.choice(rng.choice(matches))
        original = path.read_bytes()
        try:
            damage_file(rng, path, mutate_json, notes)
            use(folder)
        finally:
            path.unlink(missing_ok=True)
            path.write_bytes(original)

    check_cases(name, num_cases, attempt)


def is_sweep(num_cases):
    """Writing a checkpoint costs more than many cases, so only a sweep has every kind."""
    return num_cases > 100


@counts(12, 1200)
def test_configs_and_float_weights(tmp_path, num_cases):
    save_checkpoint(tmp_path / "shards", shard_size="100KB", dtype=torch.bfloat16)
    if is_sweep(num_cases):
        for name, options in FAMILIES.items():
            save_checkpoint(tmp_path / name, **options)
        for name in HYBRIDS:
            save_hybrid(tmp_path / name, name)
        save_hybrid(tmp_path / "towers", "qwen3.5", with_towers=True)
    patterns = "config.json", "config.json", "config.json", "*.safetensors"
    check_folders("configs", num_cases, sorted(tmp_path.iterdir()), patterns)


@counts(12, 200)
def test_shards_and_their_index(tmp_path, num_cases):
    save_checkpoint(tmp_path, shard_size="100KB")
    check_folders("shards", num_cases, [tmp_path], ["*.index.json", "*.safetensors"])


@counts(12, 600, marks=pytest.mark.slow)
def test_text_files(model_copy, tmp_path, num_cases):
    edit_json(model_copy / "generation_config.json", **GENERATION)
    edit_json(model_copy / "special_tokens_map.json", eos_token={"content": "<|end|>"})
    if is_sweep(num_cases):
        older = shutil.copytree(model_copy, tmp_path / "older")
        (older / "chat_template.jinja").unlink()
        edit_json(older / "tokenizer_config.json", **TOKENIZER_OPTIONS)
        pieces = tmp_path / "pieces"
        save_checkpoint(pieces, vocab_size=500)
        (pieces / "tokenizer.json").unlink()
        (pieces / "tokenizer.model").write_bytes(sentencepiece_models.train())
        (pieces / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    patterns = "token*", "token*", "generation_config.json", "special*", "*.jinja"
    check_folders("text", num_cases, sorted(tmp_path.iterdir()), patterns)


@counts(12, 1200, marks=pytest.mark.slow)
def test_quantized_weights(tmp_path, num_cases):
    formats = {name: FORMATS[name] for name in ("AWQ", "GPTQ with act-order")}
    if is_sweep(num_cases):
        formats = FORMATS | {
            "int8": (partial(write_compressed, groups={"W8A8": ["Linear"]}), "llama")
        }
        write_mxfp4(save_wide_hybrid(tmp_path / "gpt-oss", "gpt-oss"))
        save_checkpoint(tmp_path / "float", **SIZES)
        few_tokens = "--calibration-tokens", 40, "--evaluation-tokens", 40
        run_quantize(
            tmp_path / "float", "-o", tmp_path / "ours", "--calibration", __file__, *few_tokens
        )
        shutil.rmtree(tmp_path / "float")
    for name, (write, family) in formats.items():
        save_checkpoint(tmp_path / name, family, **SIZES, **EXPERTS if "moe" in family else {})
        write(tmp_path / name)
    patterns = "config.json", "config.json", "*.safetensors", "*.safetensors", "*quant*.json"
    check_folders("quantized", num_cases, sorted(tmp_path.iterdir()), patterns)


@counts(12, 800)
def test_pooling_files(tmp_path, num_cases):
    embedder = Path(save_encoder(tmp_path / "embedder"))
    pooling = {
        "word_embedding_dimension": 48,
        "pooling_mode_cls_token": True,
        "include_prompt": True,
    }
    dense = {"in_features": 48, "out_features": 5, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    write_modules(embedder, Pooling=pooling, Dense=dense, Normalize=None)
    tensors = {"linear.weight": torch.ones(5, 48), "linear.bias": torch.ones(5)}
    save_file(tensors, embedder / "2_Dense/model.safetensors")
    edit_json(embedder / "sentence_bert_config.json", max_seq_length=64, do_lower_case=False)
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    edit_json(embedder / "config_sentence_transformers.json", **prompts)
    if is_sweep(num_cases):
        for family in "mpnet", "roberta", "xlm-roberta":
            save_encoder(tmp_path / family, family)
        save_encoder(tmp_path / "reranker", head="ForSequenceClassification")
        save_pooling_decoder(tmp_path / "decoder")
        save_pooling_decoder(tmp_path / "decoder reranker", head="ForSequenceClassification")
    patterns = "config.json", "*sentence*", "modules.json", "*/*.*", "token*", "*.safetensors"
    check_folders("pooling", num_cases, sorted(tmp_path.iterdir()), patterns)


@counts(30, 800)
def test_adapters(tiny_model, tmp_path, num_cases):
    """One engine meets all the cases, so a bad adapter must also leave it unharmed."""
    patterns = {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {"up_proj": 3}, "use_rslora": True}
    folders = [save_adapter(tmp_path / "patterns", tiny_model, **patterns)]
    if is_sweep(num_cases):
        tables = "embed_tokens", "lm_head", "v_proj"
        with pytest.warns(UserWarning, match="save_embedding_layers"):
            folders.append(save_adapter(tmp_path / "tables", tiny_model, target_modules=tables))
    with closing(LLM(tiny_model, lora_dir=tmp_path, max_loras=1, **SMALL)) as llm:

        def generate(folder):
            return llm.generate("hé", greedy(2), use_tqdm=False, model=folder.name)[0].token_ids

        before = [generate(folder) for folder in folders]
        check_folders("adapters", num_cases, folders, ["*.json", "*.safetensors"], generate)
        assert [generate(folder) for folder in folders] == before


def gguf_contents(tmp_path, is_every_kind):
    """Returns each file's architecture, metadata and tensors."""
    llama = TinyGguf(tmp_path / "llama")
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁"]
    vocabulary = {"tokens": pieces, "token_type": [2, *[6] * 256, 1, 1], "eos_token_id": 0}
    contents = [("llama", llama.metadata, llama.tensors)]
    for changes in {"model": "llama", "scores": [0.0] * VOCAB_SIZE}, {"model": "gemma4"}:
        changes |= vocabulary | {"merges": ["▁ ▁"], "bos_token_id": 0, "pre": "default"}
        keys = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
        contents.append(("llama", llama.metadata | keys, llama.tensors))
    if is_every_kind:
        contents *= 2
        for name in ARCHITECTURES:
            hybrid = TinyHybridGguf(tmp_path / name, name)
            contents.append((hybrid.architecture, hybrid.metadata(), hybrid.tensors))
    return contents


@counts(15, 1200, marks=pytest.mark.slow)
def test_gguf_files(tmp_path, num_cases):
    contents = gguf_contents(tmp_path, is_sweep(num_cases))
    path = tmp_path / "model.gguf"
    for content in contents:
        use_model(write_gguf(path, *content))

    def attempt(rng, notes):
        architecture, metadata, tensors = rng.choice(contents)
        metadata, tensors = dict(metadata), dict(tensors)
        notes += [architecture, metadata["tokenizer.ggml.model"]]
        part = rng.choice(["metadata", "metadata", "metadata", "tensor", "bytes"])
        if part == "metadata":
            further = {architecture * key.startswith(".") + key: v for key, v in GGUF_KEYS.items()}
            damage_gguf_metadata(rng, metadata, further, notes)
        elif part == "tensor":
            damage_gguf_tensor(rng, tensors, notes)
        path.unlink()
        write_gguf(path, architecture, metadata, tensors)
        if part == "bytes":
            header_size = path.stat().st_size - sum(data.nbytes for data, _ in tensors.values())
            path.write_bytes(damage_bytes(rng, path.read_bytes(), header_size))
        use_model(path)

    check_cases("gguf", num_cases, attempt)
