"""Has transformers write a small random checkpoint of any architecture."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tokenizers
import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.sweep.config_tables import NUM_SPECIAL_TOKENS
from benchmarks.sweep.small_configs import small_config

Task = Literal["causal", "image-text"]
MODEL_TYPES: dict[Task, list[str]] = {
    "causal": list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": list(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}

# transformers loads this causal model only from a checkpoint that has the vision tower too.
_SAVED_WITH_TOWER = "mllama"
_MAX_PARAMETERS = 30_000_000
# With 64 inputs, a product is a little larger than its input. So attention is far from uniform,
# and routers have clear favourites.
_MATRIX_DEVIATION = 0.15
_VECTOR_DEVIATION = 0.2


@dataclass(frozen=True)
class Architecture:
    """A model type of transformers, and the task that chooses among its model classes."""

    model_type: str
    task: Task = "causal"

    @property
    def auto_class(self) -> Any:
        if self.task == "causal":
            return transformers.AutoModelForCausalLM
        return transformers.AutoModelForImageTextToText


def save_small_checkpoint(architecture: Architecture, folder: Path, **overrides: Any) -> None:
    """Writes fp32 weights, a config and a tokenizer. `overrides` replace fields of the config."""
    config = small_config(architecture.model_type, **overrides)
    if architecture.model_type == _SAVED_WITH_TOWER:
        architecture = replace(architecture, task="image-text")
    with torch.device("meta"):
        num_parameters = architecture.auto_class.from_config(config).num_parameters()
    if num_parameters > _MAX_PARAMETERS:
        raise ValueError(f"the small model still has {num_parameters:,} parameters")
    torch.manual_seed(0)
    model = architecture.auto_class.from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)
    _save_tokenizer(folder)


def _randomize(model: Any) -> None:
    """transformers starts with small matrices, and vectors of 0 or 1, which would hide mistakes."""
    # Tied weights appear under several names, and are changed once.
    tensors = {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()}
    for tensor in tensors.values():
        if not tensor.is_floating_point():
            continue
        is_matrix = sum(size > 1 for size in tensor.shape) > 1
        if not is_matrix:
            # A vector stays near its initial value, which may be the only range that is stable.
            tensor.data += _VECTOR_DEVIATION * torch.randn_like(tensor)
        elif isinstance(tensor, torch.nn.Parameter):
            tensor.data.normal_(0, _MATRIX_DEVIATION)
    # transformers zeroes this row of a Youtu model as it loads it, whatever the checkpoint holds.
    if model.config.model_type == "youtu":
        model.get_input_embeddings().weight.data[model.config.pad_token_id] = 0


def _save_tokenizer(folder: Path) -> None:
    special_tokens = [f"<|{index}|>" for index in range(NUM_SPECIAL_TOKENS)]
    tokens = special_tokens + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    wrapped = transformers.PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, eos_token=special_tokens[2]
    )
    wrapped.save_pretrained(folder)
