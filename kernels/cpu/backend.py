"""The CPU back end, which calls the C++ kernels in this folder.

Each call lists its arguments in the order of the fields of the kernel's C++ struct.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
from nanoserve.kernels.cpu.library import DTYPE_CODES, KernelArgument, KernelLibrary
from nanoserve.kernels.host_memory import ActivationPool, WeightArena, lazy_zeros, non_owning_view
from nanoserve.kernels.int8 import Int8Weight, Weight, cached_head_bytes
from nanoserve.kernels.interface import (
    Activation,
    AttentionHeads,
    AttentionParams,
    Batch,
    BatchShape,
    LoraWeights,
    Matrix,
    NormParams,
    SamplingMetadata,
)

_MATRIX_PADDING = 32  # This equals kPairOutputs and kChunkInputs in panels.h.
_HEAD_PADDING = 16  # KvCache in kernel.h pads a head in the same way.
# A larger prefill step is not recorded, because Python takes only a small share of its time.
_MAX_RECORDED_PREFILL_TOKENS = 32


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
        self._library = KernelLibrary(instruction_set, num_threads, helper_cpus)
        self._call = self._library.call
        self._weights = WeightArena()
        self._new_activation = ActivationPool().empty

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        values = weight.values if isinstance(weight, Int8Weight) else weight
        outputs, inputs = values.shape
        padded_outputs = _round_up(outputs, _MATRIX_PADDING)
        padded_inputs = _round_up(inputs, _MATRIX_PADDING)
        data = self._weights.zeros(padded_outputs * padded_inputs, values.dtype)
        matrix = Matrix(data, outputs, inputs, bias)
        if isinstance(weight, Int8Weight):
            scales = functional.pad(weight.scales.T, (0, padded_outputs - outputs)).contiguous()
            matrix = replace(matrix, scales=scales, group_size=weight.group_size)
        self._call("pack", *_matrix_arguments(matrix), values.contiguous())
        return matrix

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: AttentionHeads, dtype: torch.dtype
    ) -> list[Tensor]:
        """Each layer's cache is a flat tensor. KvCache in kernel.h defines its layout."""
        num_elements = num_tokens * self.cache_bytes_per_token(heads, dtype) // dtype.itemsize
        return list(lazy_zeros((num_layers, num_elements), dtype))

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * cached_head_bytes(_round_up(heads.size, _HEAD_PADDING), dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        num_tokens = len(token_ids)
        out = self._new_activation(num_tokens, table.inputs)
        self._call(
            "embed", *_matrix_arguments(table), token_ids, num_tokens, first_id, float(scale), out
        )
        return out

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        x = _as_activation(x)
        out = self._new_activation(len(x), weight.outputs)
        self._call("linear", *_matrix_arguments(weight), x, weight.bias, len(x), out)
        return out

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
    ) -> None:
        num_slots, max_lora_rank, _ = weight.down.shape
        num_tokens, num_inputs = x.shape
        self._call(
            "add_lora",
            weight.down,
            weight.up,
            DTYPE_CODES[weight.down.dtype],
            num_slots,
            max_lora_rank,
            num_inputs,
            weight.outputs,
            weight.lora_ranks,
            _as_activation(x),
            slots,
            num_tokens,
            out[:, first_column:],
            out.shape[1],
        )

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: NormParams) -> Tensor:
        rows, size = residual.shape
        out = self._new_activation(rows, size)
        self._call("add_rms_norm", update, residual, norm.weight, norm.epsilon, rows, size, out)
        return out

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows = len(gate_up)
        size = gate_up.shape[1] // 2
        out = self._new_activation(rows, size)
        is_gelu = activation == "gelu_tanh"
        self._call("act_and_mul", gate_up, int(is_gelu), rows, size, out)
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
        norm_arguments: tuple[KernelArgument, ...] = (None, None, 0.0)
        if qk_norms is not None:
            query_norm, key_norm = qk_norms
            norm_arguments = (query_norm.weight, key_norm.weight, query_norm.epsilon)
        self._call(
            "rope_and_cache",
            *_cache_arguments(cache, heads),
            qkv,
            len(qkv),
            batch.rope_rows,
            batch.slot_mapping,
            rope_table,
            rope_table.shape[1],
            *norm_arguments,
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
        self._call(
            "attention",
            *_cache_arguments(cache, heads),
            qkv,
            len(batch.table_rows),
            batch.positions,
            batch.query_starts,
            batch.table_rows,
            batch.block_tables,
            batch.block_tables.shape[1],
            batch.block_size,
            params.window,
            out,
        )
        return out

    def all_reduce(self, x: Tensor, shared: AllReduceMemory) -> Tensor:
        """Sums `x` in place over the ranks of one host, and returns it.

        Unlike a collective of torch.distributed, this call can be part of a recorded step.
        """
        self._call(
            "all_reduce", shared.mailboxes, shared.fd, shared.rank, shared.world_size, x, x.numel()
        )
        return x

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        self._call("apply_token_bitmask", logits, logits.shape[1], rows, len(rows), bitmask)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        rows, width = logits.shape
        self._call(
            "sample",
            logits,
            rows,
            width,
            metadata.temperature,
            metadata.top_p,
            metadata.min_p,
            metadata.top_k,
            metadata.vocab_size,
            metadata.rng_keys,
            out,
        )

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        """Steps are never padded, because recording one costs no more than running it eagerly."""
        if shape.is_decoding or shape.tokens <= _MAX_RECORDED_PREFILL_TOKENS:
            return shape
        return None

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self._library.recording() as run_recorded_calls:
            result = non_owning_view(step())

        def replay() -> Tensor:
            run_recorded_calls()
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


def _matrix_arguments(matrix: Matrix) -> tuple[KernelArgument, ...]:
    """The fields of PackedMatrix in panels.h."""
    dtype_code = DTYPE_CODES[matrix.data.dtype]
    return matrix.data, dtype_code, matrix.outputs, matrix.inputs, matrix.scales, matrix.group_size


def _cache_arguments(cache: Tensor, heads: AttentionHeads) -> tuple[KernelArgument, ...]:
    """The fields that RopeArguments and AttentionArguments both begin with."""
    return cache, DTYPE_CODES[cache.dtype], heads.query, heads.kv, heads.size
