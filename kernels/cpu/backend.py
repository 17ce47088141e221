"""The CPU back end, which calls the C++ kernels in this folder.

The keywords of each call are the fields of the kernel's C++ struct.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch, BatchShape, SamplingMetadata
from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
from nanoserve.kernels.cpu.arguments import Arguments, check_shape, span_of_blocks
from nanoserve.kernels.cpu.delta_net import delta_net_fields
from nanoserve.kernels.cpu.experts import (
    IndexedExperts,
    check_token_shapes,
    index_experts,
    routing_fields,
)
from nanoserve.kernels.cpu.library import KernelLibrary
from nanoserve.kernels.cpu.matrices import MatrixPacker, PanelMatrix, segments_of
from nanoserve.kernels.host_memory import ActivationPool, non_owning_view
from nanoserve.kernels.int8 import cached_head_bytes
from nanoserve.kernels.interface import MIN_L2_NORM
from nanoserve.kernels.layer_types import (
    MAX_HEAD_SIZE,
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
from nanoserve.kernels.matrices import ExpertWeights, LinearWeight, LoraWeights, Matrix
from nanoserve.kernels.quantized import Weight, round_up

_HEAD_PADDING = 16  # It equals kHeadPadding in kv_cache.h.
# These are the values of Gate in kernel.h.
_GATE_CODES = {None: 0, "silu": 1, "gelu_tanh": 2, "sigmoid": 3, ClampedSwiGLU: 4}
# These are the values of Pointwise in kernel.h, and of PoolingMode in encoder.cpp.
_POINTWISE_CODES = {"gelu": 1, "gelu_tanh": 2, "relu": 3, "silu": 4, "tanh": 5, "sigmoid": 6}
_POOLING_CODES = {"mean": 0, "max": 1, "first": 2, "last": 3}
# The recording of a larger prefill step is not kept, because its shape seldom comes again.
_MAX_RECORDED_PREFILL_TOKENS = 32
# Python handles a signal, such as Ctrl-C, only between native calls. So a long step returns to
# Python after this many kernel calls, which cover a few layers.
_CALLS_BETWEEN_SIGNALS = 48


class CpuKernels:
    """Implements `Kernels` with the C++ build for one instruction set. Activations are float32."""

    batch_invariant = True
    device = torch.device("cpu")
    activation_dtype = torch.float32
    min_block_size = 16
    needs_warmup = False

    def __init__(
        self, instruction_set: str, num_threads: int, helper_cpus: Sequence[int] = ()
    ) -> None:
        """The caller's thread is one of `num_threads`. `helper_cpus` pins each of the others."""
        self.name = instruction_set
        self.library = KernelLibrary(instruction_set, num_threads, helper_cpus)
        self._call = self.library.call
        self._packer = MatrixPacker(self.library)
        self._new_activation = ActivationPool().empty

    def pack(
        self, weight: Weight, bias: Tensor | None = None, is_compute_bound: bool = False
    ) -> Matrix:
        return self._packer.pack(weight, bias, is_compute_bound)

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        """KvCache in kv_cache.h defines the layout within a block."""
        assert heads.size <= MAX_HEAD_SIZE
        return 2 * heads.kv * cached_head_bytes(round_up(heads.size, _HEAD_PADDING), dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        assert isinstance(table, PanelMatrix)
        assert table.input_order is None
        num_tokens = len(token_ids)
        out = self._new_activation(num_tokens, table.inputs)
        self._call(
            "embed",
            **table.fields,
            token_ids=token_ids,
            rows=num_tokens,
            first_id=first_id,
            scale=scale,
            out=out,
        )
        return out

    def add_embeddings(self, x: Tensor, table: Tensor, ids: Tensor) -> None:
        num_ids, size = table.shape
        check_shape("the embeddings", x.shape, len(ids), size)
        self._call(
            "add_embeddings", x=x, rows=len(x), size=size, table=table, num_ids=num_ids, ids=ids
        )

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        gate: Activation | None = None,
        activation: PointwiseActivation | None = None,
    ) -> Tensor:
        _check_linear_shapes(x, weight, gate)
        rows, inputs = x.shape
        out_width = weight.outputs // 2 if gate else weight.outputs
        out = self._new_activation(rows, out_width)
        fields = {
            "segments": segments_of(weight),
            "x": _as_activation(x),
            "rows": rows,
            "inputs": inputs,
            "gate": _GATE_CODES[gate],
            "out": out,
            "out_width": out_width,
        }
        if activation:
            self._call("linear_and_activate", **fields, activation=_POINTWISE_CODES[activation])
        else:
            self._call("linear", **fields)
        return out

    def stack_experts(
        self, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
    ) -> ExpertWeights:
        return index_experts(self.library, gate_ups, downs)

    def route(self, logits: Tensor, params: RoutingParams) -> Routing:
        fields = routing_fields(logits, params)
        num_tokens = len(logits)
        weights = self._new_activation(num_tokens, params.per_token)
        expert_ids = self._new_activation(num_tokens, params.per_token).view(torch.int32)
        self._call(
            "route",
            **fields,
            logits=_as_activation(logits),
            num_tokens=num_tokens,
            weights=weights,
            expert_ids=expert_ids,
        )
        return Routing(weights, expert_ids)

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing,
        activation: ExpertActivation,
        shared: SharedExpertOutput | None = None,
    ) -> Tensor:
        assert isinstance(weights, IndexedExperts)
        check_token_shapes(x, weights.fields["hidden_size"], routing, shared)
        num_tokens, hidden_size = x.shape
        out = self._new_activation(num_tokens, hidden_size)
        self._call(
            "experts",
            **weights.fields,
            **_activation_fields(activation),
            x=_as_activation(x),
            num_tokens=num_tokens,
            per_token=routing.expert_ids.shape[1],
            weights=routing.weights,
            expert_ids=routing.expert_ids,
            shared_values=shared.values if shared else None,
            shared_gate_logits=shared.gate_logits if shared else None,
            out=out,
        )
        return out

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
    ) -> None:
        num_slots, max_lora_rank, _ = weight.down.shape
        num_tokens, num_inputs = x.shape
        self._call(
            "add_lora",
            down=weight.down,
            up=weight.up,
            dtype=weight.down.dtype,
            num_slots=num_slots,
            max_lora_rank=max_lora_rank,
            inputs=num_inputs,
            outputs=weight.outputs,
            lora_ranks=weight.lora_ranks,
            x=_as_activation(x),
            row_slots=slots,
            rows=num_tokens,
            out=out,
            out_width=out.shape[1],
            first_column=first_column,
        )

    def add_rms_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        norm: NormParams,
        update_scale: float = 1,
        sum_scale: float = 1,
    ) -> Tensor:
        rows, size = residual.shape
        out = self._new_activation(rows, size)
        self._call(
            "add_rms_norm",
            update=update,
            update_scale=update_scale,
            sum_scale=sum_scale,
            residual=residual,
            weight=norm.weight,
            epsilon=norm.epsilon,
            rows=rows,
            size=size,
            out=out,
        )
        return out

    def add_layer_norm(
        self, update: Tensor | None, residual: Tensor, norm: LayerNormParams
    ) -> Tensor:
        rows, size = residual.shape
        self._call(
            "add_layer_norm", update=update, residual=residual, **vars(norm), rows=rows, size=size
        )
        return residual

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        size = x.shape[1]
        out = self._new_activation(len(rows), size)
        self._call("take_rows", x=x, size=size, rows=rows, num_rows=len(rows), out=out)
        return out

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._new_activation(rows, len(columns))
        self._call(
            "take_columns",
            x=_as_activation(x),
            rows=rows,
            width=width,
            columns=columns,
            num_columns=len(columns),
            out=out,
        )
        return out

    def apply_gate(
        self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu_tanh"]
    ) -> Tensor:
        rows, size = x.shape
        check_shape("the gate", gate.shape, rows, size)
        out = self._new_activation(rows, size)
        code = _GATE_CODES[activation]
        self._call("apply_gate", x=x, gate=gate, activation=code, rows=rows, size=size, out=out)
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._call("soft_cap", logits=logits, count=logits.numel(), cap=cap)

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows = len(gate_up)
        size = gate_up.shape[1] // 2
        out = self._new_activation(rows, size)
        code = _GATE_CODES[activation]
        self._call("act_and_mul", gate_up=gate_up, activation=code, rows=rows, size=size, out=out)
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
        query_norm, key_norm = qk_norms or (None, None)
        self._call(
            "rope_and_cache",
            **_cache_fields(qkv, heads, cache, batch),
            qkv=qkv,
            num_tokens=len(qkv),
            rope_rows=batch.rope_rows,
            slot_mapping=batch.slot_mapping,
            rope_table=rope_table,
            rotary_size=rope_table.shape[1],
            query_norm=query_norm.weight if query_norm else None,
            key_norm=key_norm.weight if key_norm else None,
            epsilon=query_norm.epsilon if query_norm else 0,
            value_norm=value_norm.weight if value_norm else None,
            value_epsilon=value_norm.epsilon if value_norm else 0,
        )

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        out = self._new_activation(len(qkv), heads.query * heads.size)
        bias = params.position_bias
        self._call(
            "attention",
            **_cache_fields(qkv, heads, cache, batch),
            scale=params.scale,
            softcap=params.softcap,
            position_bias=bias,
            bias_reach=0 if bias is None else bias.shape[1] // 2,
            causal=params.causal,
            window=params.window,
            sinks=params.sinks,
            qkv=qkv,
            num_sequences=len(batch.table_rows),
            positions=batch.positions,
            query_starts=batch.query_starts,
            seq_lens=batch.seq_lens,
            table_rows=batch.table_rows,
            block_tables=batch.block_tables,
            table_width=batch.block_tables.shape[1],
            out=out,
        )
        return out

    def encoder_attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        scale: float,
        position_bias: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        assert heads.size <= MAX_HEAD_SIZE
        width = heads.query * heads.size
        check_shape("qkv", qkv.shape, len(qkv), 3 * width)
        out = self._new_activation(len(qkv), width)
        self._call(
            "encoder_attention",
            qkv=qkv,
            num_heads=heads.query,
            head_size=heads.size,
            scale=scale,
            position_bias=position_bias,
            bias_reach=0 if position_bias is None else position_bias.shape[1] // 2,
            query_starts=batch.query_starts,
            num_sequences=len(batch.query_starts) - 1,
            out=out,
        )
        return out

    def pool(self, hidden: Tensor, starts: Tensor, ends: Tensor, mode: PoolingMode) -> Tensor:
        size = hidden.shape[1]
        out = self._new_activation(len(starts), size)
        self._call(
            "pool_tokens",
            hidden=_as_activation(hidden),
            size=size,
            starts=starts,
            ends=ends,
            num_sequences=len(starts),
            mode=_POOLING_CODES[mode],
            out=out,
        )
        return out

    def l2_normalize(self, x: Tensor) -> Tensor:
        rows, size = x.shape
        out = self._new_activation(rows, size)
        x = _as_activation(x)
        self._call("l2_normalize", x=x, rows=rows, size=size, min_norm=MIN_L2_NORM, out=out)
        return out

    def delta_net(
        self, x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch
    ) -> Tensor:
        out = self._new_activation(len(x), params.value_heads * params.value_size)
        self._call("delta_net", **delta_net_fields(x, params, states, batch), out=out)
        return out

    def all_reduce(self, x: Tensor, shared: AllReduceMemory) -> Tensor:
        """Sums `x` in place over the ranks of one host, and returns it.

        Unlike a collective of torch.distributed, this call can be part of a recorded step.
        """
        self._call(
            "all_reduce",
            mailboxes=shared.mailboxes,
            fd=shared.fd,
            rank=shared.rank,
            world_size=shared.world_size,
            x=x,
            count=x.numel(),
        )
        return x

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        self._call(
            "apply_token_bitmask",
            logits=logits,
            width=logits.shape[1],
            rows=rows,
            num_rows=len(rows),
            bitmask=bitmask,
        )

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        rows, width = logits.shape
        self._call("sample", logits=logits, rows=rows, width=width, **vars(metadata), out=out)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        """Steps are never padded, because recording one costs no more than running it eagerly."""
        if shape.is_decoding or shape.tokens <= _MAX_RECORDED_PREFILL_TOKENS:
            return shape
        return None

    def run_once(self, step: Callable[[], Tensor]) -> Tensor:
        """Records the step first, and then runs it.

        Each kernel evicts the interpreter from the CPU's caches. Python code between two kernels
        would therefore run slowly, while all the other threads wait.
        """
        with self.library.recording() as calls:
            result = step()
        for first in range(0, len(calls), _CALLS_BETWEEN_SIGNALS):
            self.library.run(b"".join(calls[first : first + _CALLS_BETWEEN_SIGNALS]))
        return result

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self.library.recording() as calls:
            result = non_owning_view(step())
        joined_calls = b"".join(calls)

        def replay() -> Tensor:
            self.library.run(joined_calls)
            return torch.from_numpy(result.copy())

        return replay

    def drop_captures(self) -> None:
        """There is nothing to free, because only its replay function holds a recording."""


