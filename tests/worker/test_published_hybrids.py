"""The safetensors, stop ids and adapters of gpt-oss, Gemma 4 and Qwen3.5, as they are uploaded."""

import json
import random
import shutil
from functools import partial

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanoserve import LLM
from nanoserve.kernels.quantized import dequantize
from nanoserve.worker.loading.formats import open_checkpoint
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    END,
    START,
    VOCAB_SIZE,
    assert_answers_match,
    assert_greedy,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
)
from tests.support.expanded import distance, logits_with_expanded_weights
from tests.support.hybrid_gguf_files import TinyHybridGguf, save_wide_hybrid
from tests.support.local import all_logits, greedy, text_pipeline
from tests.support.quantizers import (
    write_awq,
    write_compressed_experts,
    write_fp8,
    write_gptq,
    write_modelopt,
    write_mxfp4,
    write_stacked_fp8,
)
from tests.worker.test_gguf import load, refusal
from tests.worker.test_quantized_safetensors import open_weights

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=50)
GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"
DOWN = "model.layers.1.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """Returns gpt-oss as OpenAI stores it, its experts' values, and a float copy with those."""
    root = tmp_path_factory.mktemp("gpt-oss")
    expanded = save_wide_hybrid(root / "expanded", "gpt-oss")
    folder = shutil.copytree(expanded, root / "mxfp4")
    values = write_mxfp4(folder)
    edit_weights(expanded, lambda tensors: tensors.update(values))
    return folder, values, expanded


def test_every_shard_of_mxfp4_has_the_values_that_transformers_gives(mxfp4):
    folder, values, expanded = mxfp4
    weights = open_weights(folder)
    assert weights.stored_shapes() == open_weights(expanded).stored_shapes()
    shards = [(GATE_UP, range(start, 512, 2), range(256)) for start in (0, 1, 257)]
    shards += [(DOWN, range(256), range(start, 256)) for start in (0, 128, 80, 86)]
    for name, rows, columns in shards:
        shape = tuple(values[name].mT.shape)
        ours = weights.read_stacked_matrix(name, shape, 3, rows, columns, transposed=True)
        assert ours.bits == 4
        assert torch.equal(dequantize(ours), values[name][3].T[rows][:, columns])


def test_mxfp4_stays_packed_and_gives_the_logits_of_transformers(mxfp4):
    folder, _, expanded = mxfp4
    assert open_checkpoint(str(folder)).read_quantization() == "mxfp4"
    file_size = (folder / "model.safetensors").stat().st_size
    assert load(folder).parts.packed_bytes == pytest.approx(file_size, rel=0.05)
    assert distance(all_logits(folder, TOKENS), oracle_logits(oracle(expanded), TOKENS)) < 0.02


@pytest.mark.slow
def test_two_ranks_share_mxfp4_experts(mxfp4):
    folder, _, expanded = mxfp4
    with LLM(folder, tensor_parallel_size=2, max_seq_len=64) as llm:
        [answer] = llm.generate(TOKENS[:30], greedy(8))
    assert_greedy(oracle(expanded), TOKENS[:30], answer.token_ids, tolerance=0.1)


def store_as_fp8(tensors):
    del tensors[f"{DOWN}_blocks"], tensors[f"{DOWN}_scales"]
    tensors[DOWN] = torch.zeros(5, 256, 256, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), f"tensor {DOWN}_scales is missing"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), f"tensor {DOWN} is missing"),
        (lambda tensors: tensors[f"{DOWN}_scales"][4].fill_(255), "a value that is not finite"),
        (
            lambda tensors: tensors[f"{DOWN}_blocks"].resize_(5, 256, 4, 16),
            "implies [5, 256, 8, 16]",
        ),
        (store_as_fp8, "is F8_E4M3; this family's stacked experts must be floats, or in mxfp4"),
    ],
)
def test_experts_that_cannot_be_read_are_named(mxfp4, damage, message, tmp_path):
    folder = shutil.copytree(mxfp4[0], tmp_path / "model")
    edit_weights(folder, damage)
    assert message in refusal(folder)


def test_mxfp4_needs_the_native_decoder(mxfp4):
    assert "which only the native decoder reads" in refusal(mxfp4[0], model_impl="transformers")


def separate_the_experts(tensors, module="experts"):
    """Most quantizers take only linear layers, so they give each expert three of those."""
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix("experts.gate_up_proj")
        gates, ups = tensors.pop(name).chunk(2, dim=1)
        stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{prefix}experts.down_proj")}
        for kind, stack in stacks.items():
            for index, matrix in enumerate(stack):
                tensors[f"{prefix}{module}.{index}.{kind}_proj.weight"] = matrix.clone()


def stack_the_experts(tensors):
    for name in [name for name in tensors if name.endswith("experts.0.gate_proj.weight")]:
        prefix = name.removesuffix("0.gate_proj.weight")
        gates, ups, downs = (
            torch.stack([tensors.pop(f"{prefix}{i}.{kind}_proj.weight") for i in range(5)])
            for kind in ("gate", "up", "down")
        )
        stacks = prefix.replace(".moe.", ".")
        tensors[f"{stacks}gate_up_proj"] = torch.cat([gates, ups], dim=1)
        tensors[f"{stacks}down_proj"] = downs


