"""Small random checkpoints of the families with several kinds of layer, as they are published.

transformers writes them, and `oracle` in checkpoints.py loads any of them. Every norm, bias, sink,
decay and scalar is disturbed, so that a mistake with any of them shows in the logits.
"""

import torch
import transformers

from tests.support.checkpoints import SIZES, edit_weights, save_tokenizer

WINDOW = 21
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

_GEMMA4 = {
    "family": "gemma4_text",
    "sliding_window": WINDOW,
    "global_head_dim": 24,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 9.0,
    "pad_token_id": 0,  # the multimodal classes need one
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
}
_MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
_QWEN3_5 = _QWEN | {"rope_parameters": _QWEN["rope_parameters"] | _MROPE}
_QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 36,
    "shared_expert_intermediate_size": 45,
}
# The options of each checkpoint's text config. `family` is its model type.
HYBRIDS = {
    "gpt-oss": {
        "family": "gpt_oss",
        "sliding_window": WINDOW,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 36,
        "swiglu_limit": 2.0,  # low enough to clamp these activations
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            "rope_theta": 500.0,
            "truncate": False,
            "original_max_position_embeddings": 64,
        },
    },
    # Like E2B: embeddings for each layer, and two last layers that read the caches of 1 and 2.
    "gemma4-shared": {
        **_GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
    },
    # Like 26B-A4B.
    "gemma4-moe": {
        **_GEMMA4,
        **_KEYS_AS_VALUES,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 36,
    },
    # Like 12B. 31B is the same model in the other classes.
    "gemma4-unified": {**_GEMMA4, **_KEYS_AS_VALUES, "family": "gemma4_unified_text"},
    "qwen3.5": {**_QWEN3_5, "family": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3.5-moe": {**_QWEN3_5, **_QWEN_EXPERTS, "family": "qwen3_5_moe_text"},
    "qwen3-next": {**_QWEN, **_QWEN_EXPERTS, "family": "qwen3_next", "mlp_only_layers": [1]},
}
RECURRENT = [name for name, options in HYBRIDS.items() if LINEAR in options.get("layer_types", ())]

_TOWER = {"hidden_size": 8, "intermediate_size": 8}
_QWEN_TOWERS = {"vision_config": _TOWER | {"depth": 1, "num_heads": 1, "patch_size": 2}}
_GEMMA_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
# For a text model that is published inside a multimodal one: that model's type, and its towers.
_WRAPPERS = {
    "gemma4_text": (
        "gemma4",
        {
            "vision_config": _TOWER | _GEMMA_HEADS | {"num_hidden_layers": 1, "patch_size": 2},
            "audio_config": {
                "hidden_size": 8,
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "output_proj_dims": 8,
            },
        },
    ),
    "gemma4_unified_text": (
        "gemma4_unified",
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
            "audio_config": {},
        },
    ),
    "qwen3_5_text": ("qwen3_5", _QWEN_TOWERS),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_TOWERS),
}


def save_hybrid(folder, name, dtype=torch.float32, with_towers=False, **overrides):
    """Saves one of HYBRIDS, and returns its path. `overrides` replace options of its text config.

    `with_towers` nests the model in its multimodal class, if it has one, and adds the tensors that
    the makers' files hold and no model uses.
    """
    options = SIZES | HYBRIDS[name] | overrides
    family = options.pop("family")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    if with_towers and family in _WRAPPERS:
        wrapper, towers = _WRAPPERS[family]
        is_tied = config.tie_word_embeddings
        both = transformers.AutoConfig.for_model(
            wrapper, text_config=config, tie_word_embeddings=is_tied, **towers
        )
        model = transformers.AutoModelForImageTextToText.from_config(both)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    _disturb(model, family)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    if with_towers:
        edit_weights(folder, lambda tensors: tensors.update(_unused_tensors(config, dtype)))
    return str(folder)


def _disturb(model, family):
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or tensor.ndim == 0:
            continue
        is_zero_centred = family.startswith("qwen") and ".linear_attn." not in name
        if name.endswith(("layer_scalar", "per_expert_scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith("router.scale"):
            tensor.normal_(8, 2)  # Gemma's router divides by sqrt(hidden size)
        elif name.endswith(".sinks"):
            tensor.normal_(2, 2)
        elif name.endswith("A_log"):
            # Some heads forget within a few tokens, and others remember hundreds.
            tensor.copy_(torch.linspace(-6, 0, len(tensor)) + torch.randn(len(tensor)) / 4)
        elif name.endswith(("dt_bias", "conv1d.weight")):
            tensor.normal_(0, 0.5)
        elif family.startswith("gemma") and name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.normal_(0.6, 0.1)  # Gemma 4 does not scale its scores
        else:
            tensor.normal_(1 if "norm" in name and not is_zero_centred else 0, 0.2)


def _unused_tensors(config, dtype):
    """Qwen's head for multi-token prediction, and the projections of Gemma's shared layers."""
    names = ["mtp.fc", "mtp.layers.0.mlp.up_proj"] if config.model_type.startswith("qwen") else []
    num_layers = config.num_hidden_layers
    for layer in range(num_layers - getattr(config, "num_kv_shared_layers", 0), num_layers):
        attention = f"model.language_model.layers.{layer}.self_attn"
        names += [f"{attention}.{module}" for module in ("k_proj", "v_proj", "k_norm")]
    return {f"{name}.weight": torch.ones(8, 8, dtype=dtype) for name in names}
