"""Checkpoints in AWQ, GPTQ, FP8, FP4 and compressed-tensors: their values, and their faults."""

import random
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.quantized import dequantize
from nanoserve.worker.device import devices
from nanoserve.worker.loading.formats import open_checkpoint
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    copy_checkpoint,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
    save_checkpoint,
)
from tests.support.int8 import ROUNDING, relative_error, run_quantize
from tests.support.local import all_logits, greedy, make_drafts_free
from tests.support.quantizers import (
    edit_quantization,
    write_awq,
    write_compressed,
    write_compressed_with_act_order,
    write_fp8,
    write_gptq,
    write_modelopt,
)

TOKENS = random.Random(0).choices(range(256), k=40)
DOWN = "model.layers.1.mlp.down_proj"
# Two ranks cut the second of the MLP's three groups of 128 in two, and keys fill half a block.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 288, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Every token uses all the experts, so that rounding cannot change its route.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def preset(name, **options):
    return partial(write_compressed, groups={name: ["Linear"]}, **options)


def integers(targets, bits, **weights):
    return {"targets": [targets], "weights": {"num_bits": bits, "type": "int", **weights}}


MIXED = {
    "query": integers("re:.*q_proj", 8, strategy="group", group_size=64, symmetric=False),
    "key": integers("re:.*k_proj", 3, strategy="channel", symmetric=False),
    "gate": integers("re:.*gate_proj", 4, strategy="group", group_size=32),
    "head": integers("lm_head", 6, strategy="group", group_size=32),
    "embedding": integers("Embedding", 5, strategy="group", group_size=8),
    "FP8_DYNAMIC": ["re:.*(up|down)_proj"],
}
ACT_ORDER = partial(write_gptq, desc_act=True, sym=False)
# Each has a writer and a family. Phi-3 stores fused projections, and Qwen2 has biases.
FORMATS = {
    "W4A16": (preset("W4A16"), "llama"),
    "W4A16 with zero points": (preset("W4A16_ASYM"), "phi3"),
    "W4A16 with act-order": (write_compressed_with_act_order, "llama"),
    "mixed": (partial(write_compressed, groups=MIXED, ignore=[]), "llama"),
    "FP8 by tensor": (preset("FP8", kv_cache_scheme=FP8_CACHE), "qwen2"),
    "FP8 by block": (preset("FP8_BLOCK"), "phi3"),
    "MXFP8": (preset("MXFP8"), "llama"),
    "MXFP4": (preset("MXFP4"), "llama"),
    "NVFP4": (preset("NVFP4"), "llama"),
    "ModelOpt": (write_modelopt, "llama"),
    "Qwen's FP8": (write_fp8, "qwen3_moe"),
    "fp8 by tensor": (partial(write_fp8, weight_block_size=None), "llama"),
    "fp8 with powers of two": (partial(write_fp8, scale_fmt="ue8m0"), "llama"),
    "AWQ": (write_awq, "qwen2"),
    "AWQ experts": (partial(write_awq, group_size=32), "qwen3_moe"),
    "GPTQ": (write_gptq, "llama"),
    "GPTQ with act-order": (ACT_ORDER, "llama"),
    "GPTQ experts": (partial(ACT_ORDER, group_size=32, checkpoint_format="gptq_v2"), "qwen3_moe"),
    "GPTQ in 8 bits": (partial(ACT_ORDER, bits=8, group_size=-1), "phi3"),
    "GPTQ in 3 bits": (partial(ACT_ORDER, bits=3, group_size=96), "llama"),
    "GPTQ in 2 bits": (partial(write_gptq, bits=2, group_size=16, sym=False), "llama"),
    "GPTQ head": (partial(ACT_ORDER, modules="lm_head", group_size=32), "llama"),
}
RARE = {"MXFP8", "FP8 by tensor", "fp8 with powers of two", "W4A16 with act-order", "AWQ experts"}
RARE |= {"GPTQ in 8 bits", "GPTQ in 3 bits", "GPTQ in 2 bits", "GPTQ head"}
# With float32 scales, scale * (code - zero point) rounds in another place than our sum does.
# The library rounds the values of NVFP4 to bfloat16.
INEXACT = {name: {"atol": 1e-7} for name in ("W4A16 with zero points", "W4A16 with act-order")}
INEXACT |= {"mixed": {"atol": 1e-7}, "NVFP4": {"rtol": 2**-8}, "ModelOpt": {"rtol": 2**-8}}


