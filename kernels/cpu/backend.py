"""The C++ kernels behind the Kernels interface.

Activations are float32. Each call lists its arguments in the order of the kernel's struct.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.cpu.allocators import ActivationPool, WeightArena, unleased
from nanoserve.kernels.cpu.library import FORMATS, Library
from nanoserve.kernels.cpu.shared_board import SharedBoard
from nanoserve.kernels.host_memory import untouched_zeros
from nanoserve.kernels.int8 import Int8Weight, Weight, vector_bytes
from nanoserve.kernels.interface import (
    Activation,
    Batch,
    BatchShape,
    Heads,
    LoraWeights,
    Matrix,
    Norm,
    SamplingMetadata,
)

_MATRIX_PADDING = 32  # kPair and kChunk in panels.h
_HEAD_PADDING = 16  # as Cache in kernel.h
_MOST_RECORDED_TOKENS = 32  # unless decoding; in a larger step, Python's share of the time is small


class CpuKernels:
    batch_invariant = True
    device = torch.device("cpu")
    activation_dtype = torch.float32
    smallest_block = 16
    compiles = False

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = instruction_set
        self._library = Library(instruction_set, num_threads)
        self._call = self._library.call
        self._weights = WeightArena()
        self._empty = ActivationPool().empty

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        values = weight.values if isinstance(weight, Int8Weight) else weight
        outputs, inputs = (_round_up(size, _MATRIX_PADDING) for size in values.shape)
        data = self._weights.zeros(outputs * inputs, values.dtype)
        matrix = Matrix(data, len(values), values.shape[1], bias)
        if isinstance(weight, Int8Weight):
            scales = functional.pad(weight.scales.T, (0, outputs - len(values))).contiguous()
            matrix = replace(matrix, scales=scales, span=weight.span)
        self._call("pack", *_matrix(matrix), values.contiguous())
        return matrix

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: Heads, dtype: torch.dtype
    ) -> list[Tensor]:
        count = num_tokens * self.cache_bytes_per_token(heads, dtype) // dtype.itemsize
        return list(untouched_zeros((num_layers, count), dtype))

    def cache_bytes_per_token(self, heads: Heads, dtype: torch.dtype) -> int:
        return 2 * heads.kv * vector_bytes(_round_up(heads.size, _HEAD_PADDING), dtype)

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        out = self._empty(len(token_ids), table.inputs)
        self._call("embed", *_matrix(table), token_ids, len(token_ids), first_id, float(scale), out)
        return out

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        out = self._empty(len(x), weight.outputs)
        self._call("linear", *_matrix(weight), _as_activation(x), weight.bias, len(x), out)
        return out

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first: int
    ) -> None:
        factors = weight.down, weight.up, FORMATS[weight.down.dtype]
        sizes = (
            len(weight.down),
            weight.down.shape[1],
            x.shape[1],
            weight.outputs,
            weight.lora_ranks,
        )
        rows = _as_activation(x), slots, len(x), out[:, first:], out.shape[1]
        self._call("add_lora", *factors, *sizes, *rows)

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        out = self._empty(*residual.shape)
        self._call("add_rms_norm", update, residual, norm.weight, norm.epsilon, *out.shape, out)
        return out

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = self._empty(len(gate_up), gate_up.shape[1] // 2)
        self._call("gated", gate_up, int(activation == "gelu_tanh"), *out.shape, out)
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
        tokens = (
            qkv,
            len(qkv),
            batch.rotation_rows,
            batch.slot_mapping,
            rotations,
            rotations.shape[1],
        )
        # The arguments that a call leaves out are zero: null pointers.
        norms = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].epsilon) if qk_norms else ()
        self._call("rotate_and_cache", *_cache(cache, heads), *tokens, *norms)

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        out = self._empty(len(qkv), heads.query * heads.size)
        queries = qkv, len(batch.table_rows), batch.positions, batch.query_starts
        tables = batch.table_rows, batch.block_tables, batch.block_tables.shape[1], batch.block_size
        self._call("attention", *_cache(cache, heads), *queries, *tables, heads.window, out)
        return out

    def sum_over_ranks(self, x: Tensor, board: SharedBoard) -> Tensor:
        """In place."""
        self._call("rank_sum", board.posts, board.file, board.rank, board.size, x, x.numel())
        return x

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        self._call("mask", logits, logits.shape[1], rows, len(rows), allowed)

    def sample(self, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
        filters = draws.temperature, draws.top_p, draws.min_p, draws.top_k, draws.vocab_size
        self._call("sample", logits, *logits.shape, *filters, draws.rng_keys, out)

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        """Recording costs no more than an eager step, so nothing is padded."""
        return shape if shape.is_decoding or shape.tokens <= _MOST_RECORDED_TOKENS else None

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with self._library.recording() as run_calls:
            result = unleased(step())

        def replay() -> Tensor:
            run_calls()
            return torch.from_numpy(result.copy())

        return replay

    def drop_captures(self) -> None:
        """A recording lives in the function that replays it, and holds nothing else."""


def _as_activation(x: Tensor) -> Tensor:
    """A plug-in's tensors may be laid out in any way."""
    return x if x.dtype == torch.float32 and x.is_contiguous() else x.float().contiguous()


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def _matrix(matrix: Matrix) -> tuple[Tensor | int | None, ...]:
    shape = matrix.outputs, matrix.inputs
    return matrix.data, FORMATS[matrix.data.dtype], *shape, matrix.scales, matrix.span


def _cache(cache: Tensor, heads: Heads) -> tuple[Tensor | int, ...]:
    return cache, FORMATS[cache.dtype], heads.query, heads.kv, heads.size
