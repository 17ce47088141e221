"""What a model's constructor is given, and what the runner expects of the model."""

from typing import Protocol

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.matrices import FusedMatrix, LinearWeight, Matrix
from nanoserve.kernels.quantized import Weight, concat_outputs, dequantize, round_to_int8
from nanoserve.kernels.rounding import round_to_int4
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.distributed.shards import Shard, split
from nanoserve.worker.loading.lora import Adapters
from nanoserve.worker.loading.weights import Weights
from nanoserve.worker.models.kv_cache import KVCache
from nanoserve.worker.models.naming import DELTA_NET_GATES
from nanoserve.worker.models.rope_config import Rope
from nanoserve.worker.models.rotary import rotation_table


class Parts:
    """The context in which a model is built, which every layer's constructor takes.

    It loads this rank's shards of the tensors, and holds what all the layers share.
    Plug-ins may use `has`, `ignore`, `shard` and `tensor`. The rest is for the built-in layers.
    """

    def __init__(
        self,
        *,
        weights: Weights,
        kernels: Kernels,
        group: RankGroup,
        kv_cache: KVCache,
        adapters: Adapters | None,
        layers: range,
        dtype: torch.dtype,
        max_seq_len: int,
        quantization: str | None,
        is_compute_bound: bool,
    ) -> None:
        """`quantization` is what float weights are rounded to as they load: int8 or int4.

        `is_compute_bound` says that the model never decodes. `fuse` passes it to `Kernels.pack`.
        """
        self.weights = weights
        self.kernels = kernels
        self.group = group
        self.kv_cache = kv_cache
        self.adapters = adapters
        self.layers = layers  # those of this rank's pipeline stage
        self.dtype = dtype
        self.max_seq_len = max_seq_len
        self._quantization = quantization
        self._is_compute_bound = is_compute_bound
        self._rotations: dict[str, Tensor] = {}

        # These fill up while the model is built.
        self.matrix_names: dict[str, None] = {}  # an ordered set of the matrices that were read
        self.ignored: list[str] = []
        self.packed_bytes = 0
        self.unread_bytes = 0  # the part of packed_bytes that a step of one token does not read

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor."""
        return name in self.weights

    def ignore(self, pattern: str) -> None:
        """Lets the tensors whose names contain a match of this regular expression stay unread."""
        self.ignored.append(pattern)

    def shard(self, total: int) -> Shard:
        """This rank's even share of a dimension."""
        return Shard(split(total, self.group.tp_size, self.group.tp_rank), total)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Reads a whole tensor, as float32 on the device."""
        stored = self.weights.read(name, shape, range(shape[0]))
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def matrix(self, name: str, outputs: Shard, inputs: Shard, transposed: bool = False) -> Weight:
        """Reads a weight as [outputs, inputs]. Only one of the two may be sharded.

        `transposed` is for a checkpoint that stores it as [inputs, outputs], as GPT-2's does.
        """
        rows, columns = (inputs, outputs) if transposed else (outputs, inputs)
        self.matrix_names[name] = None
        shape = rows.total, columns.total
        stored = self.weights.read_matrix(name, shape, rows.part, columns.part)
        return dequantize(stored).T if transposed else stored

    def projection(
        self, name: str, outputs: Shard, inputs: Shard, transposed: bool = False
    ) -> Weight:
        """Reads a linear layer's weight as `matrix` does, and applies the quantization int4.

        What stays a float here gets 8 bits in `pack`. That is the vocabulary, whose errors go
        straight into the logits, and attention's values and a delta net's gates, which are small
        and very sensitive.
        """
        return self._apply_int4(name, self.matrix(name, outputs, inputs, transposed))

    def stacked_projection(
        self,
        name: str,
        index: int,
        count: int,
        outputs: Shard,
        inputs: Shard,
        transposed: bool = False,
    ) -> Weight:
        """Like `projection`, for one of the matrices in a tensor of [count, outputs, inputs]."""
        self.matrix_names[name] = None
        shape = count, outputs.total, inputs.total
        weight = self.weights.read_stacked_matrix(
            name, shape, index, outputs.part, inputs.part, transposed
        )
        return self._apply_int4(name, weight)

    def _apply_int4(self, name: str, weight: Weight) -> Weight:
        is_sensitive = name.endswith((".v_proj.weight", *DELTA_NET_GATES))
        if self._quantization == "int4" and not is_sensitive and isinstance(weight, Tensor):
            return round_to_int4(weight.to(self.kernels.device, self.dtype))
        return weight

    def number(self, name: str) -> float:
        """Reads a tensor of one element. The meta device has no values, so there it is 1."""
        stored = self.weights.read(name, (1,), range(1))
        return 1.0 if stored.is_meta else float(stored)

    def vector(self, name: str, shard: Shard) -> Tensor:
        return self.weights.read(name, (shard.total,), shard.part).to(torch.float32, copy=True)

    def convert(self, weight: Weight, may_quantize: bool = True) -> Weight:
        """Gives a float weight the model's dtype, and 8 bits if the model is being quantized."""
        if isinstance(weight, Tensor):
            weight = weight.to(self.dtype)
            if self._quantization and may_quantize:
                weight = round_to_int8(weight.to(self.kernels.device))
        return weight

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        may_quantize: bool = True,
        is_compute_bound: bool = False,
    ) -> Matrix:
        """Converts a weight to the kernels' layout."""
        packed = self.kernels.pack(self.convert(weight, may_quantize), bias, is_compute_bound)
        self.packed_bytes += packed.nbytes
        return packed

    def fuse(self, *weights: Weight, bias: Tensor | None = None) -> LinearWeight:
        """Packs projections of one input side by side. `bias` covers all their outputs."""
        converted = [each.to(self.dtype) if isinstance(each, Tensor) else each for each in weights]
        segments = []
        first_output = 0
        for weight in concat_outputs(converted):
            outputs = len(weight) if isinstance(weight, Tensor) else weight.outputs
            own_bias = None if bias is None else bias[first_output : first_output + outputs]
            segments.append(self.pack(weight, own_bias, is_compute_bound=self._is_compute_bound))
            first_output += outputs
        return segments[0] if len(segments) == 1 else FusedMatrix(tuple(segments))

    def rotations(self, rope: Rope | None, head_size: int) -> Tensor:
        """The RoPE table, which layers share. Without `rope` it is empty, and nothing rotates."""
        key = repr((rope, head_size))
        if key not in self._rotations:
            table = torch.empty(0, 0)
            if rope and rope.rotary_fraction:
                table = rotation_table(rope, head_size, self.max_seq_len)
            self._rotations[key] = table.to(self.kernels.device)
        return self._rotations[key]


class _LogitsSource(Protocol):
    """The part of a `Vocabulary` that the runner calls. A plug-in's is given only `hidden`."""

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor | None: ...


class Model(Protocol):
    """The built-in decoder or a plug-in's model. It is built as `Model(parts, config)`."""

    @property
    def vocabulary(self) -> _LogitsSource: ...

    def __call__(self, batch: Batch) -> Tensor:
        """Returns the final hidden state of every token: [tokens, hidden size]."""
