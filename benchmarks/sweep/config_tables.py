"""The values with which `small_configs` shrinks a config, by the names that configs use."""

from typing import Any

Fields = dict[str, Any]

# The vocabulary has the special tokens first, and then a token for each byte.
NUM_SPECIAL_TOKENS = 16
VOCAB_SIZE = NUM_SPECIAL_TOKENS + 256
_WINDOW = 12  # shorter than the prompts, and no multiple of the block size


def _each(value: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), value)


def _mrope(*sections: int) -> Fields:
    return {"rope_parameters": {"mrope_section": list(sections)}}


# The first of these that a config has gives the length of its lists with an entry for each layer.
LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "decoder_layers",
    "encoder_layers",
    "num_decoder_layers",
    "num_encoder_layers",
    "num_blocks",
    "layers",
    "depth",
)
# Each of these lists the indices of some layers.
LAYER_INDEX_LISTS = (
    "cross_attention_layers",
    "full_attn_idxs",
    "hybrid_layer_ids",
    "index_layers",
    "mlp_only_layers",
    "moe_layers",
    "rope_scaling_layers",
)

# An integer field, or each integer in a list, is lowered to its limit.
LIMITS = {
    **_each(
        VOCAB_SIZE,
        """decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size num_embeddings""",
    ),
    # The residual stream, and the widths that must equal it.
    **_each(
        64,
        """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size
        attention_hidden_size word_embed_proj_dim lru_width out_hidden_size projection_dim
        input_embedding_size output_embedding_size backbone_hidden_size ple_embed_dim
        encoder_hidden_size vision_hidden_size projector_hidden_size projection_hidden_size
        text_hidden_size output_channels output_dim mm_embed_dim output_proj_dims
        pronunciation_embed_dim shape_embed_dim adapter_in_dim adapter_out_dim
        adapter_input_size adapter_output_size codebook_dim codebook_size hidden_sizes""",
    ),
    # MLPs.
    **_each(
        96,
        """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        decoder_ffn_dim encoder_ffn_dim d_ff d_inner dff dim_ff feed_forward_size mlp_dim
        first_dense_intermediate_size mlp_only_intermediate_size alignment_intermediate_size
        merged_hidden_size prefix_dense_intermediate_size""",
    ),
    # Attention.
    **_each(
        4,
        """num_attention_heads num_attention_heads_per_layer num_heads n_head n_heads
        attention_heads decoder_attention_heads encoder_attention_heads num_decoder_attention_heads
        num_encoder_attention_heads swa_num_attention_heads num_sliding_attention_heads
        index_n_heads index_num_heads indexer_n_heads""",
    ),
    **_each(
        2,
        """num_key_value_heads num_kv_heads swa_num_key_value_heads num_global_key_value_heads
        num_query_groups o_groups""",
    ),
    **_each(
        16,
        """head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim v_head_dim
        qk_nope_head_dim index_head_dim indexer_head_dim""",
    ),
    **_each(8, "rotary_dim qk_rope_head_dim"),
    **_each(24, "qk_head_dim query_pre_attn_scalar"),
    **_each(32, "kv_lora_rank q_lora_rank o_lora_rank"),
    **_each(
        _WINDOW,
        """sliding_window sliding_window_size window_size attention_window_size local_attention
        attention_chunk_size keep_window_size index_topk floor_scale log_scaling_n_floor""",
    ),
    # Experts.
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_each(
        2,
        """num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts n_group
        num_expert_group""",
    ),
    **_each(1, "topk_group first_k_dense_replace num_dense_layers"),
    **_each(32, "moe_intermediate_size expert_ffn_hidden_size moe_hidden_size"),
    **_each(
        64,
        """shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim
        shared_intermediate_size moe_shared_expert_intermediate_size""",
    ),
    # Layers with a state.
    **_each(8, "mamba_n_heads mamba_num_heads mamba_dt_rank time_step_rank"),
    **_each(4, "linear_num_heads linear_num_value_heads"),
    **_each(2, "linear_num_key_heads n_groups"),
    **_each(
        16,
        """mamba_d_head mamba_head_dim mamba_headdim mamba_d_state ssm_state_size state_size
        mamba_chunk_size chunk_size linear_head_dim linear_key_head_dim linear_value_head_dim""",
    ),
    # Every second layer is of the other kind.
    **_each(
        2,
        """sliding_window_pattern _sliding_window_pattern global_attn_every_n_layers
        global_attention_every_n_layers no_rope_layer_interval attn_layer_period layer_group_size
        max_window_layers""",
    ),
    **_each(1, "attn_layer_offset"),
    # The rest.
    **_each(32, "base_channels latent_channels"),
    **_each(16, "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank"),
}

