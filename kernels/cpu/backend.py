"""The CPU back end, which calls the C++ kernels in this folder.

The keywords of each call are the fields of the kernel's C++ struct.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
from nanoserve.kernels.cpu.arguments import Arguments
from nanoserve.kernels.cpu.library import KernelLibrary
from nanoserve.kernels.cpu.matrices import MatrixPacker, PanelMatrix
from nanoserve.kernels.host_memory import ActivationPool, lazy_zeros, non_owning_view
from nanoserve.kernels.int8 import cached_head_bytes
from nanoserve.kernels.interface import (
    MAX_HEAD_SIZE,
    Activation,
    AttentionHeads,
    AttentionParams,
    Batch,
    BatchShape,
    ExpertWeights,
    FusedMatrix,
    LinearWeight,
    LoraWeights,
    Matrix,
    NormParams,
    SamplingMetadata,
)
from nanoserve.kernels.quantized import Weight
from nanoserve.kernels.reference.experts import mix_experts, route

_HEAD_PADDING = 16  # It equals kHeadPadding in kv_cache.h.
_GATE_CODES = {None: 0, "silu": 1, "gelu_tanh": 2}  # These are the values of Gate in kernel.h.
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

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self._packer.pack(weight, bias)

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: AttentionHeads, dtype: torch.dtype
    ) -> list[Tensor]:
        """Each layer's cache is a flat tensor. KvCache in kv_cache.h defines its layout."""
        assert heads.size <= MAX_HEAD_SIZE
        num_elements = num_tokens * self.cache_bytes_per_token(heads, dtype) // dtype.itemsize
        return list(lazy_zeros((num_layers, num_elements), dtype))

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * cached_head_bytes(_round_up(heads.size, _HEAD_PADDING), dtype)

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

    def linear(self, x: Tensor, weight: LinearWeight, gate: Activation | None = None) -> Tensor:
        return self.grouped_linear(x, [weight], [0, len(x)], gate=gate)

    def grouped_linear(
        self,
        x: Tensor,
        weights: Sequence[LinearWeight],
        row_starts: Sequence[int],
        x_rows: Tensor | None = None,
        gate: Activation | None = None,
    ) -> Tensor:
        num_rows = row_starts[-1]
        _check_linear_shapes(x, weights, num_rows, x_rows, gate)
        # The kernel fuses a gate only if one matrix has both of its operands.
        if gate and any(isinstance(weight, FusedMatrix) for weight in weights):
            return self.act_and_mul(self.grouped_linear(x, weights, row_starts, x_rows), gate)
        x = _as_activation(x)
        outputs = weights[0].outputs
        out = self._new_activation(num_rows, outputs // 2 if gate else outputs)

        def multiply(ranges: list[Arguments], x: Tensor, x_rows: Tensor | None) -> None:
            self._call(
                "linear",
                ranges=ranges,
                x=x,
                num_x_rows=x.shape[0],
                x_rows=x_rows,
                num_rows=num_rows,
                gate=_GATE_CODES[gate],
                out=out,
                out_width=out.shape[1],
            )

        # A matrix with an input order has activations of its own. All the others share one call.
        shared_ranges = []
        for matrix, row_range in _row_ranges(weights, row_starts):
            if matrix.input_order is None:
                shared_ranges.append(row_range)
            else:
                gathered = self._gather_inputs(x, x_rows, matrix.input_order, row_range)
                multiply([row_range], gathered, None)
        if shared_ranges:
            multiply(shared_ranges, x, x_rows)
        return out

    def _gather_inputs(
        self, x: Tensor, x_rows: Tensor | None, input_order: Tensor, row_range: Arguments
    ) -> Tensor:
        first_row = row_range["first_row"]
        num_rows = row_range["num_rows"]
        out = self._new_activation(first_row + num_rows, len(input_order))
        self._call(
            "gather_inputs",
            x=x,
            inputs=x.shape[1],
            x_rows=x_rows,
            first_row=first_row,
            num_rows=num_rows,
            input_order=input_order,
            columns=len(input_order),
            out=out,
        )
        return out

    def stack_experts(
        self, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
    ) -> ExpertWeights:
        return ExpertWeights(tuple(gate_ups), tuple(downs))

    route = staticmethod(route)
    experts = mix_experts

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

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

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: NormParams) -> Tensor:
        rows, size = residual.shape
        out = self._new_activation(rows, size)
        self._call(
            "add_rms_norm",
            update=update,
            residual=residual,
            weight=norm.weight,
            epsilon=norm.epsilon,
            rows=rows,
            size=size,
            out=out,
        )
        return out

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
    ) -> None:
        query_norm, key_norm = qk_norms or (None, None)
        self._call(
            "rope_and_cache",
            **_cache_fields(cache, heads),
            qkv=qkv,
            num_tokens=len(qkv),
            rope_rows=batch.rope_rows,
            slot_mapping=batch.slot_mapping,
            rope_table=rope_table,
            rotary_size=rope_table.shape[1],
            query_norm=query_norm.weight if query_norm else None,
            key_norm=key_norm.weight if key_norm else None,
            epsilon=query_norm.epsilon if query_norm else 0,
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
            **_cache_fields(cache, heads),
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
            block_size=batch.block_size,
            out=out,
        )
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


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _check_linear_shapes(
    x: Tensor,
    weights: Sequence[LinearWeight],
    num_rows: int,
    x_rows: Tensor | None,
    gate: Activation | None,
) -> None:
    """The kernel trusts these sizes, and a plug-in may pass a tensor of any shape."""
    outputs = weights[0].outputs
    shapes = {(weight.outputs, weight.inputs) for weight in weights}
    has_rows = x.dim() == 2 and num_rows == (x if x_rows is None else x_rows).shape[0]
    if not has_rows or shapes != {(outputs, x.shape[-1])}:
        raise ValueError(f"{num_rows} rows of {tuple(x.shape)} do not fit weights of {shapes}")
    if gate and outputs % 2:
        raise ValueError(f"a gate needs an even number of outputs, not {outputs}")


def _row_ranges(
    weights: Sequence[LinearWeight], row_starts: Sequence[int]
) -> Iterator[tuple[PanelMatrix, Arguments]]:
    """Yields each segment of each weight that has rows, with its RowRange (see linear.cpp)."""
    for weight, (start, end) in zip(weights, pairwise(row_starts), strict=True):
        if start == end:
            continue
        first_column = 0
        for matrix in weight.segments if isinstance(weight, FusedMatrix) else [weight]:
            assert isinstance(matrix, PanelMatrix)
            place = {"first_row": start, "num_rows": end - start, "first_column": first_column}
            yield matrix, {**matrix.fields, "bias": matrix.bias, **place}
            first_column += matrix.outputs


def _cache_fields(cache: Tensor, heads: AttentionHeads) -> Arguments:
    """The fields of LayerCache in kv_cache.h."""
    return {
        "cache": cache,
        "cache_dtype": cache.dtype,
        "num_heads": heads.query,
        "num_kv_heads": heads.kv,
        "head_size": heads.size,
    }
