"""The delta rule one token at a time, for decoding and draft tokens. It is bound by memory."""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.heads import (
    load_gates,
    load_head,
    store_gated_norm,
    to_unit_length,
)
from nanoserve.kernels.gpu.delta_net.segments import MAX_RECURRENT_TOKENS
from nanoserve.kernels.gpu.delta_net.states import LAYOUT_SIZES, load_matrix, store_matrix


@triton.jit(do_not_specialize=LAYOUT_SIZES)
def scan_tokens(
    x: tl.tensor,  # [tokens, X_WIDTH]
    qkv: tl.tensor,  # [tokens, CHANNELS], from `convolve_sequences`
    decay_rates: tl.tensor,  # This and the next two are tensors of `DeltaNetParams`.
    decay_bias: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,  # [tokens, VALUE_HEADS, VALUE_SIZE]
    epsilon: float,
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
    BLOCK_KEY: tl.constexpr,  # Each of these two is its size, padded to a power of two.
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Runs one value head of a short sequence. The grid is (sequences, value heads).

    The head's whole matrix stays in registers, so the gated norm is fused with it.
    """
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    start = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if (start == end) | (end - start > MAX_RECURRENT_TOKENS):
        return
    layout = pool, tables, block_stride, table_width, rows_per_block, first_row
    columns = tl.arange(0, BLOCK_VALUE)[None, :]
    source = tl.load(sources + sequence)
    matrix = load_matrix(layout, source, head, columns, KEY_SIZE, VALUE_SIZE, BLOCK_KEY)

    query_channel = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    key_channel = KEY_HEADS * KEY_SIZE + query_channel
    value_channel = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
    # Addresses that were hoisted out of the loop would take more registers than are left.
    for token in tl.range(start, end, disable_licm=True):
        tokens = token + tl.zeros([1, 1], tl.int64)
        is_token = tl.full([1, 1], True, tl.int1)
        row = tokens, is_token
        heads = qkv + tokens * CHANNELS
        key = load_head(heads + key_channel, is_token, KEY_SIZE, BLOCK_KEY).to(tl.float32)
        key = tl.trans(to_unit_length(key))
        value = load_head(heads + value_channel, is_token, VALUE_SIZE, BLOCK_VALUE).to(tl.float32)
        log_decay, beta = load_gates(x, decay_rates, decay_bias, *row, head, X_WIDTH, VALUE_HEADS)

        matrix *= tl.exp(log_decay)
        recalled = tl.sum(key * matrix, axis=0)[None, :]
        matrix += key * (beta * (value - recalled))
        store_matrix(matrix, layout, tl.load(targets + token), head, columns, KEY_SIZE, VALUE_SIZE)

        query = load_head(heads + query_channel, is_token, KEY_SIZE, BLOCK_KEY).to(tl.float32)
        query = tl.trans(to_unit_length(query)) * KEY_SIZE**-0.5
        result = tl.sum(query * matrix, axis=0)[None, :]
        norm = x, norm_weight, out, epsilon
        store_gated_norm(result, *norm, *row, head, X_WIDTH, CHANNELS, VALUE_HEADS, VALUE_SIZE)
