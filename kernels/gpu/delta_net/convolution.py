"""The causal convolution with SiLU, which turns `x` into queries, keys and values in `qkv`.

X_WIDTH is the width of the layer's input `x`, and CHANNELS that of its first part, which is
convolved. `tokens` is always [rows, 1], with indices in the batch, and `is_token` masks it.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.heads import to_unit_length
from nanoserve.kernels.gpu.delta_net.segments import (
    MAX_RECURRENT_TOKENS,
    find_segment_end,
    load_chunk,
)
from nanoserve.kernels.gpu.delta_net.states import LAYOUT_SIZES, NO_STATE, locate_rows


@triton.jit
def _load_inputs(
    x: tl.tensor,  # [all tokens, X_WIDTH]
    tail: tl.tensor,  # [CONV_WIDTH - 1, CHANNELS]: the sequence's inputs before `start`
    start: tl.tensor,  # The sequence's first token in the batch.
    tokens: tl.tensor,  # They may be up to CONV_WIDTH - 1 before `start`.
    channels: tl.tensor,  # [1, columns]
    in_bounds: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, columns]: the convolution's inputs, from this step or from the ones before."""
    own_rows = x + tokens.to(tl.int64) * X_WIDTH
    earlier_rows = tail + (tokens - start + CONV_WIDTH - 1) * CHANNELS
    # One load would do, but AMD's compiler cannot choose between two tensors' pointers.
    earlier = tl.load(earlier_rows + channels, in_bounds & (tokens < start), other=0.0)
    own = tl.load(own_rows + channels, in_bounds & (tokens >= start), other=0.0)
    return tl.where(tokens < start, earlier, own).to(tl.float32)


@triton.jit
def _convolve(
    x: tl.tensor,  # This and the next two are as in `_load_inputs`.
    tail: tl.tensor,
    start: tl.tensor,
    conv_weight: tl.tensor,  # [CONV_WIDTH, CHANNELS]
    tokens: tl.tensor,
    is_token: tl.tensor,
    channels: tl.tensor,  # [1, columns]
    is_channel: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, columns] after the convolution and SiLU. Padding is zero."""
    in_bounds = is_token & is_channel
    total = tl.zeros(in_bounds.shape, tl.float32)
    for tap in tl.static_range(CONV_WIDTH):
        sources = tokens - (CONV_WIDTH - 1 - tap)
        inputs = _load_inputs(
            x, tail, start, sources, channels, in_bounds, X_WIDTH, CHANNELS, CONV_WIDTH
        )
        weights = tl.load(conv_weight + tap * CHANNELS + channels, is_channel, other=0.0)
        total += inputs * weights
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=LAYOUT_SIZES)
def convolve_sequences(
    x: tl.tensor,  # [tokens, X_WIDTH]
    tails: tl.tensor,  # [sequences, CONV_WIDTH - 1, CHANNELS]
    conv_weight: tl.tensor,  # [CONV_WIDTH, CHANNELS]
    qkv: tl.tensor,  # [tokens, CHANNELS]
    query_starts: tl.tensor,  # [sequences + 1]
    sources: tl.tensor,  # [sequences]
    targets: tl.tensor,  # [tokens]
    pool: tl.tensor,  # This and the next five are the layout of states.py.
    tables: tl.tensor,
    block_stride: int,
    table_width: int,
    rows_per_block: int,
    first_row: int,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    MATRIX_ROWS: tl.constexpr,  # The rows of a state before its tail.
    ROW_SIZE: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,  # CONV_WIDTH - 1, padded to a power of two.
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Stores the tails of every sequence's targets, and convolves the short sequences.

    The grid is (sequences, blocks of channels). A source's tail may be overwritten here, so it is
    first copied to `tails`, which the convolution of long sequences reads too.
    """
    sequence = tl.program_id(0)
    start = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if start == end:
        return
    layout = pool, tables, block_stride, table_width, rows_per_block, first_row
    ages = tl.arange(0, BLOCK_TAIL)[:, None]  # The oldest input comes first.
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    in_bounds = (ages < CONV_WIDTH - 1) & (channels < CHANNELS)
    elements = ages * CHANNELS + channels
    rows = MATRIX_ROWS + elements // ROW_SIZE
    columns = elements % ROW_SIZE

    source = tl.load(sources + sequence)
    is_stored = in_bounds & (source != NO_STATE)
    source_rows = locate_rows(layout, source, rows, is_stored, ROW_SIZE)
    old_inputs = tl.load(source_rows + columns, is_stored, other=0.0)
    tail = tails + sequence.to(tl.int64) * (CONV_WIDTH - 1) * CHANNELS
    # This rounds nothing, because the inputs once had that dtype.
    tl.store(tail + elements, old_inputs.to(tail.dtype.element_ty), in_bounds)
    tl.debug_barrier()  # Threads now read each other's part of the copy, and overwrite the source.

    if end - start <= MAX_RECURRENT_TOKENS:
        for first in range(start, end, BLOCK_TAIL):
            is_token = first + ages < end
            arguments = x, tail, start, conv_weight, first + ages, is_token, channels
            result = _convolve(*arguments, channels < CHANNELS, X_WIDTH, CHANNELS, CONV_WIDTH)
            places = qkv + (first + ages).to(tl.int64) * CHANNELS + channels
            tl.store(places, result.to(qkv.dtype.element_ty), is_token & (channels < CHANNELS))

    segment_end = start
    while segment_end < end:
        segment_end = find_segment_end(targets, segment_end, end)
        target = tl.load(targets + segment_end - 1)
        if target != NO_STATE:
            tokens = segment_end - (CONV_WIDTH - 1) + ages
            inputs = _load_inputs(
                x, tail, start, tokens, channels, in_bounds, X_WIDTH, CHANNELS, CONV_WIDTH
            )
            target_rows = locate_rows(layout, target, rows, in_bounds, ROW_SIZE)
            tl.store(target_rows + columns, inputs, in_bounds)


