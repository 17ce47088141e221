"""The shapes of real models, for the tests that need kernels at their real sizes.

`python -m tests.gpu.production CHIP FILE` records the kernel variants that these models launch.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.interface import WARMUP_ROW_COUNTS
from nanoserve.kernels.layer_types import (
    AttentionHeads,
    ClampedSwiGLU,
    LayerNormParams,
    NormParams,
    RoutingParams,
    SharedExpertOutput,
)
from nanoserve.kernels.quantized import round_to_int8
from nanoserve.worker.models.config import Rope
from tests.gpu.dry_run import dry_runner, pooling_traffic, traffic
from tests.gpu.variants import CHIPS, record_variants
from tests.support.batches import attend, attention_variants, ints, random_qkv, whole_sequences
from tests.support.delta_nets import DeltaNetLayer, in_chunks, random_delta_net, random_tokens
from tests.support.forms import random_form
from tests.support.hybrid_families import save_hybrid
from tests.support.local import ROOT
from tests.support.pooling_models import save_encoder, save_pooling_decoder

# Each shape is a config in benchmarks/configs, and the keys that it changes in that config.
SHAPES = {
    "qwen3-0.6b": ("qwen3-0.6b", {}),
    "qwen2.5-7b": ("qwen2.5-7b", {}),
    "heads-of-64-in-a-window": (
        "qwen2.5-7b",
        {
            "architectures": ["MistralForCausalLM"],
            "hidden_size": 960,
            "num_attention_heads": 15,
            "num_key_value_heads": 5,
            "sliding_window": 512,
        },
    ),
    "heads-of-96": (
        "qwen3-0.6b",
        {
            "architectures": ["Phi3ForCausalLM"],
            "head_dim": 96,
            "num_key_value_heads": 16,
            "vocab_size": 32003,
            "partial_rotary_factor": 0.75,
        },
    ),
    "heads-of-256": (
        "qwen3-0.6b",
        {
            "architectures": ["Gemma3ForCausalLM"],
            "head_dim": 256,
            "hidden_size": 8192,
            "sliding_window": 512,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
}
# It also runs with int8 weights, with each quantized KV cache, and with LoRA adapters.
QUANTIZED_SHAPE = "qwen3-0.6b"
# Between them and int8, these forms of weights reach every branch of the kernels.
COMMON_FORMS = "Q4_K", "Q6_K", "AWQ", "NVFP4", "FP8 by 128"
# Experts decode their weights as linear layers do, so fewer forms reach every branch of their own.
EXPERT_FORMS = "float", "int8", "Q4_K", "MXFP4", "FP8 by 128"
# Each has the number of experts, the router, and whether there is a shared expert.
ROUTERS = {
    "qwen3-30b-a3b": (128, RoutingParams(8), False),
    "mixtral": (8, RoutingParams(2), False),
    "deepseek-v3": (256, RoutingParams(8, "sigmoid", True, 2.5, torch.zeros(256), 8, 4), True),
    "gemma-4-26b-a4b": (128, RoutingParams(8, expert_scales=torch.linspace(0.5, 2, 128)), False),
    "gpt-oss-20b": (32, RoutingParams(4), False),
    "qwen3-next": (512, RoutingParams(10), True),
}
GPT_OSS_ACTIVATION = ClampedSwiGLU(alpha=1.702, limit=7.0)
# Each has the numbers of key and value heads, and their sizes.
DELTA_NETS = {"qwen3.5-9b": (16, 32, 128, 128), "qwen3.5-27b on four ranks": (4, 12, 128, 128)}
# Each has its heads, and the reach of its position bias.
ENCODERS = {
    "all-MiniLM-L6-v2": (AttentionHeads(12, 12, 32), None),
    "all-mpnet-base-v2": (AttentionHeads(12, 12, 64), 128),
}
# No shape above has the widest heads, or the attention options that need the most registers.
WIDE_HEADS = AttentionHeads(4, 1, 512)
WIDE_LAYER_OPTIONS = attention_variants(WIDE_HEADS)["everything, causal"]


class HybridAttention(NamedTuple):
    """An attention layer of a model that has several kinds of layer."""

    heads: AttentionHeads
    has_qk_norms: bool = True
    has_value_norm: bool = False
    has_sinks: bool = False
    rotary_fraction: float = 1.0
    window: int = 0

    def options(self):
        """Returns the keyword arguments of `attend`, with random weights."""
        query, key, value = (NormParams(torch.rand(self.heads.size) + 0.5, 1e-3) for _ in "qkv")
        return {
            "norms": (query, key) if self.has_qk_norms else None,
            "value_norm": value if self.has_value_norm else None,
            "sinks": torch.randn(self.heads.query) if self.has_sinks else None,
            "rope": Rope("default", 1e4, {}, self.rotary_fraction),
            "window": self.window,
        }


HYBRID_ATTENTION = {
    "qwen3.5-35b-a3b": HybridAttention(AttentionHeads(16, 2, 256), rotary_fraction=0.25),
    "gemma-4-26b-a4b, sliding": HybridAttention(
        AttentionHeads(16, 8, 256), has_value_norm=True, window=1024
    ),
    "gemma-4-26b-a4b, full": HybridAttention(AttentionHeads(16, 2, 512), has_value_norm=True),
    "gpt-oss, sliding": HybridAttention(
        AttentionHeads(64, 8, 64), has_qk_norms=False, has_sinks=True, window=128
    ),
}
# Between them, these small checkpoints have every kind of layer and cache.
SMALL_HYBRIDS = "qwen3.5-moe", "gemma4-shared", "gemma4-moe", "gpt-oss"


def save_shape(name, folder, **further_changes):
    """Saves a shape's config with two layers, which reach every kernel that more layers would."""
    base, changes = SHAPES[name]
    config = json.loads((ROOT / "benchmarks/configs" / base / "config.json").read_text())
    model = Path(folder, name)
    model.mkdir(exist_ok=True)
    config |= changes | further_changes | {"num_hidden_layers": 2}
    (model / "config.json").write_text(json.dumps(config))
    return model