def write_stacked_w4a16(folder):
    """As in uploads of Gemma 4, where the tensors are gate_up_proj_packed and the like."""

    def rename(old, new):
        def change(tensors):
            for name in [name for name in tensors if ".experts." in name]:
                tensors[name.replace(old, new)] = tensors.pop(name)

        return change

    edit_weights(folder, rename("_proj", "_proj.weight"))
    values = write_compressed_experts(folder, "W4A16", r"experts\.\w+_proj")
    edit_weights(folder, rename(".weight", ""))
    return {name.removesuffix(".weight"): value for name, value in values.items()}


PROJECTIONS = r"language_model\.layers.*(_proj|in_proj_qkv|in_proj_z)"
MOVED = partial(separate_the_experts, module="moe.experts")
# Each has a checkpoint, a change to the layout of its experts, and a writer.
UPLOADS = {
    "Qwen's FP8": ("qwen3.5-moe", separate_the_experts, partial(write_fp8, modules=PROJECTIONS)),
    "Qwen's GPTQ": ("qwen3.5-moe", separate_the_experts, partial(write_gptq, modules=PROJECTIONS)),
    "Qwen in AWQ": ("qwen3.5", None, partial(write_awq, modules=PROJECTIONS)),
    "Qwen in stacked FP8": ("qwen3.5-moe", stack_the_experts, write_stacked_fp8),
    "Gemma in stacked W4A16": ("gemma4-moe", None, write_stacked_w4a16),
    "Gemma in NVFP4": ("gemma4-moe", MOVED, partial(write_modelopt, modules=r"\d\.\w+_proj")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UPLOADS)
def test_a_quantized_multimodal_upload_is_its_expanded_model(name, tmp_path):
    checkpoint, lay_out, write = UPLOADS[name]
    folder = save_wide_hybrid(tmp_path / "quantized", checkpoint, with_towers=True)
    if lay_out:
        edit_weights(folder, lay_out)
    expanded = shutil.copytree(folder, tmp_path / "expanded")
    values = write(folder)
    assert len(values) >= 6
    edit_weights(expanded, lambda t: t.update({k: v.contiguous() for k, v in values.items()}))
    edit_weights(expanded, stack_the_experts)
    expected = oracle_logits(oracle(expanded), TOKENS)
    tolerance = 0.03 if "NVFP4" in name else 1e-3  # The library rounds its values to bfloat16.
    assert_close(logits_with_expanded_weights(folder, TOKENS), expected, rtol=0, atol=tolerance)
    assert load(folder).parts.packed_bytes < 0.8 * load(expanded).parts.packed_bytes


def test_a_quantization_config_may_be_in_the_text_config(tmp_path):
    folder = save_wide_hybrid(tmp_path, "qwen3.5", with_towers=True)
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    text_config["quantization_config"] = {"quant_method": "gptq", "bits": 4}
    edit_json(folder / "config.json", text_config=text_config)
    assert open_checkpoint(str(folder)).read_quantization() == "int4"


def test_stop_ids_are_found_without_a_generation_config(tmp_path):
    """Qwen3.5 has one in its text_config, and another only as its tokenizer's EOS."""
    folder = save_wide_hybrid(tmp_path, "qwen3.5", with_towers=True)
    (folder / "generation_config.json").unlink()
    text_config = json.loads((folder / "config.json").read_text())["text_config"]
    text_config |= {"eos_token_id": START, "vocab_size": VOCAB_SIZE + 5}
    edit_json(folder / "config.json", remove=["eos_token_id"], text_config=text_config)
    assert text_pipeline(folder).generation_config.eos_token_ids == [START, END]

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.add_special_tokens(["<turn|>", "<|turn>", "<|call|>"])
    tokenizer.add_tokens(["<|return|>"])  # It is not a control token here.
    tokenizer.save(f"{folder}/tokenizer.json")
    assert text_pipeline(folder).generation_config.eos_token_ids == [START, END, 259, 261]


@pytest.mark.parametrize("name", ["gemma4-shared", "qwen3.5"])
def test_an_adapter_for_the_multimodal_model_fits_the_gguf_file(name, tmp_path):
    tiny = TinyHybridGguf(tmp_path / "model", name)
    adapter = save_adapter(tmp_path / "adapters/a", tiny.folder, lora_alpha=1)
    truth = adapted_oracle(tiny.folder, adapter)

    path = adapter / "adapter_model.safetensors"
    stored = load_file(path)
    root = "base_model.model.model"
    tensors = {key.replace(root, f"{root}.language_model"): stored[key].clone() for key in stored}
    # Before transformers dropped them, Gemma's layers that share a cache had keys and values too.
    is_gemma = name.startswith("gemma")
    unused = "language_model.layers.4.self_attn.k_proj" if is_gemma else "visual.blocks.0.attn.qkv"
    tensors[f"{root}.{unused}.lora_A.weight"] = torch.ones(4, 256)
    tensors[f"{root}.{unused}.lora_B.weight"] = torch.ones(128, 4)
    save_file(tensors, path)

    model = tiny.save(tmp_path / "m.gguf")
    with LLM(model, lora_dir=adapter.parent, max_seq_len=64) as llm:
        answers = llm.generate([TOKENS[:30]], greedy(6, logprobs=1), model="a")
    assert_answers_match(truth, [TOKENS[:30]], answers)
