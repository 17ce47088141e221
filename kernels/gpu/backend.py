"""The Triton kernels behind the Kernels interface.

The residual stream is float32; other activations have the model's dtype. Products of floats
go to the vendor's library, through torch.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from nanoserve.kernels.gpu import lora, pointwise, sampling
from nanoserve.kernels.gpu.attention import cache_planes, paged_attention
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.graphs import Graphs, graph_shape
from nanoserve.kernels.gpu.int8 import int8_linear
from nanoserve.kernels.int8 import Weight, vector_bytes
from nanoserve.kernels.interface import (
    Activation,
    Batch,
    BatchShape,
    Heads,
    LoraWeights,
    Matrix,
    Norm,
    SamplingMetadata,
    plain_matrix,
)

_ROW_BLOCK = 1024


class TritonKernels:
    name = "triton"
    batch_invariant = False
    compiles = True
    smallest_block = 16

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = dtype
        self._chip = Chip.of(device)
        self._graphs: Graphs | None = None  # from the first capture on

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.activation_dtype)
        return plain_matrix(weight, bias, self.device)

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: Heads, dtype: torch.dtype
    ) -> list[Tensor]:
        """Each layer's is [keys and values, tokens, KV heads, size], as flash-attn reads it too."""
        shape = (
            num_layers,
            2,
            num_tokens,
            heads.kv,
            vector_bytes(heads.size, dtype) // dtype.itemsize,
        )
        return list(torch.zeros(shape, dtype=dtype, device=self.device))

    def cache_bytes_per_token(self, heads: Heads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * vector_bytes(heads.size, dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        out = table.data.new_empty(len(token_ids), table.inputs, dtype=torch.float32)
        pointwise.embed[len(out), cdiv(table.inputs, _ROW_BLOCK)](
            token_ids,
            table.data,
            table.scales,
            out,
            first_id,
            table.outputs,
            float(scale),
            table.inputs,
            table.span,
            _ROW_BLOCK,
        )
        return out

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.scales is not None:
            return int8_linear(self._chip, x.contiguous(), weight, self.activation_dtype)
        return functional.linear(x.to(self.activation_dtype), weight.data, weight.bias)

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first: int
    ) -> None:
        x = x.to(self.activation_dtype).contiguous()
        lora.add_lora(self._chip, x, weight, slots, out, first)

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        out, size = torch.empty_like(residual, dtype=self.activation_dtype), residual.shape[1]
        block = next_power_of_2(size)
        warps = self._chip.warps(min(block // 8, 1024))
        pointwise.add_rms_norm[(len(out),)](
            update, residual, norm.weight, out, norm.epsilon, size, block, num_warps=warps
        )
        return out

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        size = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), size)
        is_gelu = activation == "gelu_tanh"
        pointwise.gated[len(out), cdiv(size, _ROW_BLOCK)](gate_up, out, is_gelu, size, _ROW_BLOCK)
        return out

    def rotate_and_cache(
        self,
        qkv: Tensor,
        heads: Heads,
        qk_norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> None:
        group = heads.query // heads.kv
        pointwise.rotate_and_cache[len(qkv), heads.kv](
            qkv,
            batch.rotation_rows,
            batch.slot_mapping,
            rotations if rotations.shape[1] else None,
            *cache_planes(cache),
            *([norm.weight for norm in qk_norms] if qk_norms else [None, None]),
            qk_norms[0].epsilon if qk_norms else 0.0,
            GROUP=group,
            KV_HEADS=heads.kv,
            SIZE=heads.size,
            ROTATED=rotations.shape[1],
            GROUP_BLOCK=next_power_of_2(group),
            HALF_BLOCK=next_power_of_2(heads.size // 2),
            num_warps=1,
        )

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        return paged_attention(self._chip, qkv, heads, cache, batch)

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        width = logits.shape[1]
        pointwise.mask[len(rows), cdiv(width, _ROW_BLOCK)](logits, rows, allowed, width, _ROW_BLOCK)

    def sample(self, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
        sampling.sample(self._chip, logits, draws, out)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        return graph_shape(shape, largest)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":  # Triton's interpreter
            return step
        self._graphs = self._graphs or Graphs(self.device)
        return self._graphs.capture(step)

    def drop_captures(self) -> None:
        if self._graphs:
            self._graphs.drop()
