"""What a model is made from, and what the runner asks of it."""

from typing import Protocol

import torch
from torch import Tensor

from nanoserve.kernels.int8 import Int8Weight, Weight, as_float, stack_int8
from nanoserve.kernels.interface import Batch, Kernels, Matrix, Norm
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.loading.lora import Adapters
from nanoserve.worker.loading.weights import Weights
from nanoserve.worker.models.config import Rope
from nanoserve.worker.models.rotary import rotation_table


class Parts:
    """Reads a model's tensors for one rank. `has`, `ignore`, `shard` and `tensor` are public."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        group: RankGroup,
        dtype: torch.dtype,
        max_seq_len: int,
        adapters: Adapters | None,
        quantizes: bool,
        layers: range,
    ) -> None:
        self.weights, self.kernels, self.group, self.dtype = weights, kernels, group, dtype
        self.adapters = adapters
        self.layers = layers  # of this rank's stage
        self.caches: list[Tensor] = []  # for those; the runner fills it
        self.matrix_names: dict[str, None] = {}  # that were read
        self.ignored: list[str] = []
        self.packed_bytes = 0
        self.unread_bytes = 0  # of those, what a step of one token does not read
        self._max_seq_len, self._quantizes = max_seq_len, quantizes
        self._rotations: dict[str, Tensor] = {}

    def has(self, name: str) -> bool:
        return name in self.weights

    def ignore(self, pattern: str) -> None:
        """Tensors whose names hold a match of this regular expression may stay unread."""
        self.ignored.append(pattern)

    def shard(self, total: int) -> Shard:
        """This rank's even share."""
        return Shard(self.group.shard_range(total), total)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """The whole of it, in float32, on the device."""
        stored = self.weights.read(name, shape, range(shape[0]))
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: Shard, inputs: Shard, transposed: bool = False) -> Weight:
        """[outputs, inputs], of which one at most is sharded."""
        rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
        shape, self.matrix_names[name] = (rows.total, columns.total), None
        stored = self.weights.read_matrix(name, shape, rows.part, columns.part)
        return as_float(stored).T if transposed else stored

    def vector(self, name: str, shard: Shard) -> Tensor:
        return self.weights.read(name, (shard.total,), shard.part).to(torch.float32, copy=True)

    def pack(self, *pieces: Weight, bias: Tensor | None = None, may_round: bool = True) -> Matrix:
        """One below the other. Stored int8 that the kernels cannot take as it is becomes floats."""
        weight: Weight | None = stack_int8(pieces)
        if weight is None:
            floats = [as_float(each).to(self.dtype) for each in pieces]
            weight = torch.cat(floats) if len(floats) > 1 else floats[0]
            if self._quantizes and may_round:
                weight = Int8Weight.nearest(weight.to(self.kernels.device))
        matrix = self.kernels.pack(weight, bias)
        self.packed_bytes += matrix.nbytes
        return matrix

    def norm(
        self, name: str, size: int, epsilon: float, offset: float = 0, scale: float = 1
    ) -> Norm:
        return Norm((self.tensor(f"{name}.weight", size) + offset) * scale, epsilon)

    def rotations(self, rope: Rope | None, head_size: int) -> Tensor:
        """Shared by the layers. Without `rope`, no part of a head turns."""
        if (key := repr(rope)) not in self._rotations:
            table = (
                rotation_table(rope, head_size, self._max_seq_len) if rope else torch.empty(0, 0)
            )
            self._rotations[key] = table.to(self.kernels.device)
        return self._rotations[key]


class _Logits(Protocol):
    def logits(self, hidden: Tensor) -> Tensor | None: ...


class Model(Protocol):
    """Built as `Model(parts, config)`."""

    @property
    def vocabulary(self) -> _Logits: ...

    def __call__(self, batch: Batch) -> Tensor:
        """The final hidden state of every token: [tokens, hidden size]."""
