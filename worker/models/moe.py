"""A mixture-of-experts feed-forward layer."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nanoserve.kernels.interface import Batch, LinearWeight
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.config import Experts, ModelConfig
from nanoserve.worker.models.parts import Parts

# A call multiplies by as many experts as have about this many rows together. All of a long prompt's
# rows at once would take hundreds of megabytes.
_ROWS_PER_CALL = 512


class MixtureOfExperts:
    """Routes each token to a few experts. Every rank holds a shard of every expert.

    The host reads the routing to launch each expert, so on a GPU this layer synchronizes.
    """

    def __init__(self, parts: Parts, config: ModelConfig, experts: Experts, name: str) -> None:
        self._kernels = parts.kernels
        self._group = parts.group
        self._experts = experts
        hidden = Shard.whole(config.hidden_size)
        inner = parts.shard(experts.intermediate_size)
        router = parts.matrix(f"{name}.gate.weight", Shard.whole(experts.count), hidden)
        # The router stays unquantized, because a small error would pick other experts.
        self._router = parts.pack(router, may_quantize=False)
        self.gate_ups: list[LinearWeight] = []
        self._downs: list[LinearWeight] = []
        for index in range(experts.count):
            prefix = f"{name}.experts.{index}"
            gate = parts.projection(f"{prefix}.gate_proj.weight", inner, hidden)
            up = parts.projection(f"{prefix}.up_proj.weight", inner, hidden)
            down = parts.projection(f"{prefix}.down_proj.weight", hidden, inner)
            self.gate_ups.append(parts.fuse(gate, up))
            self._downs.append(parts.pack(down))
        total_bytes = sum(matrix.nbytes for matrix in self.gate_ups + self._downs)
        parts.unread_bytes += total_bytes // experts.count * (experts.count - experts.per_token)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the weights and the ids of each token's experts. Both are [tokens, per_token]."""
        probabilities = self._kernels.linear(x, self._router).float().softmax(dim=1)
        weights, expert_ids = probabilities.topk(self._experts.per_token)
        if self._experts.normalizes_weights:
            weights /= weights.sum(dim=1, keepdim=True)
        return weights, expert_ids

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        per_token = self._experts.per_token
        weights, expert_ids = self.route(x)

        # Sort the (token, expert) pairs by expert, so that each expert's pairs are one slice.
        expert_ids, order = expert_ids.flatten().sort(stable=True)
        token_rows = order // per_token
        weights = weights.flatten()[order, None]
        counts = expert_ids.bincount(minlength=self._experts.count).tolist()
        starts = list(accumulate(counts, initial=0))

        # A token's experts are added in the order of their ids, so the batch cannot change its sum.
        out = torch.zeros_like(x, dtype=torch.float32)
        experts_per_call = max(self._experts.count * _ROWS_PER_CALL // len(token_rows), 1)
        for first in range(0, self._experts.count, experts_per_call):
            experts = slice(first, first + experts_per_call)
            row_starts = list(accumulate(counts[experts], initial=0))
            if row_starts[-1] == 0:
                continue
            pairs = slice(starts[first], starts[first] + row_starts[-1])
            rows = token_rows[pairs]
            inner = kernels.grouped_linear(x, self.gate_ups[experts], row_starts, rows, "silu")
            results = kernels.grouped_linear(inner, self._downs[experts], row_starts)
            results = results * weights[pairs]
            for start, end in pairwise(row_starts):
                if start < end:
                    out.index_add_(0, rows[start:end], results[start:end])
        return self._group.all_reduce(out.to(x.dtype))
