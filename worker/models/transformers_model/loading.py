"""Gives a skeleton its weights: in our kernels' layers where it can, and otherwise in torch."""

import re

import torch
from torch import Tensor, nn

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.experts import build_experts, is_experts
from nanoserve.worker.models.transformers_model.linear import KernelLinear, is_plain_linear
from nanoserve.worker.models.transformers_model.sharding import Split, plan_splits
from nanoserve.worker.models.transformers_model.skeleton import Skeleton
from nanoserve.worker.models.transformers_model.tensors import StoredTensors
from nanoserve.worker.models.transformers_model.vocabulary import replace_vocabulary


def load_weights(parts: Parts, config: ModelConfig, skeleton: Skeleton) -> None:
    model = skeleton.model
    tensors = StoredTensors(parts, skeleton)
    # transformers knows of tensors that published checkpoints have and the model does not use.
    for pattern in r"\.position_ids$", *(model._keys_to_ignore_on_load_unexpected or ()):
        parts.ignore(pattern)
    _compute_buffers(parts, skeleton)

    modules = skeleton.body_modules()
    stored_names = {
        name: stored_name
        for name, module in modules
        if is_plain_linear(name, module) and (stored_name := tensors.stored_module(name))
    }
    splits = plan_splits(parts, skeleton, stored_names.__contains__)
    has_experts = any(is_experts(module) for _, module in modules)
    if parts.group.tp_size > 1 and not splits and not has_experts:
        problem = f"transformers has no tp_plan that splits {skeleton.architecture}"
        message = f"tensor_parallel_size is {parts.group.tp_size}, and {problem}"
        raise NanoserveError(Reason.INVALID_SETTING, message)

    replace_vocabulary(parts, config, skeleton, tensors)
    for name, module in modules:
        if name in stored_names:
            linear = KernelLinear(parts, stored_names[name], module, splits.get(name))
            model.set_submodule(name, linear)
        elif is_experts(module):
            model.set_submodule(name, build_experts(parts, tensors, name, module))
    _load_other_tensors(parts, skeleton, tensors, splits)


def _compute_buffers(parts: Parts, skeleton: Skeleton) -> None:
    """Has transformers fill in the buffers that follow from the config, such as RoPE's."""
    model = skeleton.model
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if skeleton.is_for_text(name):
            _assign(model, name, torch.zeros_like(buffer, device=parts.kernels.device))
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def _load_other_tensors(
    parts: Parts, skeleton: Skeleton, tensors: StoredTensors, splits: dict[str, Split]
) -> None:
    """Loads norms, routers and whatever else runs in torch."""
    model = skeleton.model
    may_be_missing = model._keys_to_ignore_on_load_missing or ()
    loaded: dict[str, Tensor] = {}
    for name, empty in model.state_dict().items():
        source = tensors.source_of(name)
        is_optional = any(re.search(pattern, name) for pattern in may_be_missing)
        is_computed = source not in tensors and is_optional and not empty.is_meta
        if is_computed or not skeleton.is_for_text(name):
            continue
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