# The defaults of these are 1, or caps that a small model never reaches, so they would go untested.
SCALARS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 6.0,
    "swiglu_limit": 2.0,
}

_ALTERNATING = ["sliding_attention", "full_attention"] * 2
_FIRST_DENSE = ["dense", "sparse", "sparse", "sparse"]
_GEMMA4_EXPERTS = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_ZAMBA = {"attention_hidden_size": 128, "layers_block_type": ["linear_attention", "hybrid"] * 2}
# By model type, the changes that the rules above cannot work out. They apply after those rules.
OVERRIDES: dict[str, Fields] = {
    # The defaults of these lack something that the published models have, or cannot be built.
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass_text": {
        "layer_types": _ALTERNATING,
        "rope_parameters": {
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            },
            "full_attention": None,
        },
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 2.0, "kv_n_heads": 2},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": _FIRST_DENSE},
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},
    "diffusion_gemma_text": _GEMMA4_EXPERTS,
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "gemma4_text": {"enable_moe_block": True, **_GEMMA4_EXPERTS},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/7",
        "spatial_target_layers": [0, 1, 2, 3],
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 8, "moe_topk": 2},
    "hunyuan_vl_text": {"head_dim": 16, **_mrope(2, 2, 2, 2)},
    "laguna": {"layer_types": _ALTERNATING},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mellum": {"layer_types": _ALTERNATING},
    "ministral": {"head_dim": 16, "layer_types": _ALTERNATING},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": _WINDOW,
        "indexer_compress_ratio": 4,
    },
    "step3p5": {"sliding_window": _WINDOW},
    "xmod": {"default_language": "en_XX"},
    # In these, some sizes must agree with others.
    "apertus1p5": {"image_token_offset": VOCAB_SIZE - 128, "audio_token_offset": VOCAB_SIZE - 64},
    "blt": {
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {"head_dim": 40},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {
        "layer_types": ["sliding_attention", *_ALTERNATING],
        "num_kv_shared_layers": 2,
    },
    "glm5_next_text": {"index_kpool": 4},
    "kolibri1_1": {"index_num_heads": 2},
    "mamba2": {"num_heads": 8, "head_dim": 16},
    "molmo2": {"adapter_config": {"vision_feature_layer": [0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [0]}},
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local"] * 4},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "zamba": {**_ZAMBA, "attention_head_dim": 32},
    "zamba2": {
        **_ZAMBA,
        "attention_head_dim": 32,
        "hybrid_layer_ids": [1, 3],
        "num_key_value_heads": 4,
    },
    # Multimodal RoPE divides half of a head among time, height and width.
    "cosmos3_edge_text": _mrope(4, 2, 2),
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2),
    "glm4v_moe_text": _mrope(2, 1, 1),
    "glm4v_text": _mrope(2, 3, 3),
    "glm_ocr_text": _mrope(2, 3, 3),
    "hy_v4_vl_text": _mrope(2, 1, 1),
    "paddleocr_vl_text": _mrope(2, 3, 3),
    "qwen2_5_omni_text": _mrope(2, 3, 3),
    "qwen2_5_vl_text": _mrope(2, 3, 3),
    "qwen2_vl_text": _mrope(2, 3, 3),
}
