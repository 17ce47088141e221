"""The shapes of real models, for the tests that need kernels at their real sizes.

`python -m tests.gpu.production CHIP FILE` records the kernel variants that these models launch.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.interface import AttentionHeads
from tests.support.batches import attend, attention_variants, random_qkv
from tests.support.local import ROOT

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
INT8_SHAPE = "qwen3-0.6b"  # It also runs with int8 weights, an int8 KV cache and LoRA adapters.
# No shape above has the widest heads, or the attention options that need the most registers.
WIDE_HEADS = AttentionHeads(4, 1, 512)
WIDE_LAYER_OPTIONS = attention_variants(WIDE_HEADS)["everything, causal"]


def save_shape(name, folder):
    """Saves a shape's config with two layers, which reach every kernel that more layers would."""
    base, changes = SHAPES[name]
    config = json.loads((ROOT / "benchmarks/configs" / base / "config.json").read_text())
    model = Path(folder, name)
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(config | changes | {"num_hidden_layers": 2}))
    return model


def launch_wide_layer(chip, **changes):
    """Launches RoPE, prefill and decode for WIDE_HEADS, with `changes` to WIDE_LAYER_OPTIONS."""
    with patch.object(Chip, "of", return_value=chip):
        kernels = TritonKernels(torch.device("cpu"), torch.bfloat16)
    qkv = [each.bfloat16() for each in random_qkv(WIDE_HEADS, 40)]
    options = WIDE_LAYER_OPTIONS | changes
    attend(kernels, qkv, WIDE_HEADS, torch.bfloat16, [[(0, 0, 40)]], **options)


def record_production_variants(chip_name, path):
    from tests.gpu.dry_run import dry_runner, traffic
    from tests.gpu.variants import CHIPS, record_variants

    recorded = record_variants(chip_name, path)
    launch_wide_layer(CHIPS[chip_name])
    num_variants = len(recorded)
    launch_wide_layer(CHIPS[chip_name], scale=1, softcap=16)
    assert len(recorded) == num_variants, "another scale or softcap must not cause a recompile"
    with tempfile.TemporaryDirectory() as folder:
        int8 = {"quantization": "int8", "kv_cache_dtype": "int8", "lora_dir": folder}
        runs = [(INT8_SHAPE, int8 | {"enforce_eager": True})]
        runs += [(name, {}) for name in SHAPES]
        for name, settings in runs:
            model = save_shape(name, folder)
            with dry_runner(model, CHIPS[chip_name], True, **settings) as (runner, _):
                num_warmed_up = len(recorded)
                for plan in traffic(runner.capabilities):
                    runner.launch(plan)
                missed = recorded[num_warmed_up:]
                assert not missed, f"the warm-up did not compile these: {missed}"


if __name__ == "__main__":
    record_production_variants(*sys.argv[1:])