class Published(NamedTuple):
    folder: Path
    values: dict  # of the quantized matrices, according to the writer
    expanded: Path  # a float checkpoint with those values


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Returns a function that writes one of FORMATS, once."""

    @cache
    def source(family):
        folder = tmp_path_factory.mktemp(family)
        save_checkpoint(folder, family, **SIZES, **EXPERTS if family == "qwen3_moe" else {})

        def rescale(tensors):
            """A scale in the wrong place then shows."""
            for tensor in tensors.values():
                if tensor.ndim == 2:
                    tensor *= torch.linspace(0.1, 0.5, tensor.shape[1])

        edit_weights(folder, rescale)
        return folder

    @cache
    def write(name):
        writer, family = FORMATS[name]
        folder = copy_checkpoint(source(family), tmp_path_factory.mktemp("quantized"))
        expanded = copy_checkpoint(source(family), tmp_path_factory.mktemp("expanded"))
        torch.manual_seed(0)
        values = writer(folder)
        edit_weights(expanded, lambda t: t.update({k: v.contiguous() for k, v in values.items()}))
        return Published(folder, values, expanded)

    return write


def open_weights(folder):
    return open_checkpoint(str(folder)).open_weights(torch.device("cpu"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if name in RARE else name for name in FORMATS],
)
def test_values_and_logits_are_the_writer_s(published, name):
    folder, values, expanded = published(name)
    weights = open_weights(folder)
    tolerance = {"rtol": 0, "atol": 0} | INEXACT.get(name, {})
    assert len(values) > 0
    for matrix_name, expected in list(values.items())[-8:]:
        shape = outputs, inputs = tuple(expected.shape)
        shards = [(range(outputs), range(inputs)), (range(13, outputs - 3), range(inputs))]
        shards += [(range(outputs), range(start, inputs - 5)) for start in (43, 64)]
        for rows, columns in shards:
            ours = dequantize(weights.read_matrix(matrix_name, shape, rows, columns))
            assert_close(ours, expected[rows][:, columns].float(), **tolerance)
    assert weights.stored_shapes() == open_weights(expanded).stored_shapes()
    exact = oracle_logits(oracle(expanded), TOKENS)
    assert relative_error(all_logits(folder, TOKENS), exact) < ROUNDING / 2


@pytest.mark.parametrize("name", ["floats", "FP8 by block", "fp8 by tensor", "W4A16", "AWQ"])
def test_one_matrix_is_read_from_a_stack(published, tmp_path, name):
    folder, values, expanded = published("AWQ" if name == "floats" else name)
    model = copy_checkpoint(expanded if name == "floats" else folder, tmp_path)
    modules = [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]

    def stack(tensors):
        for first in [each for each in tensors if each.startswith(modules[0])]:
            suffix = first.removeprefix(modules[0])
            tensors[f"stack{suffix}"] = torch.stack([tensors[each + suffix] for each in modules])

    edit_weights(model, stack)
    weights = open_weights(model)
    shape = 2, 128, 384
    assert weights.stored_shapes()["stack.weight"] == shape
    for index, module in enumerate(modules):
        for rows, columns in (range(5, 70), range(384)), (range(128), range(192, 384)):
            ours = weights.read_stacked_matrix("stack.weight", shape, index, rows, columns)
            assert torch.equal(dequantize(ours), values[f"{module}.weight"][rows][:, columns])
    weights.check_all_used([], [r"^(model|lm_head)\."])
    with pytest.raises(NanoserveError, match=r"is \[2, .*; config\.json implies \[3, 128, 384\]"):
        weights.read_stacked_matrix("stack.weight", (3, 128, 384), 0, range(128), range(384))


def test_only_the_slice_of_a_stack_that_is_read_is_checked(model_copy):
    stack = torch.tensor([1, torch.nan, 1e6]).view(3, 1, 1)
    edit_weights(model_copy, lambda tensors: tensors.update(stack=stack))
    weights = open_weights(model_copy)
    weights.expect_dtype(torch.float16)
    assert weights.read_stacked_matrix("stack", (3, 1, 1), 0, range(1), range(1)) == 1
    for index, problem in (1, "not finite"), (2, "too large for float16"):
        with pytest.raises(NanoserveError, match=f"'stack' holds a value .*{problem}"):
            weights.read_stacked_matrix("stack", (3, 1, 1), index, range(1), range(1))


@pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")
@pytest.mark.parametrize("name", ["mixed", "GPTQ experts", "NVFP4"])
def test_neither_the_batch_nor_drafts_change_an_answer(published, name):
    model = published(name).folder
    prompts = [TOKENS[start:] for start in range(0, 40, 7)]
    params = greedy(6, logprobs=1)
    llm = LLM(model)
    alone = [llm.generate([prompt], params)[0].logprobs for prompt in prompts]
    draft_model = published("GPTQ").folder
    crowded = LLM(model, max_num_batched_tokens=37, speculative_model=draft_model)
    drafted = make_drafts_free(crowded)
    assert [each.logprobs for each in crowded.generate(prompts, params)] == alone
    assert drafted


def test_an_adapter_reads_the_inputs_in_their_own_order(published, tmp_path):
    folder, _, expanded = published("GPTQ with act-order")
    adapter = save_adapter(tmp_path / "a", expanded)
    variant = {"adapter": "a", "adapter_digest": AdapterFiles(tmp_path).digest("a")}
    adapted = oracle_logits(adapted_oracle(expanded, adapter), TOKENS)
    ours = all_logits(folder, TOKENS, variant, lora_dir=tmp_path)
    assert relative_error(ours, adapted) < ROUNDING
    assert relative_error(all_logits(folder, TOKENS), adapted) > 3 * ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("GPTQ experts", "tensor_parallel_size"),
        ("FP8 by block", "tensor_parallel_size"),
        ("mixed", "pipeline_parallel_size"),
    ],
)
def test_ranks_and_stages(published, name, setting):
    folder, _, expanded = published(name)
    with LLM(folder, **{setting: 2}) as llm:
        [answer] = llm.generate([TOKENS], greedy(1, prompt_logprobs=0))
    ours = torch.tensor([each.logprob for each in answer.prompt_logprobs[1:]])
    logprobs = oracle_logits(oracle(expanded), TOKENS).log_softmax(1)
    assert_close(ours, logprobs[range(len(ours)), TOKENS[1:]], rtol=0, atol=ROUNDING)


def test_the_memory_check_counts_what_is_stored_and_loaded(published, tmp_path, monkeypatch):
    model = copy_checkpoint(published("AWQ").folder, tmp_path)
    stored = sum(tensor.nbytes for tensor in load_file(model / "model.safetensors").values())
    edit_weights(model, lambda tensors: tensors.update({"vision_tower.x": torch.ones(stored)}))
    monkeypatch.setattr(devices, "free_memory", lambda *_: stored - 1)
    with pytest.raises(NanoserveError, match="the weights need"):
        LLM(model)
    monkeypatch.setattr(devices, "free_memory", lambda *_: stored)
    limits = LLM(model, num_kvcache_blocks=2)._engine.scheduler.limits
    if usable_instruction_sets():  # The reference kernels keep a byte for each code.
        assert limits.weight_bytes < 1.15 * stored


def test_a_quantization_setting_that_cannot_apply_is_refused(published):
    folder, _, expanded = published("AWQ")
    with pytest.raises(NanoserveError, match="quantization is int8, and the checkpoint is int4"):
        LLM(folder, quantization="int8")
    LLM(folder, quantization="int8", speculative_model=expanded)
    LLM(expanded, quantization="int8", speculative_model=folder)


def test_vllms_name_of_a_format_needs_a_quantized_checkpoint_and_rounds_nothing(published):
    folder, _, expanded = published("AWQ")
    with pytest.raises(NanoserveError, match="asks for a quantized checkpoint, and this one is"):
        LLM(expanded, quantization="awq")
    engines = [
        LLM(folder, quantization=each, speculative_model=expanded)._engine for each in ("awq", None)
    ]
    assert engines[0].scheduler.limits.weight_bytes == engines[1].scheduler.limits.weight_bytes


def test_autogptq_s_own_config_file_is_read(published, tmp_path):
    original = published("GPTQ").folder
    model = copy_checkpoint(original, tmp_path)
    edit_json(model / "config.json", remove=["quantization_config"])
    with pytest.raises(NanoserveError, match=r"quantize_config\.json is missing"):
        LLM(model)
    edit_json(model / "quantize_config.json", bits=4, group_size=128)
    assert torch.equal(all_logits(model, TOKENS), all_logits(original, TOKENS))
    with pytest.raises(NanoserveError, match="it is quantized already"):
        run_quantize(model, "-o", tmp_path / "out", "--calibration", __file__)


def test_gptq_s_dynamic_gives_some_modules_another_width(published, tmp_path):
    model = copy_checkpoint(published("GPTQ").expanded, tmp_path)
    values = write_gptq(model, "down_proj", bits=8, group_size=32)
    write_gptq(model, "up_proj")
    edit_quantization(model, dynamic={"+:.*down.*": {"bits": 8, "group_size": 32}, "-:.*attn": {}})
    ours = open_weights(model).read_matrix(f"{DOWN}.weight", (128, 384), range(128), range(384))
    assert torch.equal(dequantize(ours), values[f"{DOWN}.weight"])
    assert open_checkpoint(str(model)).read_quantization() == "int4+int8"


def test_gptq_s_version_is_part_of_the_fingerprint(published, tmp_path):
    original = published("GPTQ with act-order").folder
    model = copy_checkpoint(original, tmp_path)
    edit_quantization(model, checkpoint_format="gptq_v2")
    assert open_weights(model).digest() != open_weights(original).digest()


def test_a_checkpoint_with_only_cache_scales_is_a_float_one(published, tmp_path):
    original = published("GPTQ").expanded
    model = copy_checkpoint(original, tmp_path)
    write_compressed(model, {}, kv_cache_scheme=FP8_CACHE)
    assert "model.layers.0.self_attn.k_scale" in load_file(model / "model.safetensors")
    assert open_checkpoint(str(model)).read_quantization() is None
    assert torch.equal(all_logits(model, TOKENS), all_logits(original, TOKENS))


def config(**changes):
    return partial(edit_quantization, **changes)


def tensor(suffix, change):
    """`change` takes the tensor of DOWN, or None if there is none. Returning None removes it."""

    def edit(tensors):
        if (changed := change(tensors.pop(f"{DOWN}.{suffix}", None))) is not None:
            tensors[f"{DOWN}.{suffix}"] = changed.contiguous()

    return partial(edit_weights, change=edit)


def all_bits_set(stored):
    return stored.view(torch.uint8).fill_(255).view(stored.dtype)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


WAY_OUT = ".*; use the unquantized model"
FAULTS = [
    ("AWQ", config(quant_method="bitsandbytes"), f"'bitsandbytes' is not supported{WAY_OUT}"),
    ("AWQ", config(version="gemv"), f"version 'gemv' is not supported{WAY_OUT}"),
    ("AWQ", config(bits=8), "bits 8 is not supported"),
    ("AWQ", config(group_size=64), r"scales is \[3, 128\]; config.json implies \[6, 128\]"),
    ("AWQ", config(quant_method="gptq", version=None), "qweight is .* config.json implies"),
    ("AWQ", tensor("qzeros", lambda _: None), "down_proj.qzeros is missing"),
    ("AWQ", tensor("scales", lambda each: each / 0), "scales' holds a value that is not finite"),
    ("AWQ", tensor("weight", lambda _: torch.ones(128, 384)), "down_proj.weight' is not used"),
    ("AWQ", truncate, "cannot read model.safetensors"),
    ("GPTQ", config(checkpoint_format="marlin"), f"'marlin' is not supported{WAY_OUT}"),
    ("GPTQ", config(checkpoint_format="gptq_v2"), "zero point 7, but sym implies 8"),
    ("GPTQ", config(checkpoint_format="gptq_v2", format="gptq"), "format 'gptq' is not supported"),
    ("GPTQ", config(rotation="hadamard"), "rotation is not supported"),
    ("GPTQ", config(dynamic={"a\nb": 4}), r"'a\\nb' must be a dict"),
    ("GPTQ", tensor("g_idx", lambda each: each + 1), "g_idx' does not divide the inputs"),
    ("GPTQ with act-order", tensor("g_idx", lambda _: None), "g_idx is missing"),
    ("W4A16", config(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config is not"),
    ("W4A16", tensor("weight_packed", lambda each: each[:, 1:]), "which no scheme in config.json"),
    ("W4A16", tensor("weight_zero_point", lambda _: torch.ones(128, 3)), "point' is not used"),
    ("NVFP4", tensor("weight_global_scale", torch.zeros_like), "value that is not finite"),
    ("NVFP4", tensor("weight_scale", all_bits_set), "value that is not finite"),
    ("MXFP4", tensor("weight_scale", all_bits_set), "value that is not finite"),
    ("ModelOpt", tensor("pre_quant_scale", lambda _: torch.ones(384)), "scale' is not used"),
    ("fp8 by tensor", config(fmt="e5m2"), "fmt 'e5m2' is not supported"),
    ("fp8 by tensor", tensor("weight", all_bits_set), "weight' holds a value that is not finite"),
    ("fp8 by tensor", tensor("weight", torch.Tensor.float), "weight_scale_inv' is not used"),
    ("fp8 by tensor", tensor("weight_scale_inv", lambda _: None), "scale_inv is missing"),
]


@pytest.mark.parametrize(("name", "damage", "message"), FAULTS, ids=[each[2] for each in FAULTS])
def test_what_cannot_be_read_is_named_in_one_line(published, tmp_path, name, damage, message):
    model = copy_checkpoint(published(name).folder, tmp_path)
    damage(model)
    with pytest.raises(NanoserveError, match=message) as caught:
        LLM(model)
    assert "\n" not in str(caught.value)
