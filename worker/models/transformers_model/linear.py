"""The module that takes the place of transformers' linear layers."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from nanoserve.kernels.batch import Batch
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.layers import ColumnParallelLinear, RowParallelLinear
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.matching import match_linear
from nanoserve.worker.models.transformers_model.sharding import Split
from nanoserve.worker.models.transformers_model.step import running_step

# Routers stay in floats. They are tiny, and a small error would pick other experts.
_ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")


def is_plain_linear(name: str, module: nn.Module) -> bool:
    if _ROUTER.search(name):
        return False
    if type(module) in (nn.Linear, Conv1D):
        return True
    return isinstance(module, nn.Linear) and match_linear(module)


def weight_placeholder(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Models look at a weight's dtype and device. One that computes with it fails at start-up."""
    return torch.empty(0, dtype=dtype, device=device)


def as_rows(x: Tensor, dtype: torch.dtype, batch: Batch) -> Tensor:
    """Returns `x` as the kernels take it: contiguous [rows, features]."""
    rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
    if batch.has_adapters and rows.shape[0] != batch.positions.shape[0]:
        raise ValueError("a linear layer does not take one row for each token, as LoRA needs")
    return rows


class KernelLinear(nn.Module):
    """A linear layer on our kernels, with its quantization, its LoRA weights and its shard."""

    def __init__(
        self, parts: Parts, stored_name: str, original: nn.Module, split: Split | None
    ) -> None:
        super().__init__()
        transposed = isinstance(original, Conv1D)
        shape = original.get_parameter("weight").shape
        self.out_features, self.in_features = reversed(shape) if transposed else shape
        self.weight = weight_placeholder(parts.kernels.device, parts.kernels.activation_dtype)
        self._group = parts.group
        self._style, self._shard = split or Split("whole", Shard.whole(self.out_features))

        has_bias = original.bias is not None
        self._multiply: Callable[[Tensor, Batch], Tensor]
        if self._style.startswith("rowwise"):
            self._multiply = RowParallelLinear(
                parts, stored_name, self._shard, self.out_features, has_bias, transposed
            )
        else:
            outputs = [(stored_name, self._shard)]
            self._multiply = ColumnParallelLinear(
                parts, self.in_features, outputs, has_bias, transposed
            )

    def forward(self, x: Tensor) -> Tensor:
        part = self._shard.part
        if x.numel() == 0:  # An expert may get no tokens, on all the ranks alike.
            width = len(part) if self._style == "colwise" else self.out_features
            return x.new_empty(*x.shape[:-1], width)
        if self._style == "rowwise_split_input":
            x = x[..., part.start : part.stop]
        batch = running_step.get().batch
        out = self._multiply(as_rows(x, self.weight.dtype, batch), batch)
        if self._style == "colwise_gather_output":
            padding = part.start, self._shard.total - part.stop
            out = self._group.all_reduce(functional.pad(out, padding))
        return out.view(*x.shape[:-1], -1).to(x.dtype)
