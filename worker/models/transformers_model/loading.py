"""Gives a skeleton its weights: in our kernels' layers where it can, and otherwise in torch."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.experts import (
    FusedExperts,
    LoopedExperts,
    build_experts,
    is_experts,
)
from nanoserve.worker.models.transformers_model.fusions import KernelMlp, KernelRmsNorm
from nanoserve.worker.models.transformers_model.linear import (
    KernelLinear,
    is_plain_linear,
    weight_placeholder,
)
from nanoserve.worker.models.transformers_model.matching import (
    MLP_PROJECTIONS,
    match_gated_mlp,
    match_rms_norm,
)
from nanoserve.worker.models.transformers_model.sharding import Split, plan_splits
from nanoserve.worker.models.transformers_model.skeleton import Skeleton
from nanoserve.worker.models.transformers_model.tensors import StoredTensors
from nanoserve.worker.models.transformers_model.vocabulary import replace_vocabulary

# Ranks split these whatever the tp_plan says.
_SPLIT_MODULES = FusedExperts, LoopedExperts, KernelMlp


def load_weights(parts: Parts, config: ModelConfig, skeleton: Skeleton) -> None:
    model = skeleton.model
    tensors = StoredTensors(parts, skeleton)
    # transformers knows of tensors that published checkpoints have and the model does not use.
    for pattern in r"\.position_ids$", *(model._keys_to_ignore_on_load_unexpected or ()):
        parts.ignore(pattern)
    _compute_buffers(parts, skeleton)

    # The checkpoint's names for the linear layers that can run on our kernels.
    linears = {
        name: stored_name
        for name, module in skeleton.body_modules()
        if is_plain_linear(name, module) and (stored_name := tensors.stored_module(name))
    }
    splits = plan_splits(parts, skeleton, linears.keys())

    def build_replacement(name: str, module: nn.Module) -> nn.Module | None:
        if name in linears:
            return KernelLinear(parts, linears[name], module, splits.get(name))
        if is_experts(module):
            return build_experts(parts, tensors, name, module)
        projections = [linears.get(f"{name}.{each}", "") for each in MLP_PROJECTIONS]
        if all(projections) and (activation := match_gated_mlp(module)):
            return KernelMlp(parts, module, projections, activation)
        if "Norm" in type(module).__name__ and (norm := match_rms_norm(module)):
            return KernelRmsNorm(parts, tensors.read(tensors.source_of(f"{name}.weight")), *norm)
        return None

    replace_vocabulary(parts, config, skeleton, tensors)
    _replace_modules(skeleton.body_name, skeleton.body, build_replacement)
    _load_other_tensors(parts, skeleton, tensors, splits)

    is_split = splits or any(isinstance(each, _SPLIT_MODULES) for each in model.modules())
    if parts.group.tp_size > 1 and not is_split:
        problem = f"transformers has no tp_plan that splits {skeleton.architecture}"
        message = f"tensor_parallel_size is {parts.group.tp_size}, and {problem}"
        raise NanoserveError(Reason.INVALID_SETTING, message)


def _replace_modules(
    name: str, module: nn.Module, build: Callable[[str, nn.Module], nn.Module | None]
) -> None:
    """Goes from the top down, so that a whole MLP is replaced rather than its linear layers."""
    for attribute, child in list(module.named_children()):
        child_name = f"{name}.{attribute}".removeprefix(".")
        replacement = build(child_name, child)
        if replacement is None:
            _replace_modules(child_name, child, build)
        else:
            setattr(module, attribute, replacement)


def _compute_buffers(parts: Parts, skeleton: Skeleton) -> None:
    """Has transformers fill in the buffers that follow from the config, such as RoPE's."""
    model = skeleton.model
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if skeleton.is_for_text(name):
            _assign(model, name, torch.zeros_like(buffer, device=parts.kernels.device))
    # transformers leaves alone whatever has this mark.
    towers = [module for name, module in model.named_modules() if not skeleton.is_for_text(name)]
    for each in *model.parameters(), *towers:
        vars(each)["_is_hf_initialized"] = True
    model.initialize_weights()


def _load_other_tensors(
    parts: Parts, skeleton: Skeleton, tensors: StoredTensors, splits: dict[str, Split]
) -> None:
    """Loads norms, routers and whatever else runs in torch."""
    model = skeleton.model
    may_be_missing = model._keys_to_ignore_on_load_missing or ()
    loaded: dict[str, Tensor] = {}
    for name, empty in model.state_dict().items():
        if not skeleton.is_for_text(name):
            # A model takes its device from its first parameter, which may be a tower's.
            _assign(model, name, weight_placeholder(parts.kernels.device, empty.dtype))
            continue
        source = tensors.source_of(name)
        is_optional = any(re.search(pattern, name) for pattern in may_be_missing)
        if is_optional and source not in tensors and not empty.is_meta:
            continue  # It is a buffer that has been computed.
        if source not in loaded:
            tensor = tensors.read(source)
            if split := splits.get(name):
                tensor = tensor[split.shard.part.start : split.shard.part.stop]
            loaded[source] = tensor.to(
                parts.kernels.device, _dtype_of(model, name, empty), copy=True
            )
            parts.packed_bytes += loaded[source].nbytes
        _assign(model, name, loaded[source])


def _dtype_of(model: nn.Module, name: str, empty: Tensor) -> torch.dtype:
    """A model lists the tensors, such as a router's, that must stay in float32."""
    patterns = model._get_dtype_plan(empty.dtype)  # type: ignore[operator]
    is_listed = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
    return torch.float32 if is_listed else empty.dtype


def _assign(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    is_parameter = attribute in module._parameters
    setattr(
        module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
    )
