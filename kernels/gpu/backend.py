"""The GPU back end, which launches the Triton kernels in this folder."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from nanoserve.kernels.batch import Batch, BatchShape, SamplingMetadata
from nanoserve.kernels.gpu import encoder, lora, pointwise, rope, sampling
from nanoserve.kernels.gpu.attention import paged_attention
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.delta_net.launch import delta_net
from nanoserve.kernels.gpu.experts import routing as routing_kernels
from nanoserve.kernels.gpu.experts.products import multiply_by_experts
from nanoserve.kernels.gpu.experts.stacks import StackedExperts, stack_experts
from nanoserve.kernels.gpu.graphs import CudaGraphs, graph_shape
from nanoserve.kernels.gpu.quantized.dequantize import dequantize_rows
from nanoserve.kernels.gpu.quantized.linear import quantized_linear
from nanoserve.kernels.gpu.quantized.matrix import BlockedMatrix, pack_blocks
from nanoserve.kernels.int8 import cached_head_bytes
from nanoserve.kernels.layer_types import (
    Activation,
    AttentionHeads,
    AttentionParams,
    ClampedSwiGLU,
    DeltaNetParams,
    ExpertActivation,
    LayerNormParams,
    LayerStates,
    NormParams,
    PointwiseActivation,
    PoolingMode,
    Routing,
    RoutingParams,
    SharedExpertOutput,
)
from nanoserve.kernels.matrices import (
    ExpertWeights,
    FusedMatrix,
    LinearWeight,
    LoraWeights,
    Matrix,
    pack_row_major,
)
from nanoserve.kernels.quantized import Weight

_POINTWISE_BLOCK = 1024  # A program of a pointwise kernel takes this many elements of a row.


class TritonKernels:
    """Implements `Kernels` on a GPU, or on a CPU under Triton's interpreter.

    The residual stream is float32, and other activations have the model's dtype. Linear layers with
    float weights go through torch to the vendor's BLAS library.
    """

    name = "triton"
    batch_invariant = False
    needs_warmup = True
    min_block_size = 16

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.activation_dtype = dtype
        self._chip = Chip.of(device)
        self._graphs: CudaGraphs | None = None  # The first capture creates it.

    def pack(
        self, weight: Weight, bias: Tensor | None = None, is_compute_bound: bool = False
    ) -> Matrix:
        if bias is not None:
            bias = bias.to(self.device, self.activation_dtype)
        if isinstance(weight, Tensor):
            return pack_row_major(weight, bias, self.device)
        if bias is None:
            bias = torch.zeros(weight.outputs, dtype=self.activation_dtype, device=self.device)
        # The copy is aligned even if `bias` is a slice, so it needs no kernel variant of its own.
        return pack_blocks(self._chip, weight, bias.clone())

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * cached_head_bytes(heads.size, dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        if isinstance(table, BlockedMatrix):
            return dequantize_rows(self._chip, table, token_ids, torch.float32, first_id, scale)
        out = table.data.new_empty(len(token_ids), table.inputs, dtype=torch.float32)
        grid = (len(out), cdiv(table.inputs, _POINTWISE_BLOCK))
        pointwise.embed[grid](
            token_ids,
            table.data,
            out,
            first_id,
            table.outputs,
            float(scale),
            SIZE=table.inputs,
            BLOCK=_POINTWISE_BLOCK,
        )
        return out

    def add_embeddings(self, x: Tensor, table: Tensor, ids: Tensor) -> None:
        encoder.add_embeddings(self._chip, x, table, ids)

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        gate: Activation | None = None,
        activation: PointwiseActivation | None = None,
    ) -> Tensor:
        x = x.to(self.activation_dtype)
        if isinstance(weight, FusedMatrix):
            out = self._linear_into_one_output(x, weight.segments)
        elif isinstance(weight, BlockedMatrix):
            out = self._linear_into_one_output(x, [weight])
        else:
            out = functional.linear(x, weight.data, weight.bias)
        if activation:
            grid = (len(out), cdiv(weight.outputs, _POINTWISE_BLOCK))
            pointwise.activate[grid](out, weight.outputs, activation, BLOCK=_POINTWISE_BLOCK)
        return self.act_and_mul(out, gate) if gate else out

    def _linear_into_one_output(self, x: Tensor, segments: Sequence[Matrix]) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(len(x), sum(segment.outputs for segment in segments))
        first_output = 0
        for segment in segments:
            if isinstance(segment, BlockedMatrix):
                quantized_linear(self._chip, x, segment, out, first_output)
            else:
                columns = out.narrow(1, first_output, segment.outputs)
                columns.copy_(functional.linear(x, segment.data, segment.bias))
            first_output += segment.outputs
        return out

    def stack_experts(
        self, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
    ) -> ExpertWeights:
        return stack_experts(gate_ups, downs, self.activation_dtype)

    def route(self, logits: Tensor, params: RoutingParams) -> Routing:
        return routing_kernels.route(logits.contiguous(), params)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing,
        activation: ExpertActivation,
        shared: SharedExpertOutput | None = None,
    ) -> Tensor:
        """An expert id that is out of range contributes nothing."""
        assert isinstance(weights, StackedExperts)
        x = x.to(self.activation_dtype).contiguous()
        if len(x) == 0:
            return x
        routing = Routing(routing.weights.contiguous(), routing.expert_ids.contiguous())
        num_experts = len(weights.downs)
        pairs = routing_kernels.sort_pairs(self._chip, routing.expert_ids, num_experts)
        gate_up = multiply_by_experts(self._chip, x, weights.gate_up_stacks, pairs)
        inner = self.act_and_mul(gate_up, activation)
        del gate_up  # The next product then reuses its memory.
        terms = multiply_by_experts(self._chip, inner, weights.down_stacks, pairs)
        return routing_kernels.sum_experts(terms, routing, num_experts, shared)

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
    ) -> None:
        x = x.to(self.activation_dtype).contiguous()
        lora.add_lora(self._chip, x, weight, slots, out, first_column)

    def add_rms_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        norm: NormParams,
        update_scale: float = 1,
        sum_scale: float = 1,
    ) -> Tensor:
        out = torch.empty_like(residual, dtype=self.activation_dtype)
        size = residual.shape[1]
        block = next_power_of_2(size)
        num_threads = min(block // 8, 1024)
        pointwise.add_rms_norm[(len(out),)](
            update,
            residual,
            norm.weight,
            out,
            norm.epsilon,
            float(update_scale),
            float(sum_scale),
            SIZE=size,
            BLOCK=block,
            num_warps=self._chip.num_warps(num_threads),
        )
        return out

    def add_layer_norm(
        self, update: Tensor | None, residual: Tensor, norm: LayerNormParams
    ) -> Tensor:
        return encoder.add_layer_norm(self._chip, update, residual, norm, self.activation_dtype)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        size = len(columns)
        out = x.new_empty(len(x), size, dtype=self.activation_dtype)
        grid = (len(out), cdiv(size, _POINTWISE_BLOCK))
        pointwise.take_columns[grid](x, columns, out, x.shape[1], size, BLOCK=_POINTWISE_BLOCK)
        return out

    def apply_gate(
        self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu_tanh"]
    ) -> Tensor:
        size = x.shape[1]
        out = torch.empty_like(x, dtype=self.activation_dtype)
        grid = (len(out), cdiv(size, _POINTWISE_BLOCK))
        pointwise.apply_gate[grid](
            x, gate, out, size, ACTIVATION=activation, BLOCK=_POINTWISE_BLOCK
        )
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        num_rows, width = logits.shape
        grid = (num_rows, cdiv(width, _POINTWISE_BLOCK))
        pointwise.soft_cap[grid](logits, float(cap), width, BLOCK=_POINTWISE_BLOCK)

    def act_and_mul(self, gate_up: Tensor, activation: ExpertActivation) -> Tensor:
        size = gate_up.shape[1] // 2
        out = gate_up.new_empty(len(gate_up), size)
        grid = (len(out), cdiv(size, _POINTWISE_BLOCK))
        if isinstance(activation, ClampedSwiGLU):
            alpha = float(activation.alpha)
            limit = float(activation.limit)
            pointwise.clamped_swiglu[grid](gate_up, out, alpha, limit, size, BLOCK=_POINTWISE_BLOCK)
        else:
            pointwise.act_and_mul[grid](
                gate_up, out, ACTIVATION=activation, SIZE=size, BLOCK=_POINTWISE_BLOCK
            )
        return out

    def rope_and_cache(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        qk_norms: tuple[NormParams, NormParams] | None,
        rope_table: Tensor,
        cache: Tensor,
        batch: Batch,
        value_norm: NormParams | None = None,
    ) -> None:
        rope.rope_and_cache(self._chip, qkv, heads, qk_norms, rope_table, cache, batch, value_norm)

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        return paged_attention(self._chip, qkv, heads, params, cache, batch)

    def encoder_attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        scale: float,
        position_bias: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        return encoder.encoder_attention(self._chip, qkv, heads, scale, position_bias, batch)

    def pool(self, hidden: Tensor, starts: Tensor, ends: Tensor, mode: PoolingMode) -> Tensor:
        return encoder.pool(hidden, starts, ends, mode)

    def l2_normalize(self, x: Tensor) -> Tensor:
        return encoder.l2_normalize(self._chip, x)

    def delta_net(
        self, x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch
    ) -> Tensor:
        return delta_net(self._chip, x.to(self.activation_dtype), params, states, batch)

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        width = logits.shape[1]
        grid = (len(rows), cdiv(width, _POINTWISE_BLOCK))
        pointwise.apply_token_bitmask[grid](logits, rows, bitmask, width, BLOCK=_POINTWISE_BLOCK)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        sampling.sample(self._chip, logits, metadata, out)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        return graph_shape(shape, largest)

    def run_once(self, step: Callable[[], Tensor]) -> Tensor:
        return step()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        if self.device.type != "cuda":  # Triton's interpreter has no graphs.
            return step
        if self._graphs is None:
            self._graphs = CudaGraphs(self.device)
        return self._graphs.capture(step)

    def drop_captures(self) -> None:
        if self._graphs is not None:
            self._graphs.drop()
