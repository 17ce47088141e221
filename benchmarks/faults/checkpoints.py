"""Writes the tiny random checkpoints and adapters that the set-ups name."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import transformers

from benchmarks.faults.setups import ADAPTERS, Setup
from benchmarks.sweep.checkpoints import Architecture, save_small_checkpoint

# The model type of each checkpoint, and how its config differs from the usual small one.
_CHECKPOINTS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("llama", {}),
    "target": ("llama", {}),
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 256}),
    "hybrid": ("qwen3_5_text", {}),
}
_MAX_POSITIONS = 1024
_LATER_LAYERS_SCALE = 0.1


def save_checkpoints(setups: Collection[Setup], folder: Path) -> None:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    for name in {setup.checkpoint for setup in setups}:
        model_type, overrides = _CHECKPOINTS[name]
        overrides = overrides | {"max_position_embeddings": _MAX_POSITIONS}
        save_small_checkpoint(Architecture(model_type), folder / name, **overrides)
    flags = " ".join(setup.flags for setup in setups)
    if "{folder}/adapters" in flags:
        _save_adapters(folder / "dense", folder / "adapters")
    if "{folder}/draft" in flags:
        _save_draft_model(folder / "target", folder / "draft")


def _save_adapters(base: Path, folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    factors = [tensor for name, tensor in adapted.named_parameters() if "lora_" in name]
    for adapter in ADAPTERS:
        for factor in factors:
            factor.data.normal_(0, 0.2)
        adapted.save_pretrained(str(folder / adapter))


def _save_draft_model(target: Path, folder: Path) -> None:
    """A draft model should be right at times, and wrong at others.

    This one is the target's first layer, and the target's other layers are made to add little.
    """
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(target)
    for layer in model.model.layers[1:]:
        layer.self_attn.o_proj.weight.data *= _LATER_LAYERS_SCALE
        layer.mlp.down_proj.weight.data *= _LATER_LAYERS_SCALE
    model.save_pretrained(target)
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(target).save_pretrained(folder)
