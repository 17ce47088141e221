"""The built-in model families. Each is a function that describes it to the decoder in decoder.py.

To add a family, write such a function and list it in FAMILIES. If the family needs something new,
give ModelConfig a field for it, and have the decoder read that field.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nanoserve.worker.loading.config_fields import (
    CompleteConfig,
    RawConfig,
    read,
    refuse,
    supported,
)
from nanoserve.worker.loading.transformers_files import build_config
from nanoserve.worker.models.config import Experts, ModelConfig, read_rope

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
_UNUSED_KEYS = "use_cache", "initializer_range", "attention_dropout", "pretraining_tp"


def llama(raw: RawConfig) -> ModelConfig:
    fields = _with_defaults(raw, "LlamaConfig")
    return replace(_describe(fields), mlp_bias=read(fields, "mlp_bias", bool))


def mistral(raw: RawConfig) -> ModelConfig:
    return _describe(_with_defaults(raw, "MistralConfig"), has_window=True)


def qwen2(raw: RawConfig) -> ModelConfig:
    _check_layers(raw)
    config = _describe(_with_defaults(raw, "Qwen2Config"), has_window=True)
    return replace(config, qkv_bias=True, output_bias=False)


def qwen3(raw: RawConfig) -> ModelConfig:
    _check_layers(raw)
    config = _describe(_with_defaults(raw, "Qwen3Config"), has_window=True)
    return replace(config, qk_norm=True)


def qwen3_moe(raw: RawConfig) -> ModelConfig:
    _check_layers(raw)
    fields = _with_defaults(raw, "Qwen3MoeConfig")
    config = _describe(fields, has_window=True)
    sparse_step = read(fields, "decoder_sparse_step", int)
    dense_layers = read(fields, "mlp_only_layers", list)
    sparse_layers = range(sparse_step - 1, config.num_layers, sparse_step)
    experts = Experts(
        count=read(fields, "num_local_experts", int),
        per_token=read(fields, "num_experts_per_tok", int),
        intermediate_size=read(fields, "moe_intermediate_size", int),
        normalizes_weights=read(fields, "norm_topk_prob", bool),
        layers=tuple(layer for layer in sparse_layers if layer not in dense_layers),
    )
    if experts.per_token > experts.count:
        refuse("num_experts_per_tok", f"{experts.count} at most", experts.per_token)
    return replace(config, qk_norm=True, experts=experts)


def phi3(raw: RawConfig) -> ModelConfig:
    fields = _with_defaults(raw, "Phi3Config")
    config = _describe(fields, has_window=True, has_partial_rope=True)
    return replace(config, fused_projections=True)


def gemma3(raw: RawConfig) -> ModelConfig:
    _check_layers(raw)
    for name in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
        supported(name, raw.get(name) or None, None)
    # For this family alone, transformers would overlook a RoPE type under its old key.
    if scaling := read(raw, "rope_scaling", dict, {}):
        raw = {**raw, "rope_scaling": {"rope_type": scaling.get("type", "default"), **scaling}}
    # Gemma's larger checkpoints leave out every size that equals the default.
    fields = _with_defaults(raw, "Gemma3TextConfig", needs_sizes=False)
    ropes = fields["rope_parameters"]
    fields["rope_parameters"] = ropes["full_attention"]
    config = _describe(fields, has_window=True, has_gelu=True)
    window_rope = read_rope(ropes["sliding_attention"], config.max_positions, config.head_size)
    # Longrope recomputes a whole sequence, so it cannot apply to only some layers.
    for rope in filter(None, (config.rope, window_rope)):
        supported("RoPE type", rope.kind, "default", "linear", "llama3", "yarn")
    return replace(
        config,
        window_rope=window_rope,
        qk_norm=True,
        attention_scale=read(fields, "query_pre_attn_scalar", float) ** -0.5,
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
    )


def gemma3_without_vision(raw: RawConfig) -> ModelConfig:
    dtypes = {name: raw.get(name) for name in ("dtype", "torch_dtype")}
    text_config = dtypes | read(raw, "text_config", dict)
    if "tie_word_embeddings" in raw:
        text_config["tie_word_embeddings"] = bool(raw["tie_word_embeddings"])
    return gemma3(text_config)


# By the name in config.json's `architectures`.
FAMILIES: Mapping[str, Callable[[RawConfig], ModelConfig]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Phi3ForCausalLM": phi3,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3_without_vision,
}


def _with_defaults(raw: RawConfig, config_class: str, needs_sizes: bool = True) -> dict[str, Any]:
    """The config's fields as transformers reads them, with its defaults and its current names."""
    if isinstance(raw, CompleteConfig):
        return dict(raw)
    # transformers would take a missing size to be that of some published model.
    for key in _SIZES if needs_sizes else ():
        read(raw, key, int)
    # Null means the default, except that it turns off the window and grouped-query attention.
    passed_on = {
        key: value
        for key, value in raw.items()
        if key not in _OWN_KEYS + _UNUSED_KEYS and (value is not None or key == "sliding_window")
    }
    if needs_sizes and raw.get("num_key_value_heads", 0) is None:
        passed_on["num_key_value_heads"] = raw["num_attention_heads"]
    own = {key: raw.get(key) for key in _OWN_KEYS}
    return {**vars(build_config(config_class, passed_on)), **own}


def _describe(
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
    # Qwen's instructions for YaRN leave max_position_embeddings at the original length.
    if rope.kind == "yarn":
        stretched = rope.scaling["factor"] * rope.scaling["original_max_position_embeddings"]
        max_positions = max(max_positions, int(min(stretched, 2**31 - 1)))
    config = ModelConfig(
        vocab_size=read(fields, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=read(fields, "intermediate_size", int),
        num_layers=read(fields, "num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=read(fields, "num_key_value_heads", int, num_heads),
        head_size=head_size,
        max_positions=max_positions,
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


def _window_layers(fields: RawConfig) -> tuple[int, ...]:
    """Every layer has the sliding window, unless `layer_types` says otherwise."""
    _check_layers(fields)
    num_layers = fields["num_hidden_layers"]
    layer_types = read(fields, "layer_types", list, ["sliding_attention"] * num_layers)
    for layer_type in layer_types:
        supported("layer type", layer_type, "full_attention", "sliding_attention")
    return tuple(layer for layer, kind in enumerate(layer_types) if kind == "sliding_attention")


def _check_layers(raw: RawConfig) -> None:
    """This comes before transformers lists the layers, which would take long for a huge number."""
    if raw.get("num_hidden_layers") is None:
        return
    num_layers = read(raw, "num_hidden_layers", int)
    if num_layers > _MAX_LAYERS:
        refuse("num_hidden_layers", f"{_MAX_LAYERS:,} at most", num_layers)
    if raw.get("layer_types") is not None and len(read(raw, "layer_types", list)) != num_layers:
        refuse("layer_types", f"a list of {num_layers}", raw["layer_types"])
