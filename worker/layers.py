"""The layers that hide sharding: each loads this rank's part, and acts as the whole."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.kernels.interface import Kernels, Matrix, Norm
from nanoserve.worker.rank_group import RankGroup, split
from nanoserve.worker.weights import Weights


@dataclass(frozen=True)
class Shard:
    """The part of a dimension that this rank holds."""

    part: range
    total: int

    def times(self, factor: int) -> "Shard":
        return Shard(range(self.part.start * factor, self.part.stop * factor), self.total * factor)


@dataclass
class Parts:
    """What layers are made from."""

    weights: Weights
    kernels: Kernels
    group: RankGroup
    dtype: torch.dtype
    packed_bytes: int = 0  # so far

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        matrix = self.kernels.pack(weight, bias)
        self.packed_bytes += matrix.data.nbytes
        return matrix

    def shard(self, total: int) -> Shard:
        return Shard(self.group.share(total), total)

    def rows(self, name: str, outputs: Shard, inputs: int) -> Tensor:
        return self.weights.read(name, (outputs.total, inputs), outputs.part).to(self.dtype)

    def vector(self, name: str, shard: Shard) -> Tensor:
        return self.weights.read(name, (shard.total,), shard.part).to(torch.float32, copy=True)

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        weight = self.vector(f"{name}.weight", Shard(range(size), size))
        return Norm(weight.to(self.kernels.device), epsilon)


def shard_heads(num_heads: int, num_kv_heads: int, rank: int, size: int) -> tuple[Shard, Shard]:
    """A rank's query heads, and the KV heads that they read."""
    group = num_heads // num_kv_heads
    if size <= num_kv_heads:
        kv = Shard(split(num_kv_heads, size, rank), num_kv_heads)
        return kv.times(group), kv
    # Several ranks hold a copy of one KV head, and share out its queries.
    head = rank * num_kv_heads // size
    copies = split(size, num_kv_heads, head)
    queries = split(group, len(copies), rank - copies.start)
    held = range(head * group + queries.start, head * group + queries.stop)
    return Shard(held, num_heads), Shard(range(head, head + 1), num_kv_heads)


class ColumnParallelLinear:
    """Projections of one input, fused. Each rank computes its own share of their outputs."""

    def __init__(self, parts: Parts, inputs: int, outputs: Mapping[str, Shard], bias: bool) -> None:
        self._kernels = parts.kernels
        rows = [parts.rows(f"{name}.weight", shard, inputs) for name, shard in outputs.items()]
        biases = [parts.vector(f"{name}.bias", shard) for name, shard in outputs.items() if bias]
        self._weight = parts.pack(torch.cat(rows), torch.cat(biases) if bias else None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._weight)


class RowParallelLinear:
    """Each rank multiplies its own share of the inputs, and the ranks add up their results."""

    def __init__(self, parts: Parts, name: str, inputs: Shard, outputs: int, bias: bool) -> None:
        self._kernels, self._group = parts.kernels, parts.group
        weight = parts.weights.read(f"{name}.weight", (outputs, inputs.total), inputs.part, dim=1)
        whole = parts.vector(f"{name}.bias", Shard(range(outputs), outputs)) if bias else None
        once = whole if parts.group.rank == 0 else None
        self._weight = parts.pack(weight.to(parts.dtype), once)

    def __call__(self, x: Tensor) -> Tensor:
        return self._group.sum(self._kernels.linear(x, self._weight))


class Vocabulary:
    """The embedding and the output layer. Each rank holds a share of the tokens."""

    def __init__(
        self, parts: Parts, embedding: str, output: str, size: int, width: int, tied: bool
    ) -> None:
        self._kernels, self._group = parts.kernels, parts.group
        self._tokens = parts.shard(size)
        names = [f"{embedding}.weight", f"{output}.weight"]
        if tied:  # either name may stand for both; as in transformers, two that differ stay apart
            names = [name for name in names if name in parts.weights] or names
        tables = [parts.rows(name, self._tokens, width) for name in names]
        self._embedding: Matrix = parts.pack(tables[0])
        shared = tied and (len(tables) == 1 or torch.equal(*tables))
        self._output = self._embedding if shared else parts.pack(tables[1])
        self.lookup_bytes = 0 if shared else self._embedding.data.nbytes  # no step reads them all

    def embed(self, token_ids: Tensor) -> Tensor:
        held = self._kernels.embed(token_ids, self._embedding, self._tokens.part.start)
        return self._group.sum(held)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """None except on rank 0, which samples."""
        held = self._kernels.linear(hidden, self._output)
        return self._group.gather_columns(held, self._tokens.total)
