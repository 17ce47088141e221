"""The shapes of real models, for the tests that need kernels at their real sizes.

`python -m tests.gpu.production CHIP FILE` records the kernel variants that these models launch.
"""

import json
import sys
import tempfile
from pathlib import Path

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


def save_shape(name, folder):
    """Saves a shape's config with two layers, which reach every kernel that more layers would."""
    base, changes = SHAPES[name]
    config = json.loads((ROOT / "benchmarks/configs" / base / "config.json").read_text())
    model = Path(folder, name)
    model.mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(config | changes | {"num_hidden_layers": 2}))
    return model


def record_production_variants(chip_name, path):
    from tests.gpu.dry_run import dry_runner, traffic
    from tests.gpu.variants import CHIPS, record_variants

    recorded = record_variants(chip_name, path)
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
