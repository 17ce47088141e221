"""GLM-4.5 and GLM-4.6."""

from typing import ClassVar

from gguf import ExpertGatingFuncType

from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    expert_counts,
    has_qkv_bias,
    partial_rope,
    shared_fields,
    without_mtp_layers,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import TensorLocator


def glm4_moe(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    keys.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    fields = without_mtp_layers(keys, shared_fields(keys, tensors)) | expert_counts(keys)
    return fields | {
        "architectures": ["Glm4MoeForCausalLM"],
        "rope_parameters": partial_rope(keys, fields),
        "attention_bias": has_qkv_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "first_k_dense_replace": keys.read_optional("leading_dense_block_count", int),
        "n_routed_experts": fields["num_local_experts"],
        "n_shared_experts": keys.read_optional("expert_shared_count", int),
        "moe_intermediate_size": keys.read("expert_feed_forward_length", int),
        "n_group": keys.read_optional("expert_group_count", int) or 1,
        "topk_group": keys.read_optional("expert_group_used_count", int) or 1,
        "norm_topk_prob": keys.read("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.read_optional("expert_weights_scale", float) or 1.0,
    }


class GlmLocator(TensorLocator):
    """Finds the router's selection bias."""

    _RENAMED: ClassVar = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
