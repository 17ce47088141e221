"""Chooses the tile sizes of the gated delta net, and launches its kernels.

    convolve_sequences    moves the convolution's tails, and convolves the short sequences
    scan_tokens           runs the short sequences
  * list_chunks           cuts the long sequences into chunks, once for all the layers
  * convolve_chunks       computes their queries, keys and values
  * prepare_chunks        computes what does not depend on the state
  * scan_chunks           takes the state from chunk to chunk
    apply_gated_norm      finishes the results of both

Those with a star are left out if the step's shape allows no long sequence.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nanoserve.kernels.batch import Batch, StateBatch
from nanoserve.kernels.gpu.chip import Chip, pad_to_tile
from nanoserve.kernels.gpu.delta_net import chunked, convolution, heads, recurrent, segments
from nanoserve.kernels.layer_types import DeltaNetParams, LayerStates

_TAIL_CHANNELS_PER_PROGRAM = 512
# A sequence's tokens run in order, so its matrices are cut this narrow to fill the GPU.
_MATRIX_COLUMNS_PER_PROGRAM = 32
_NORMALIZED_HEADS_PER_PROGRAM = 16


class ChunkList(NamedTuple):
    """The chunks of a step's long sequences. Both tensors are int32."""

    num_chunks: Tensor  # [1]
    chunks: Tensor  # [tokens, CHUNK_FIELDS], because every token may end a chunk.


class PreparedChunks(NamedTuple):
    """What `prepare_chunks` leaves for `scan_chunks`, in the symbols of chunked.py.

    Each token has its row of its chunk's matrices, so the sizes do not depend on the chunks.
    """

    update_weights: Tensor  # float32 [tokens, value heads, chunk size]: inverse(I + A) * beta.T
    scores: Tensor  # [tokens, value heads, chunk size]: D * (Q @ K.T)
    decays_from_start: Tensor  # float32 [tokens, value heads]: d
    decays_to_end: Tensor  # float32 [tokens, value heads]: D[last]


def delta_net(
    chip: Chip, x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch
) -> Tensor:
    """Implements `Kernels.delta_net`. `x` is contiguous, and has the activations' dtype."""
    assert batch.states is not None
    launcher = _LayerLauncher(chip, x, params, states, batch.query_starts, batch.states)
    launcher.convolve_sequences()
    launcher.scan_tokens()
    if batch.max_query_len > segments.MAX_RECURRENT_TOKENS.value:
        key = ChunkList, launcher.chunk_size
        if key not in batch.attention_metadata:
            batch.attention_metadata[key] = launcher.list_chunks()
        chunk_list = batch.attention_metadata[key]
        launcher.convolve_chunks(chunk_list)
        launcher.scan_chunks(launcher.prepare_chunks(chunk_list))
    launcher.apply_gated_norm()
    return launcher.out


