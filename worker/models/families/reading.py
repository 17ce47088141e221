"""Reads the parts of config.json that several families have in common."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from nanoserve.worker.loading.config_fields import (
    CompleteConfig,
    RawConfig,
    read,
    refuse,
    refuse_if_set,
    supported,
)
from nanoserve.worker.loading.transformers_files import build_config
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.rope_config import read_rope

_MAX_LAYERS = 4096  # for families that make a list of their layers, before memory is checked
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
# We read these keys ourselves, and accept more values for them than transformers does.
_OWN_KEYS = "dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id"
# These cannot change an answer, so transformers must not refuse a model over their values.
_UNUSED_KEYS = (
    "use_cache",
    "initializer_range",
    "attention_dropout",
    "pretraining_tp",
    "time_step_limit",  # for mamba layers; its infinity is saved in a form that needs decoding
)
# Null turns these features off.
_NULLABLE_KEYS = "sliding_window", "attn_logit_softcapping", "final_logit_softcapping"


def with_defaults(raw: RawConfig, config_class: str, needs_sizes: bool = True) -> dict[str, Any]:
    """The config's fields as transformers reads them, with its defaults and its current names."""
    if isinstance(raw, CompleteConfig):
        return dict(raw)
    # transformers accepts these two in any family's config.
    supported("is_causal", read(raw, "is_causal", bool, True), True)
    refuse_if_set(raw, "per_layer_config")
    # transformers would take a missing size to be that of some published model.
    for key in _SIZES if needs_sizes else ():
        read(raw, key, int)
    # Null means the default, except for _NULLABLE_KEYS and for the number of KV heads.
    passed_on = {
        key: value
        for key, value in raw.items()
        if key not in _OWN_KEYS + _UNUSED_KEYS and (value is not None or key in _NULLABLE_KEYS)
    }
    if needs_sizes and raw.get("num_key_value_heads", 0) is None:
        passed_on["num_key_value_heads"] = raw["num_attention_heads"]
    own = {key: raw.get(key) for key in _OWN_KEYS}
    return {**vars(build_config(config_class, passed_on)), **own}


def text_config(raw: RawConfig) -> RawConfig:
    """The language model's part of a config that also describes a vision or an audio tower."""
    dtypes = {name: raw.get(name) for name in ("dtype", "torch_dtype")}
    text: dict[str, Any] = dtypes | read(raw, "text_config", dict)
    if "tie_word_embeddings" in raw:
        text["tie_word_embeddings"] = bool(raw["tie_word_embeddings"])
    return text


def describe(
    fields: RawConfig,
    has_window: bool = False,
    has_partial_rope: bool = False,
    has_gelu: bool = False,
) -> ModelConfig:
    """Reads the fields that all the families share."""
    if has_gelu:
        supported("hidden_activation", fields["hidden_activation"], "gelu_pytorch_tanh")
    else:
        supported("hidden_act", fields["hidden_act"], "silu")
    hidden_size = read(fields, "hidden_size", int)
    num_heads = read(fields, "num_attention_heads", int)
    head_size = read(fields, "head_dim", int, hidden_size // num_heads)
    max_positions = read(fields, "max_position_embeddings", int)
    rope = read_rope(fields["rope_parameters"], max_positions, head_size, has_partial_rope)
    config = ModelConfig(
        vocab_size=read(fields, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=read(fields, "intermediate_size", int),
        num_layers=read(fields, "num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=read(fields, "num_key_value_heads", int, num_heads),
        head_size=head_size,
        max_positions=max(max_positions, rope.stretched_length),
        norm_epsilon=read(fields, "rms_norm_eps", float),
        tied_embeddings=read(fields, "tie_word_embeddings", bool),
        dtype=read(fields, "dtype", str, "") or read(fields, "torch_dtype", str, "") or None,
        rope=rope,
        activation="gelu_tanh" if has_gelu else "silu",
        qkv_bias=read(fields, "attention_bias", bool, False),
        output_bias=read(fields, "attention_bias", bool, False),
    )
    if has_window and fields["sliding_window"] is not None:
        window = read(fields, "sliding_window", int)
        config = replace(config, window=window, window_layers=_window_layers(fields))
    return config


def read_experts(
    fields: RawConfig,
    count_key: str,
    intermediate_size: int,
    layers: Iterable[int],
    per_token_key: str = "num_experts_per_tok",
) -> Experts:
    """Describes experts with the usual router: a softmax whose chosen scores are normalized."""
    count = read(fields, count_key, int)
    per_token = read(fields, per_token_key, int)
    if per_token > count:
        refuse(per_token_key, f"{count} at most", per_token)
    return Experts(
        count=count, per_token=per_token, intermediate_size=intermediate_size, layers=tuple(layers)
    )


def read_count(fields: RawConfig, key: str) -> int:
    """Reads a count or a size that may be 0, which is also what a missing one means."""
    value = 0 if fields.get(key) is None else fields[key]
    if type(value) is not int or not 0 <= value < 2**31:
        refuse(key, "0 or a positive int", value)
    return value


def read_softcap(fields: RawConfig, key: str) -> float:
    """Null means no cap, which is 0 here."""
    return 0.0 if fields.get(key) is None else read(fields, key, float)


def _window_layers(fields: RawConfig) -> tuple[int, ...]:
    """Every layer has the sliding window, unless `layer_types` says otherwise."""
    check_layers(fields)
    num_layers = fields["num_hidden_layers"]
    layer_types = read(fields, "layer_types", list, ["sliding_attention"] * num_layers)
    for layer_type in layer_types:
        supported("layer type", layer_type, "full_attention", "sliding_attention")
    return tuple(layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention")


def check_layers(raw: RawConfig) -> None:
    """This comes before transformers lists the layers, which would take long for a huge number."""
    if raw.get("num_hidden_layers") is None:
        return
    num_layers = read(raw, "num_hidden_layers", int)
    if num_layers > _MAX_LAYERS:
        refuse("num_hidden_layers", f"{_MAX_LAYERS:,} at most", num_layers)
    if raw.get("layer_types") is not None and len(read(raw, "layer_types", list)) != num_layers:
        refuse("layer_types", f"a list of {num_layers}", raw["layer_types"])
