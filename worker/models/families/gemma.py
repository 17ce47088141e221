"""Google's Gemma 2 and Gemma 3."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig, read, supported
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_softcap,
    text_config,
    with_defaults,
)
from nanoserve.worker.models.rope_config import read_rope


def gemma2(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    fields = with_defaults(raw, "Gemma2Config")
    attention_softcap = read_softcap(fields, "attn_logit_softcapping")
    return replace(_describe_gemma(fields), attention_softcap=attention_softcap)


def gemma3(raw: RawConfig) -> ModelConfig:
    """Gemma 3 normalizes queries and keys, and transformers never caps its attention's scores."""
    check_layers(raw)
    # For this family alone, transformers would overlook a RoPE type under its old key.
    if scaling := read(raw, "rope_scaling", dict, {}):
        raw = {**raw, "rope_scaling": {"rope_type": scaling.get("type", "default"), **scaling}}
    # Gemma's larger checkpoints leave out every size that equals the default.
    fields = with_defaults(raw, "Gemma3TextConfig", needs_sizes=False)
    ropes = fields["rope_parameters"]
    fields["rope_parameters"] = ropes["full_attention"]
    config = _describe_gemma(fields)
    window_rope = read_rope(ropes["sliding_attention"], config.max_positions, config.head_size)
    # Longrope and dynamic RoPE recompute a whole sequence, and so cannot differ by layer.
    for rope in filter(None, (config.rope, window_rope)):
        supported("RoPE type", rope.kind, "default", "linear", "llama3", "yarn")
    return replace(config, window_rope=window_rope, qk_norm=True)


def gemma3_without_vision(raw: RawConfig) -> ModelConfig:
    # transformers' class with a vision tower has an LM head of its own, which caps nothing.
    return replace(gemma3(text_config(raw)), logits_softcap=0.0)


def _describe_gemma(fields: RawConfig) -> ModelConfig:
    is_bidirectional = fields.get("use_bidirectional_attention") or None
    supported("use_bidirectional_attention", is_bidirectional, None)
    config = describe(fields, has_window=True, has_gelu=True)
    return replace(
        config,
        attention_scale=read(fields, "query_pre_attn_scalar", float) ** -0.5,
        norm_offset=1.0,
        output_norms=True,
        overflows_float16=True,
        embedding_scale=config.hidden_size**0.5,
        logits_softcap=read_softcap(fields, "final_logit_softcapping"),
    )
