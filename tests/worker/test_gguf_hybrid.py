"""GGUF files of gpt-oss, Gemma 4, Qwen3.5 and Qwen3-Next, against transformers."""

import random
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close

from nanoserve.kernels.quantized import QuantizedWeight, dequantize
from nanoserve.worker.loading.formats import open_checkpoint
from tests.support.checkpoints import VOCAB_SIZE, oracle, oracle_logits
from tests.support.gguf_files import random_blocks
from tests.support.hybrid_gguf_files import ARCHITECTURES, VALUE_HEADS, TinyHybridGguf
from tests.support.local import all_logits
from tests.worker.test_gguf import VECTOR, load, refusal

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=50)
ALL = range(256)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Returns a function that makes one of ARCHITECTURES, once."""
    return cache(lambda name: TinyHybridGguf(tmp_path_factory.mktemp(name), name))


def open_weights(path):
    return open_checkpoint(str(path)).open_weights(torch.device("cpu"))


def random_stack(tensor_type):
    """Returns a tensor of five experts, as it is stored and as its values."""
    data = random_blocks(tensor_type, 5 * 256, 256, largest=1000).reshape(5, 256, -1)
    return (data, tensor_type), torch.tensor(gguf.dequantize(data, tensor_type))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_file_is_the_original_model(tiny, name, tmp_path):
    ours = all_logits(tiny(name).save(tmp_path / "m.gguf"), TOKENS, dtype="float32")
    assert_close(ours, oracle_logits(oracle(tiny(name).folder), TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("tensor_type", [Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.IQ3_S, Type.F16])
def test_every_shard_of_qwen_has_its_own_value_heads(tiny, tensor_type, tmp_path):
    data = random_blocks(tensor_type, 256, 256)
    tensors = {f"blk.0.{name}.weight": (data, tensor_type) for name in ("ssm_out", "attn_gate")}
    weights = open_weights(tiny("qwen3.5").save(tmp_path / "m.gguf", tensors=tensors))
    stored = torch.tensor(gguf.dequantize(data, tensor_type))
    places = torch.arange(256).view(8, 32)[torch.tensor(VALUE_HEADS).argsort()].flatten()
    module = "model.layers.0.linear_attn"
    for part in ALL, range(128), range(128, 256), range(64, 96):
        output = weights.read_matrix(f"{module}.out_proj.weight", (256, 256), ALL, part)
        assert torch.equal(dequantize(output).float(), stored[:, places[part]])
        assert isinstance(output, QuantizedWeight) == (tensor_type not in (Type.IQ3_S, Type.F16))
        gate = weights.read_matrix(f"{module}.in_proj_z.weight", (256, 256), part, ALL)
        assert torch.equal(dequantize(gate).float(), stored[places[part]])


def test_gpt_oss_s_alternating_rows_come_from_two_stacks(tiny, tmp_path):
    gate, gate_values = random_stack(Type.MXFP4)
    up, up_values = random_stack(Type.Q4_K)
    tensors = {"blk.1.ffn_gate_exps.weight": gate, "blk.1.ffn_up_exps.weight": up}
    weights = open_weights(tiny("gpt-oss").save(tmp_path / "m.gguf", tensors=tensors))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert name in weights
    for rows, values in (range(256, 512, 2), gate_values), (range(257, 512, 2), up_values):
        ours = weights.read_stacked_matrix(name, (5, 512, 256), 3, rows, ALL, transposed=True)
        assert torch.equal(dequantize(ours), values[3, 128:])


def test_the_scale_of_gemma_s_experts_applies_once_in_nvfp4(tiny, tmp_path):
    model = tiny("gemma4-moe")
    stack, values = random_stack(Type.NVFP4)
    path = model.save(tmp_path / "m.gguf", tensors={"blk.0.ffn_down_exps.weight": stack})
    weights = open_weights(path)
    down = weights.read_matrix("model.layers.0.experts.3.down_proj.weight", (256, 256), ALL, ALL)
    scales = weights.read("model.layers.0.router.per_expert_scale", (5,), range(5))
    stored_scales, _ = model.tensors["blk.0.ffn_down_exps.scale"]
    assert_close(dequantize(down) * scales[3], values[3] * stored_scales[3])


@pytest.mark.parametrize(
    ("name", "keys", "unused"),
    [
        ("gemma4-shared", {}, ["blk.3.attn_k", "blk.4.attn_v", "blk.4.attn_k_norm"]),
        ("qwen3.5", {"block_count": 5, "nextn_predict_layers": 1}, ["blk.4.nextn.enorm"]),
    ],
)
def test_tensors_that_nothing_runs_stay_unread(tiny, name, keys, unused, tmp_path):
    path = tiny(name).save(tmp_path / "m.gguf", keys, {f"{each}.weight": VECTOR for each in unused})
    assert load(path).config == load(tiny(name).save(tmp_path / "plain.gguf")).config


def floats(*values):
    return np.array(values, "f4"), Type.F32


OLLAMA = "as in the files that Ollama converts"


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("gpt-oss", {"swiglu_clamp": 5.0}, {}, "'gpt-oss.swiglu_clamp' is 5.0, which no built-in"),
        ("gpt-oss", {}, {"blk.1.attn_sinks.weight": None}, "blk.1.attn_sinks.weight is missing"),
        ("gemma4-moe", {"attention.head_count_kv": [2, 1, 1]}, {}, "head_count_kv' is [2, 1, 1]"),
        ("gemma4-moe", {"attention.sliding_window_pattern": [True]}, {}, "pattern' is [True]"),
        ("gemma4-moe", {"feed_forward_length": [256, 512, 512]}, {}, "feed_forward_length' is"),
        ("gemma4-moe", {"rope.dimension_count_swa": 16}, {}, "dimension_count_swa' is 16"),
        ("gemma4-moe", {"attention.causal": False}, {}, "'gemma4.attention.causal' is False"),
        ("gemma4-moe", {}, {"rope_freqs.weight": None}, "tensor rope_freqs.weight is missing"),
        ("gemma4-moe", {}, {"rope_freqs.weight": floats(*[1, 2] * 16)}, "a proportional RoPE"),
        ("gemma4-shared", {}, {"per_layer_token_embd.weight": None}, "without --no-ple"),
        ("gemma4-shared", {"attention.shared_kv_layers": 5}, {}, "shared_kv_layers' is 5"),
        ("qwen3.5", {}, {"v.patch_embed.weight": VECTOR}, OLLAMA),
        ("qwen3.5", {"ssm.group_count": 3}, {}, "'qwen35.ssm.time_step_rank' is 8"),
        ("qwen3.5", {"attention.recurrent_layers": [True]}, {}, "recurrent_layers' is [True]"),
        ("qwen3.5", {}, {"blk.0.ssm_a": floats(*[1] * 8)}, "'blk.0.ssm_a' holds a value that is"),
    ],
)
def test_a_model_that_we_would_not_reproduce_is_refused(
    tiny, name, keys, tensors, message, tmp_path
):
    assert message in refusal(tiny(name).save(tmp_path / "m.gguf", keys, tensors))
