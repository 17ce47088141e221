"""Z.ai's GLM-4 with experts, which is the architecture of GLM-4.5 and GLM-4.6."""

from dataclasses import replace

from nanoserve.worker.loading.config_fields import RawConfig, read, refuse
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.families.reading import (
    check_layers,
    describe,
    read_count,
    read_experts,
    with_defaults,
)
from nanoserve.worker.models.naming import MlpNames, TensorNames

_NAMES = TensorNames(shared_expert=MlpNames("mlp.shared_experts"))
_MAX_MTP_LAYERS = 64


def glm4_moe(raw: RawConfig) -> ModelConfig:
    check_layers(raw)
    fields = with_defaults(raw, "Glm4MoeConfig")
    config = describe(fields, has_partial_rope=True)
    expert_size = read(fields, "moe_intermediate_size", int)
    layers = range(read_count(fields, "first_k_dense_replace"), config.num_layers)
    experts = replace(
        read_experts(fields, "n_routed_experts", expert_size, layers),
        scoring="sigmoid",
        normalizes_weights=read(fields, "norm_topk_prob", bool),
        scale=read(fields, "routed_scaling_factor", float),
        has_selection_bias=True,
        num_groups=read(fields, "n_group", int),
        groups_per_token=read(fields, "topk_group", int),
        # The checkpoint stores its shared experts as one wider MLP.
        shared_size=read_count(fields, "n_shared_experts") * expert_size,
    )
    _check_groups(experts)
    num_mtp_layers = read_count(fields, "num_nextn_predict_layers")
    if num_mtp_layers > _MAX_MTP_LAYERS:
        refuse("num_nextn_predict_layers", f"{_MAX_MTP_LAYERS} at most", num_mtp_layers)
    return replace(
        config,
        output_bias=False,
        qk_norm=read(fields, "use_qk_norm", bool),
        experts=experts,
        tensor_names=_NAMES,
        num_mtp_layers=num_mtp_layers,
    )


def _check_groups(experts: Experts) -> None:
    if experts.count % experts.num_groups:
        refuse("n_group", f"a divisor of the {experts.count} experts", experts.num_groups)
    if experts.groups_per_token > experts.num_groups:
        refuse("topk_group", f"{experts.num_groups} at most", experts.groups_per_token)
    num_candidates = experts.count // experts.num_groups * experts.groups_per_token
    if experts.per_token > num_candidates:
        limit = f"{num_candidates} at most, as its groups have no more"
        refuse("num_experts_per_tok", limit, experts.per_token)
