"""Describes one of transformers' models to the worker."""

from dataclasses import dataclass
from typing import Any

from nanoserve.worker.loading.config_fields import RawConfig, read
from nanoserve.worker.models.config import TRANSFORMERS_MODEL_CLASS, ModelConfig
from nanoserve.worker.models.transformers_model.experts import is_experts
from nanoserve.worker.models.transformers_model.linear import is_plain_linear
from nanoserve.worker.models.transformers_model.skeleton import (
    Skeleton,
    refusing_failures,
    unsupported,
)


@dataclass(frozen=True, kw_only=True)
class TransformersConfig(ModelConfig):
    """`extra` holds config.json. Layers may differ, so their sizes here only serve estimates."""

    total_parameters: int
    parameters_in_torch: int
    layer_parameters_per_token: int

    @property
    def max_tp_size(self) -> int:
        """A layer that cannot be split so many ways stays whole on every rank."""
        return self.vocab_size

    @property
    def num_parameters(self) -> int:
        return self.total_parameters

    @property
    def num_unpacked_parameters(self) -> int:
        return self.parameters_in_torch

    def _layer_parameters(self, num_experts: int) -> int:
        return self.layer_parameters_per_token


def describe(raw: RawConfig) -> TransformersConfig:
    skeleton = Skeleton(raw)
    with refusing_failures(skeleton.architecture):
        model = skeleton.model
        fields = _common_fields(skeleton.text_config)
        vocab_size, hidden_size = model.get_output_embeddings().weight.shape
        sizes = {name: each.numel() for name, each in model.named_parameters()}
        num_heads = read(fields, "num_attention_heads", int, 1)
        dtype = raw.get("dtype") or raw.get("torch_dtype")
        return TransformersConfig(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            intermediate_size=hidden_size,
            num_layers=read(fields, "num_hidden_layers", int, fields.get("num_layers", 1)),
            num_heads=num_heads,
            num_kv_heads=num_heads,
            head_size=2 * min(max(hidden_size // num_heads // 2, 1), 64),
            max_positions=_max_positions(fields),
            tied_embeddings=f"{skeleton.head_name}.weight" in model.all_tied_weights_keys,
            dtype=dtype if isinstance(dtype, str) else None,
            model_class=TRANSFORMERS_MODEL_CLASS,
            extra=raw,
            total_parameters=sum(sizes[name] for name in sizes if skeleton.is_for_text(name)),
            parameters_in_torch=_count_parameters_in_torch(skeleton),
            layer_parameters_per_token=_count_active_parameters(skeleton, fields),
        )


def _common_fields(text_config: Any) -> dict[str, Any]:
    """The config's values, also under the names that most architectures use for them."""
    fields: dict[str, Any] = text_config.to_dict()
    aliases = text_config.attribute_map.items()
    return fields | {alias: fields[name] for alias, name in aliases if name in fields}


def _max_positions(fields: RawConfig) -> int:
    """Under longrope, transformers picks the factors by the longest sequence of the batch.

    So the context ends where the short factors do.
    """
    if "max_position_embeddings" not in fields:
        raise unsupported("its config gives no context length")
    lengths = [read(fields, "max_position_embeddings", int)]
    parameters = fields.get("rope_parameters") or {}
    for rope in parameters, *parameters.values():  # Each layer type may have its own.
        if not isinstance(rope, dict):
            continue
        kind = rope.get("rope_type")
        # PhiMoE picks its mscale in that way too, whenever RoPE is scaled.
        if kind == "longrope" or (kind != "default" and rope.get("long_mscale")):
            lengths.append(read(rope, "original_max_position_embeddings", int))
    return int(min(lengths))


def _count_parameters_in_torch(skeleton: Skeleton) -> int:
    count = 0
    for name, module in skeleton.body_modules():
        if not (
            name == skeleton.embedding_name or is_experts(module) or is_plain_linear(name, module)
        ):
            count += sum(each.numel() for each in module.parameters(recurse=False))
    return count


def _count_active_parameters(skeleton: Skeleton, fields: RawConfig) -> int:
    experts_per_token = fields.get("num_experts_per_tok")
    count = 1
    for name, module in skeleton.body_modules():
        size = sum(each.numel() for each in module.parameters(recurse=False))
        if is_experts(module) and isinstance(experts_per_token, int):
            size = size // len(module.get_parameter("down_proj")) * experts_per_token
        if name != skeleton.embedding_name:
            count += size
    return count
