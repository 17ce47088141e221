"""The built-in families: each turns its config.json into a description for the one decoder."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from nanoserve.worker.loading.config_fields import read, read_rope, refuse, supported
from nanoserve.worker.models.config import Experts, ModelConfig

Raw = Mapping[str, Any]

_MAX_LAYERS = 4096
# Gemma 3's larger checkpoints leave out whatever has these values.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


def llama(raw: Raw) -> ModelConfig:
    config = _plain({"max_position_embeddings": 2048, **raw})
    return replace(config, mlp_bias=read(raw, "mlp_bias", bool, False))


def mistral(raw: Raw) -> ModelConfig:
    raw = {"max_position_embeddings": 131072, "sliding_window": 4096, **raw}
    return _with_window(_plain(raw), raw, lambda layer: True)


def qwen2(raw: Raw) -> ModelConfig:
    return replace(_qwen(raw), qkv_bias=True, output_bias=False)


def qwen3(raw: Raw) -> ModelConfig:
    return replace(_qwen({"head_dim": 128, **raw}), qk_norm=True)


def qwen3_moe(raw: Raw) -> ModelConfig:
    config = _qwen({**raw, "max_window_layers": 0})
    step, dense = read(raw, "decoder_sparse_step", int, 1), read(raw, "mlp_only_layers", list, [])
    experts = Experts(
        count=read(raw, "num_experts", int, raw.get("num_local_experts")),
        per_token=read(raw, "num_experts_per_tok", int),
        intermediate_size=read(raw, "moe_intermediate_size", int),
        normalizes_weights=read(raw, "norm_topk_prob", bool, False),
        layers=tuple(i for i in _layers(config) if i not in dense and (i + 1) % step == 0),
    )
    if experts.per_token > experts.count:
        refuse("num_experts_per_tok", f"{experts.count} at most", experts.per_token)
    return replace(config, qk_norm=True, experts=experts)


def phi3(raw: Raw) -> ModelConfig:
    raw = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, **raw}
    scaling = read(raw, "rope_scaling", dict, {})
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its first names
        raw["rope_scaling"] = scaling | {"rope_type": "longrope"}
    config = _with_window(_plain(raw, has_partial_rope=True), raw, lambda layer: True)
    return replace(config, fused_projections=True)


def gemma3(raw: Raw) -> ModelConfig:
    raw = {**_GEMMA3_DEFAULTS, **raw}
    activation = raw.get("hidden_activation", "gelu_pytorch_tanh")
    supported("hidden_activation", activation, "gelu_pytorch_tanh")
    for name in "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention":
        supported(name, raw.get(name) or None, None)
    ropes, period = (
        read(raw, "rope_parameters", dict, {}),
        read(raw, "sliding_window_pattern", int, 6),
    )
    config = _plain(raw | {"rope_parameters": ropes.get("full_attention"), "hidden_act": "silu"})
    local = {"rope_parameters": ropes.get("sliding_attention"), "rope_scaling": None}
    config = replace(
        _with_window(config, raw, lambda layer: (layer + 1) % period != 0),
        window_rope=read_rope(
            raw | local | {"rope_theta": raw["rope_local_base_freq"]}, config.head_size
        ),
        qk_norm=True,
        query_scale=(config.head_size / read(raw, "query_pre_attn_scalar", float)) ** 0.5,
        activation="gelu_tanh",
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
    )
    for rope in filter(
        None, (config.rope, config.window_rope)
    ):  # longrope needs one for all layers
        supported("RoPE type", rope.kind, "default", "linear", "llama3", "yarn")
    return config


def gemma3_without_vision(raw: Raw) -> ModelConfig:
    dtypes = {name: raw.get(name) for name in ("dtype", "torch_dtype")}
    tied = {name: raw[name] for name in ["tie_word_embeddings"] if name in raw}
    return gemma3(dtypes | read(raw, "text_config", dict) | tied)


FAMILIES: Mapping[str, Callable[[Raw], ModelConfig]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "Qwen3MoeForCausalLM": qwen3_moe,
    "Phi3ForCausalLM": phi3,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3_without_vision,
}


def _plain(raw: Raw, has_partial_rope: bool = False) -> ModelConfig:
    supported("hidden_act", raw.get("hidden_act", "silu"), "silu")
    hidden_size, num_heads = read(raw, "hidden_size", int), read(raw, "num_attention_heads", int)
    head_size = read(raw, "head_dim", int, hidden_size // num_heads)
    rope = read_rope(raw, head_size, has_partial_rope)
    longest = read(raw, "max_position_embeddings", int)
    if rope.kind == "yarn":  # Qwen's instructions for it leave max_position_embeddings as it was
        stretched = rope.scaling["factor"] * rope.scaling["original_max_position_embeddings"]
        longest = max(longest, int(min(stretched, 2**31 - 1)))
    return ModelConfig(
        vocab_size=read(raw, "vocab_size", int),
        hidden_size=hidden_size,
        intermediate_size=read(raw, "intermediate_size", int),
        num_layers=read(raw, "num_hidden_layers", int),
        num_heads=num_heads,
        num_kv_heads=read(raw, "num_key_value_heads", int, num_heads),
        head_size=head_size,
        max_positions=longest,
        norm_epsilon=read(raw, "rms_norm_eps", float, 1e-6),
        tied_embeddings=read(raw, "tie_word_embeddings", bool, False),
        dtype=read(raw, "dtype", str, "") or read(raw, "torch_dtype", str, "") or None,
        rope=rope,
        qkv_bias=read(raw, "attention_bias", bool, False),
        output_bias=read(raw, "attention_bias", bool, False),
    )


def _qwen(raw: Raw) -> ModelConfig:
    raw = {"max_position_embeddings": 32768, "sliding_window": 4096, **raw}
    if not read(raw, "use_sliding_window", bool, False):
        return _plain(raw)
    first = 0 if raw.get("max_window_layers") == 0 else read(raw, "max_window_layers", int, 28)
    return _with_window(_plain(raw), raw, lambda layer: layer >= first)


def _with_window(config: ModelConfig, raw: Raw, slides: Callable[[int], bool]) -> ModelConfig:
    """`slides` decides for each layer, unless the file lists them."""
    if raw.get("sliding_window") is None:
        return config
    usual = ["sliding_attention" if slides(i) else "full_attention" for i in _layers(config)]
    if len(kinds := read(raw, "layer_types", list, usual)) != config.num_layers:
        refuse("layer_types", f"a list of {config.num_layers}", kinds)
    for kind in kinds:
        supported("layer type", kind, "full_attention", "sliding_attention")
    layers = tuple(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
    return replace(config, window=read(raw, "sliding_window", int), window_layers=layers)


def _layers(config: ModelConfig) -> range:
    if config.num_layers > _MAX_LAYERS:
        refuse("num_hidden_layers", f"{_MAX_LAYERS:,} at most", config.num_layers)
    return range(config.num_layers)