def _as_activation(x: Tensor) -> Tensor:
    """Returns `x` as contiguous float32. A plug-in's model may pass any dtype and layout."""
    if x.dtype == torch.float32 and x.is_contiguous():
        return x
    return x.float().contiguous()


def _check_linear_shapes(x: Tensor, weight: LinearWeight, gate: Activation | None) -> None:
    """The kernel trusts these sizes, and a plug-in may pass a tensor of any shape."""
    if x.dim() != 2 or x.shape[1] != weight.inputs:
        raise ValueError(f"rows of {list(x.shape)} do not fit a weight of {weight.inputs} inputs")
    if gate and weight.outputs % 2:
        raise ValueError(f"a gate needs an even number of outputs, not {weight.outputs}")


def _activation_fields(activation: ExpertActivation) -> Arguments:
    """The fields of Activation in kernel.h."""
    if isinstance(activation, ClampedSwiGLU):
        return {"gate": _GATE_CODES[ClampedSwiGLU], **vars(activation)}
    return {"gate": _GATE_CODES[activation], "alpha": 0, "limit": 0}


def _cache_fields(qkv: Tensor, heads: AttentionHeads, cache: Tensor, batch: Batch) -> Arguments:
    """The fields of LayerCache in kv_cache.h."""
    return {
        "cache": span_of_blocks(cache),
        "cache_dtype": cache.dtype,
        "block_size": batch.block_size,
        "block_stride": cache.stride(0),
        "num_heads": heads.query,
        "num_kv_heads": heads.kv,
        "head_size": heads.size,
        "qkv_width": qkv.shape[1],
    }