@triton.jit
def convolve_chunks(
    x: tl.tensor,  # [tokens, X_WIDTH]
    tails: tl.tensor,  # [sequences, CONV_WIDTH - 1, CHANNELS], from `convolve_sequences`
    conv_weight: tl.tensor,  # [CONV_WIDTH, CHANNELS]
    qkv: tl.tensor,  # [tokens, CHANNELS]
    query_starts: tl.tensor,  # [sequences + 1]
    num_chunks: tl.tensor,  # This and the next are from `list_chunks`.
    chunks: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,  # The larger of the two sizes, padded to a power of two.
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Convolves one head of some chunks. The grid is (any number, query + key + value heads).

    Unlike those of short sequences, these queries and keys are stored after their L2 norm.
    """
    head = tl.program_id(1)
    value_head = head - 2 * KEY_HEADS
    is_value = value_head >= 0
    value_channel = 2 * KEY_HEADS * KEY_SIZE + value_head * VALUE_SIZE
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    channels = tl.where(is_value, value_channel, head * KEY_SIZE) + dims
    is_channel = tl.where(is_value, dims < VALUE_SIZE, dims < KEY_SIZE)
    for index in range(tl.program_id(0), tl.load(num_chunks), tl.num_programs(0)):
        sequence, chunk_tokens, is_in_chunk = load_chunk(chunks, index, CHUNK_SIZE)
        tokens = chunk_tokens[:, None]
        is_token = is_in_chunk[:, None]
        tail = tails + sequence.to(tl.int64) * (CONV_WIDTH - 1) * CHANNELS
        inputs = x, tail, tl.load(query_starts + sequence), conv_weight, tokens, is_token
        result = _convolve(*inputs, channels, is_channel, X_WIDTH, CHANNELS, CONV_WIDTH)
        if not is_value:
            result = to_unit_length(result) * tl.where(head < KEY_HEADS, KEY_SIZE**-0.5, 1.0)
        places = qkv + tokens.to(tl.int64) * CHANNELS + channels
        tl.store(places, result.to(qkv.dtype.element_ty), is_token & is_channel)
