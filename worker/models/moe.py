"""A feed-forward layer in which each token takes a few of many experts."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nanoserve.kernels.interface import Batch
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.parts import Parts


class MixtureOfExperts:
    """Every rank holds a share of every expert. The host decides what runs, so a GPU waits here."""

    def __init__(self, parts: Parts, config: ModelConfig, experts: Experts, name: str) -> None:
        self._kernels, self._group, self._experts = parts.kernels, parts.group, experts
        width, inner = Shard.whole(config.hidden_size), parts.shard(experts.intermediate_size)
        gate = parts.matrix(f"{name}.gate.weight", Shard.whole(experts.count), width)
        self._router = parts.pack(gate, may_round=False)  # a small error would change the experts
        self._weights, before = [], parts.packed_bytes
        for own in (f"{name}.experts.{i}" for i in range(experts.count)):
            halves = [parts.matrix(f"{own}.{n}_proj.weight", inner, width) for n in ("gate", "up")]
            down = parts.matrix(f"{own}.down_proj.weight", width, inner)
            self._weights.append((parts.pack(*halves), parts.pack(down)))
        idle = experts.count - experts.per_token
        parts.unread_bytes += (parts.packed_bytes - before) // experts.count * idle

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels, experts = self._kernels, self._experts
        chances = kernels.linear(x, self._router).float().softmax(dim=1)
        weights, chosen = chances.topk(experts.per_token)
        if experts.normalizes_weights:
            weights /= weights.sum(dim=1, keepdim=True)
        chosen, order = chosen.flatten().sort(stable=True)
        tokens, weights = order // experts.per_token, weights.flatten()[order, None]
        bounds = pairwise(accumulate(chosen.bincount().tolist(), initial=0))
        out = torch.zeros_like(x, dtype=torch.float32)
        # In the experts' order, so that a token's sum is the same in any batch.
        for (start, end), (gate_up, down) in zip(bounds, self._weights, strict=False):
            if start < end:
                rows = tokens[start:end]
                inner = kernels.gated(kernels.linear(x[rows], gate_up), "silu")
                out.index_add_(0, rows, kernels.linear(inner, down) * weights[start:end])
        return self._group.all_reduce(out.to(x.dtype))
