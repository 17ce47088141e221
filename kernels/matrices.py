"""The weights of linear layers, experts and LoRA adapters, as a back end holds them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.kernels.quantized import QuantizedWeight, Weight

LORA_RANK_PADDING = 16


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight and bias, as `Kernels.pack` prepared them for one back end.

    A back end that keeps more for a quantized weight has a subclass for it.
    """

    data: Tensor  # The weight [outputs, inputs], in the back end's own layout.
    outputs: int
    inputs: int
    bias: Tensor | None  # [outputs]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class FusedMatrix:
    """Projections of one input that are stored in different types, with their outputs in a row."""

    segments: tuple[Matrix, ...]

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)

    @property
    def inputs(self) -> int:
        return self.segments[0].inputs

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)


LinearWeight = Matrix | FusedMatrix


@dataclass(frozen=True)
class RowMajorQuantized(Matrix):
    """A quantized matrix that is kept in the form in which it was read. `data` is its codes."""

    weight: QuantizedWeight

    @property
    def nbytes(self) -> int:
        factors = self.weight.scales + self.weight.offsets
        return self.data.nbytes + sum(factor.values.nbytes for factor in factors)


def pack_row_major(weight: Weight, bias: Tensor | None, device: torch.device) -> Matrix:
    """Packs a weight for a back end that needs no special layout.

    The weight is always copied, so that the model does not depend on a memory-mapped file.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    if isinstance(weight, Tensor):
        return Matrix(copy(weight), len(weight), weight.shape[1], bias)
    copied = weight.map_tensors(copy)
    return RowMajorQuantized(copied.codes, weight.outputs, weight.inputs, bias, copied)


@dataclass(frozen=True)
class LoraWeights:
    """One projection's LoRA matrices, stacked over all the adapter slots.

    The last two dimensions of `down` and `up` are padded to a multiple of LORA_RANK_PADDING. For an
    adapter of LoRA rank r, the rows from r up to the next such multiple are zero. Later rows are
    undefined.
    """

    down: Tensor  # [slots, max LoRA rank, inputs]: LoRA's A.
    up: Tensor  # [slots, max LoRA rank, outputs]: LoRA's B, transposed and already scaled.
    lora_ranks: Tensor  # int32 [slots]: 0 where the adapter does not target this projection.
    outputs: int  # The number of outputs, without padding.


@dataclass(frozen=True)
class ExpertWeights:
    """The gated MLPs of one mixture-of-experts layer, as `Kernels.stack_experts` prepared them.

    All experts have the same shape, but their matrices may be stored in different types. A back end
    that needs more than the matrices, such as a table of their addresses, has a subclass for it.
    """

    # Each is [2 * inner size, hidden size], with the gate first. Any matrix may have a bias.
    gate_ups: tuple[LinearWeight, ...]
    downs: tuple[Matrix, ...]  # Each is [hidden size, inner size].
