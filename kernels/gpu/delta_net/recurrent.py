"""The delta rule one token at a time, for decoding and draft tokens. It is bound by memory."""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.heads import load_gates, load_head, to_unit_length
from nanoserve.kernels.gpu.delta_net.segments import MAX_RECURRENT_TOKENS
from nanoserve.kernels.gpu.delta_net.states import LAYOUT_SIZES, load_matrix, store_matrix


@triton.jit(do_not_specialize=LAYOUT_SIZES)
def scan_tokens(
    x: tl.tensor,  # [tokens, X_WIDTH]
    qkv: tl.tensor,  # [tokens, CHANNELS], from `convolve_sequences`
    decay_rates: tl.tensor,  # [VALUE_HEADS]
    decay_bias: tl.tensor,  # [VALUE_HEADS]
    out: tl.tensor,  # [tokens, VALUE_HEADS, VALUE_SIZE]: the results, before their norm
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
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,  # KEY_SIZE, padded to a power of two.
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Takes some columns of a head's matrix through a short sequence's tokens, in registers.

    The columns are independent. The grid is (blocks of columns, value heads, sequences).
    """
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    start = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if (start == end) | (end - start > MAX_RECURRENT_TOKENS):
        return
    layout = pool, tables, block_stride, table_width, rows_per_block, first_row
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    source = tl.load(sources + sequence)
    matrix = load_matrix(layout, source, head, columns, KEY_SIZE, VALUE_SIZE, BLOCK_KEY)

    query_channel = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    key_channel = KEY_HEADS * KEY_SIZE + query_channel
    value_channels = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns
    for token in range(start, end):
        tokens = token + tl.zeros([1, 1], tl.int64)
        is_token = tl.full([1, 1], True, tl.int1)
        row = qkv + tokens * CHANNELS
        query = load_head(row + query_channel, is_token, KEY_SIZE, BLOCK_KEY).to(tl.float32)
        query = tl.trans(to_unit_length(query)) * KEY_SIZE**-0.5
        key = load_head(row + key_channel, is_token, KEY_SIZE, BLOCK_KEY).to(tl.float32)
        key = tl.trans(to_unit_length(key))
        value = tl.load(row + value_channels, columns < VALUE_SIZE, other=0.0).to(tl.float32)
        log_decay, beta = load_gates(
            x, decay_rates, decay_bias, tokens, is_token, head, X_WIDTH, VALUE_HEADS
        )

        matrix *= tl.exp(log_decay)
        recalled = tl.sum(key * matrix, axis=0)[None, :]
        matrix += key * (beta * (value - recalled))
        result = tl.sum(query * matrix, axis=0)[None, :]
        places = out + (tokens * VALUE_HEADS + head) * VALUE_SIZE + columns
        tl.store(places, result.to(out.dtype.element_ty), columns < VALUE_SIZE)
        store_matrix(matrix, layout, tl.load(targets + token), head, columns, KEY_SIZE, VALUE_SIZE)
