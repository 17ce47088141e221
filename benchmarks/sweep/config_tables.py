"""The values with which `small_configs` shrinks a config, by the names that configs use."""

from typing import Any

Fields = dict[str, Any]

# The vocabulary has the special tokens first, and then a token for each byte.
NUM_SPECIAL_TOKENS = 16
VOCAB_SIZE = NUM_SPECIAL_TOKENS + 256
_WINDOW = 12  # shorter than the prompts, and no multiple of the block size


def _each(value: int, names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), value)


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
        """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input
        encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size codebook_size""",
    ),
    # The residual stream, and the widths that must equal it.
    **_each(
        64,
        """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size
        attention_hidden_size word_embed_proj_dim lru_width out_hidden_size projection_dim
        input_embedding_size output_embedding_size backbone_hidden_size ple_embed_dim
        encoder_hidden_size vision_hidden_size projector_hidden_size projection_hidden_size
        text_hidden_size output_channels output_dim mm_embed_dim output_proj_dims
        pronunciation_embed_dim shape_embed_dim""",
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

# By model type, the changes that the rules above cannot work out. They apply after those rules.
OVERRIDES: dict[str, Fields] = {}