def launch_wide_layer(kernels, **changes):
    """Launches RoPE, prefill and decode for WIDE_HEADS, with `changes` to WIDE_LAYER_OPTIONS."""
    qkv = [each.bfloat16() for each in random_qkv(WIDE_HEADS, 40)]
    options = WIDE_LAYER_OPTIONS | changes
    attend(kernels, qkv, WIDE_HEADS, torch.bfloat16, [[(0, 0, 40)]], **options)


def launch_hybrid_layers(kernels):
    """Their whole models would take minutes more, for kernels that SHAPES already has."""
    for layer in HYBRID_ATTENTION.values():
        qkv = [each.bfloat16() for each in random_qkv(layer.heads, 40)]
        attend(kernels, qkv, layer.heads, torch.bfloat16, [[(0, 0, 40)]], **layer.options())
    for shape in DELTA_NETS.values():
        params = random_delta_net(*shape)
        layer = DeltaNetLayer(kernels, params, num_states=1)
        layer.run(random_tokens(params, 40), in_chunks([40], 40), dtype=torch.bfloat16)
    x = torch.zeros(1, 4096, dtype=torch.bfloat16)
    kernels.take_columns(x, ints(range(2048)))
    for activation in "sigmoid", "gelu_tanh":
        kernels.apply_gate(x, x, activation)


def launch_encoders(kernels):
    for heads, reach in ENCODERS.values():
        size = heads.query * heads.size
        residual = torch.zeros(1, size)
        norm = LayerNormParams(torch.ones(size), torch.zeros(size), 1e-12)
        bias = None if reach is None else torch.zeros(heads.query, 2 * reach + 1)
        kernels.add_embeddings(residual, torch.zeros(2, size), ints([0]))
        x = kernels.add_layer_norm(None, residual, norm)
        x = kernels.encoder_attention(x.repeat(1, 3), heads, 1, bias, whole_sequences([1]))
        x = kernels.linear(x, kernels.pack(x.new_zeros(size, size)), activation="gelu")
        x = kernels.add_layer_norm(x, residual, norm)
        kernels.l2_normalize(kernels.pool(x, ints([0]), ints([1]), "mean"))


def launch_common_forms(kernels, row_counts):
    """A quantized weight's size changes no variant, as long as it is a multiple of 16."""
    for form in COMMON_FORMS:
        matrix = kernels.pack(random_form(form, 64, 512))
        kernels.embed(ints([0]), matrix, 0)
        for rows in row_counts:
            kernels.linear(torch.zeros(rows, 512), matrix)
    reordered = replace(random_form("AWQ", 64, 512), input_order=torch.randperm(512).int())
    kernels.linear(torch.zeros(1, 512), kernels.pack(reordered))


def usual_activation(form):
    return GPT_OSS_ACTIVATION if form == "MXFP4" else "silu"