class _LayerLauncher:
    """Holds the arguments that one layer's launches share. Each method launches its kernel."""

    def __init__(
        self,
        chip: Chip,
        x: Tensor,
        params: DeltaNetParams,
        states: LayerStates,
        query_starts: Tensor,
        state_batch: StateBatch,
    ) -> None:
        self._chip = chip
        self._x = x
        self._params = params
        self._query_starts = query_starts
        self._targets = state_batch.targets
        self._num_sequences = len(state_batch.sources)
        self._state_arguments = (
            query_starts,
            state_batch.sources,
            state_batch.targets,
            states.pool,
            state_batch.tables,
            states.pool.stride(0),
            state_batch.tables.stride(0),
            states.pool.shape[1],
            states.first_row,
        )
        self._conv_width = len(params.conv_weight)
        self._block_key = pad_to_tile(params.key_size)
        self._block_value = pad_to_tile(params.value_size)
        self._block_columns = min(self._block_value, _MATRIX_COLUMNS_PER_PROGRAM)
        column_blocks = cdiv(params.value_size, self._block_columns)
        self._scan_grid = column_blocks, params.value_heads, self._num_sequences
        self._x_sizes = {"X_WIDTH": x.shape[1], "CHANNELS": params.channels}
        self._head_sizes = {
            "KEY_HEADS": params.key_heads,
            "VALUE_HEADS": params.value_heads,
            "KEY_SIZE": params.key_size,
            "VALUE_SIZE": params.value_size,
            "BLOCK_KEY": self._block_key,
        }
        # float32 does not use the matrix units, and its chunks must fit the same shared memory.
        self.chunk_size = 32 if x.dtype == torch.float32 else 64
        # Short last chunks make the list longer than this, and some programs then take several.
        self._chunk_programs = cdiv(len(x), self.chunk_size)
        self._tails = x.new_empty(self._num_sequences, self._conv_width - 1, params.channels)
        self._qkv = x.new_empty(len(x), params.channels)
        self.out = x.new_empty(len(x), params.value_heads * params.value_size)

    def convolve_sequences(self) -> None:
        params = self._params
        convolution.convolve_sequences[
            self._num_sequences, cdiv(params.channels, _TAIL_CHANNELS_PER_PROGRAM)
        ](
            self._x,
            self._tails,
            params.conv_weight,
            self._qkv,
            *self._state_arguments,
            **self._x_sizes,
            CONV_WIDTH=self._conv_width,
            MATRIX_ROWS=params.value_heads * params.key_size,
            ROW_SIZE=params.value_size,
            BLOCK_TAIL=next_power_of_2(max(self._conv_width - 1, 1)),
            BLOCK_CHANNELS=_TAIL_CHANNELS_PER_PROGRAM,
        )

    def scan_tokens(self) -> None:
        recurrent.scan_tokens[self._scan_grid](
            self._x,
            self._qkv,
            self._params.decay_rates,
            self._params.decay_bias,
            self.out,
            *self._state_arguments,
            **self._x_sizes,
            **self._head_sizes,
            BLOCK_COLUMNS=self._block_columns,
            num_stages=1,
        )

    def list_chunks(self) -> ChunkList:
        chunk_list = ChunkList(
            num_chunks=self._targets.new_zeros(1),
            chunks=self._targets.new_empty(len(self._x), segments.CHUNK_FIELDS.value),
        )
        segments.list_chunks[(self._num_sequences,)](
            self._query_starts, self._targets, *chunk_list, CHUNK_SIZE=self.chunk_size
        )
        return chunk_list

    def convolve_chunks(self, chunk_list: ChunkList) -> None:
        params = self._params
        convolution.convolve_chunks[
            self._chunk_programs, 2 * params.key_heads + params.value_heads
        ](
            self._x,
            self._tails,
            params.conv_weight,
            self._qkv,
            self._query_starts,
            *chunk_list,
            **self._x_sizes,
            CONV_WIDTH=self._conv_width,
            KEY_HEADS=params.key_heads,
            KEY_SIZE=params.key_size,
            VALUE_SIZE=params.value_size,
            BLOCK_DIMS=max(self._block_key, self._block_value),
            CHUNK_SIZE=self.chunk_size,
            num_warps=self._chip.num_warps(512),
            num_stages=1,
        )

    def prepare_chunks(self, chunk_list: ChunkList) -> PreparedChunks:
        x = self._x
        params = self._params
        per_head = len(x), params.value_heads
        prepared = PreparedChunks(
            update_weights=x.new_empty(*per_head, self.chunk_size, dtype=torch.float32),
            scores=x.new_empty(*per_head, self.chunk_size),
            decays_from_start=x.new_empty(per_head, dtype=torch.float32),
            decays_to_end=x.new_empty(per_head, dtype=torch.float32),
        )
        chunked.prepare_chunks[self._chunk_programs, params.value_heads](
            x,
            self._qkv,
            params.decay_rates,
            params.decay_bias,
            *chunk_list,
            *prepared,
            **self._x_sizes,
            **self._head_sizes,
            BLOCK_VALUE=self._block_value,
            CHUNK_SIZE=self.chunk_size,
            num_stages=1,
        )
        return prepared

    def scan_chunks(self, prepared: PreparedChunks) -> None:
        # A stage of the pipeline holds a chunk's queries, keys, values and two square matrices.
        row_size = 2 * self._block_key + self._block_columns + self.chunk_size
        row_bytes = row_size * self._x.itemsize + self.chunk_size * torch.float32.itemsize
        stage_bytes = self.chunk_size * row_bytes
        num_stages = min(max(self._chip.shared_bytes // stage_bytes - 1, 1), 3)
        chunked.scan_chunks[self._scan_grid](
            self._qkv,
            *prepared,
            self.out,
            *self._state_arguments,
            CHANNELS=self._params.channels,
            **self._head_sizes,
            BLOCK_COLUMNS=self._block_columns,
            CHUNK_SIZE=self.chunk_size,
            num_stages=num_stages,
        )

    def apply_gated_norm(self) -> None:
        params = self._params
        num_rows = len(self._x) * params.value_heads
        heads.apply_gated_norm[(cdiv(num_rows, _NORMALIZED_HEADS_PER_PROGRAM),)](
            self._x,
            params.norm.weight,
            self.out,
            float(params.norm.epsilon),
            num_rows,
            **self._x_sizes,
            VALUE_HEADS=params.value_heads,
            VALUE_SIZE=params.value_size,
            BLOCK_ROWS=_NORMALIZED_HEADS_PER_PROGRAM,
            BLOCK_VALUE=self._block_value,
        )