def launch_experts(kernels, token_counts, forms=EXPERT_FORMS):
    """The sizes of the experts change no variant of their products, nor does their number."""

    def stack(form, num_experts, hidden, inner):
        def pack(outputs, inputs):
            floats = torch.zeros(outputs, inputs, dtype=torch.bfloat16)
            if form in ("float", "int8"):
                return kernels.pack(round_to_int8(floats) if form == "int8" else floats)
            return kernels.pack(random_form(form, outputs, inputs))

        gate_ups = [pack(2 * inner, hidden)] * num_experts
        return kernels.stack_experts(gate_ups, [pack(hidden, inner)] * num_experts)

    def launch(weights, params, tokens, has_shared_expert=False, activation="silu"):
        x = torch.empty(tokens, weights.downs[0].outputs, dtype=torch.bfloat16)
        routing = kernels.route(x.new_empty(tokens, len(weights.downs)), params)
        shared = SharedExpertOutput(x) if has_shared_expert else None
        kernels.experts(x, weights, routing, activation, shared)

    for form in forms:
        weights = stack(form, 8, hidden=512, inner=768)
        for tokens in token_counts:
            launch(weights, ROUTERS["mixtral"][1], tokens, activation=usual_activation(form))
    for num_experts, params, has_shared_expert in ROUTERS.values():
        launch(stack("float", num_experts, hidden=64, inner=32), params, 1, has_shared_expert)

    reordered = replace(random_form("Q4_K", 1536, 512), input_order=torch.randperm(512).int())
    downs = stack("float", 8, hidden=512, inner=768).downs
    launch(kernels.stack_experts([kernels.pack(reordered)] * 8, downs), ROUTERS["mixtral"][1], 1)


def check_warm_up(recorded, model, chip, has_traffic=True, **settings):
    """Warms a model up, and checks that steps of many sizes then launch no new variant."""
    with dry_runner(model, chip, True, **settings) as (runner, _):
        num_warmed_up = len(recorded)
        plans = pooling_traffic if runner.capabilities.pooled_size else traffic
        for plan in plans(runner.capabilities) if has_traffic else ():
            runner.launch(plan)
        missed = recorded[num_warmed_up:]
        assert not missed, f"the warm-up did not compile these: {missed}"


def check_pooling_warm_ups(recorded, folder, chip):
    models = [
        save_encoder(folder / "embedder", "mpnet"),
        save_encoder(folder / "reranker", "bert", "ForSequenceClassification"),
        save_pooling_decoder(folder / "decoder"),
    ]
    for model in models:
        check_warm_up(recorded, model, chip, dtype="bfloat16", enforce_eager=True)


def record_production_variants(chip_name, path):
    recorded = record_variants(chip_name, path)
    with patch.object(Chip, "of", return_value=CHIPS[chip_name]):
        kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    launch_wide_layer(kernels)
    launch_hybrid_layers(kernels)
    launch_encoders(kernels)
    kernels.soft_cap(torch.zeros(1, 4096, dtype=torch.bfloat16), 30)  # No shape above has a cap.
    launch_common_forms(kernels, WARMUP_ROW_COUNTS)
    launch_experts(kernels, WARMUP_ROW_COUNTS)
    num_variants = len(recorded)
    launch_wide_layer(kernels, scale=1, softcap=16)
    assert len(recorded) == num_variants, "another scale or softcap must not cause a recompile"
    launch_common_forms(kernels, [2**power for power in range(11)])
    launch_experts(kernels, [2, 3, 16, 48, 512])
    assert len(recorded) == num_variants, "WARMUP_ROW_COUNTS must reach every variant"

    # Graphs, traffic and the vocabulary take long, and reach the same variants on every chip.
    is_thorough = chip_name == "sm_90"
    changes = {} if is_thorough else {"vocab_size": 4096}
    with tempfile.TemporaryDirectory() as folder:
        int8 = {"quantization": "int8", "kv_cache_dtype": "int8", "lora_dir": folder}
        runs = [(QUANTIZED_SHAPE, int8 | {"enforce_eager": True})]
        runs += [(QUANTIZED_SHAPE, {"kv_cache_dtype": "fp8", "enforce_eager": True})]
        runs += [(name, {"enforce_eager": not is_thorough}) for name in SHAPES]
        for name, settings in runs:
            model = save_shape(name, folder, **changes)
            check_warm_up(recorded, model, CHIPS[chip_name], is_thorough, **settings)

        # These sizes are not those of real models, so their variants stay out of the file.
        recorded = record_variants(chip_name, os.devnull)
        for name in SMALL_HYBRIDS if is_thorough else ():
            options = {"dtype": torch.bfloat16, "max_position_embeddings": 16384}
            model = save_hybrid(Path(folder, name), name, **options)
            check_warm_up(recorded, model, CHIPS[chip_name], enforce_eager=True)
        if is_thorough:
            check_pooling_warm_ups(recorded, Path(folder), CHIPS[chip_name])


if __name__ == "__main__":
    record_production_variants(*sys.argv[1:])
