"""The delta rule's chunked form, for prefill: matrix products over chunks of tokens.

Let S be a head's matrix before a chunk, and Q, K and V the chunk's rows. D[i, j] is the decay from
after token j to after token i, and is 0 for j > i. d[i] is the decay from S to after token i. Each
token adds outer(key, update) to the matrix, and its update depends on the earlier ones:

    A = beta * D * (K @ K.T), below the diagonal
    U = inverse(I + A) @ (beta * (V - d * (K @ S)))
    results = d * (Q @ S) + (D * (Q @ K.T)) @ U
    next S = d[last] * S + K.T @ (D[last, :, None] * U)

`prepare_chunks` computes what does not depend on S, for all the chunks at once. `scan_chunks` then
takes each sequence's chunks in order. A chunk ends early at a token that has a target, so states
are needed only between chunks.

The products have operands in the model's dtype. Their sums, the decays and S are float32. When
a key repeats, a chunk's updates nearly cancel, which magnifies their rounding errors. So the
inverse, and the updates to S, are each split into a rounded part and a remainder, and both parts
are multiplied.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.heads import load_gates, load_head
from nanoserve.kernels.gpu.delta_net.segments import (
    MAX_RECURRENT_TOKENS,
    find_segment_end,
    load_chunk,
)
from nanoserve.kernels.gpu.delta_net.states import LAYOUT_SIZES, load_matrix, store_matrix

_STRONGEST_LOG_DECAY = tl.constexpr(-128.0)  # Its exponential is zero in float32.
# Up to 128 such logarithms, each a multiple of 1 / _COARSE_STEPS, add up exactly in float32.
_COARSE_STEPS = tl.constexpr(1024.0)


@triton.jit
def _zero_unless_finite(x: tl.tensor) -> tl.tensor:
    """Keeps a bad token from earlier ones, whose sums would multiply its NaN by zero."""
    return tl.where(x * 0.0 == 0.0, x, 0.0)


@triton.jit
def _in_two_parts(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns `x` rounded to `dtype`, and what that rounding lost."""
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def _running_sums(log_decays: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the running sums of a chunk's `log_decays` in two parts, which add up to them.

    A decay between two tokens is a difference of these sums. After one strong decay, a single float
    would round away the weak ones that follow. The coarse part is therefore exact, and the fine
    part is small.
    """
    log_decays = tl.maximum(log_decays, _STRONGEST_LOG_DECAY, tl.PropagateNan.ALL)
    coarse = tl.floor(log_decays * _COARSE_STEPS + 0.5) / _COARSE_STEPS
    return tl.cumsum(coarse), tl.cumsum(log_decays - coarse)


@triton.jit
def _invert_unit_triangle(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns inverse(I + lower), where `lower` is zero on and above its diagonal.

    Each pass joins pairs of inverted diagonal blocks into blocks of twice the size. That is forward
    substitution, and as stable. A power series would lose every digit when a key repeats.
    """
    # No element of the inverse is above 1 in size, so float16 serves better than bfloat16.
    operand_type: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    indices = tl.arange(0, lower.shape[0])
    # Two indices are in the two halves of a block of 2 * size if this is in [size, 2 * size).
    differing_bits = indices[:, None] ^ indices[None, :]
    inverse = tl.where(differing_bits == 1, -lower, 0.0) + (differing_bits == 0).to(tl.float32)
    size = 2
    while size < lower.shape[0]:
        is_corner = (differing_bits >= size) & (differing_bits < 2 * size)
        corners = tl.where(is_corner, lower, 0.0).to(operand_type)
        blocks = inverse.to(operand_type)
        half_product = tl.dot(blocks, corners, input_precision="ieee")
        inverse -= tl.dot(half_product.to(operand_type), blocks, input_precision="ieee")
        size *= 2
    return inverse


@triton.jit
def prepare_chunks(
    x: tl.tensor,  # [tokens, X_WIDTH]
    qkv: tl.tensor,  # [tokens, CHANNELS], from `convolve_chunks`
    decay_rates: tl.tensor,  # [VALUE_HEADS]
    decay_bias: tl.tensor,  # [VALUE_HEADS]
    num_chunks: tl.tensor,  # This and the next are from `list_chunks`.
    chunks: tl.tensor,
    update_weights: tl.tensor,  # The rest are the results, which `PreparedChunks` describes.
    scores: tl.tensor,
    decays_from_start: tl.tensor,
    decays_to_end: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,  # Each of these two is its size, padded to a power of two.
    BLOCK_VALUE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Prepares one value head of some chunks. The grid is (any number, value heads)."""
    dtype: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(1)
    query_channel = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    key_channel = KEY_HEADS * KEY_SIZE + query_channel
    value_channel = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE
    i = tl.arange(0, CHUNK_SIZE)[:, None]
    j = tl.arange(0, CHUNK_SIZE)[None, :]
    count = tl.load(num_chunks)
    # Masks that were hoisted out of the loop would spill from the registers.
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), disable_licm=True):
        _, tokens, is_token = load_chunk(chunks, index, CHUNK_SIZE)
        entries = tokens.to(tl.int64) * VALUE_HEADS + head
        rows = qkv + tokens[:, None].to(tl.int64) * CHANNELS
        is_row = is_token[:, None]
        log_decays, betas = load_gates(
            x, decay_rates, decay_bias, tokens, is_token, head, X_WIDTH, VALUE_HEADS
        )
        # A value or beta that is not finite is dropped, so this NaN marks it and the later tokens.
        value = load_head(rows + value_channel, is_row, VALUE_SIZE, BLOCK_VALUE).to(tl.float32)
        zero_or_nan = tl.sum(value * 0.0, axis=1) + betas * 0.0
        coarse, fine = _running_sums(log_decays + zero_or_nan)
        tl.store(decays_from_start + entries, tl.exp(coarse + fine), is_token)
        is_last = tl.arange(0, CHUNK_SIZE) == CHUNK_SIZE - 1
        coarse_to_end = tl.sum(tl.where(is_last, coarse, 0.0)) - coarse
        fine_to_end = tl.sum(tl.where(is_last, fine, 0.0)) - fine
        tl.store(decays_to_end + entries, tl.exp(coarse_to_end + fine_to_end), is_token)
        decays = tl.exp((coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :]))

        query = load_head(rows + query_channel, is_row, KEY_SIZE, BLOCK_KEY)
        key = load_head(rows + key_channel, is_row, KEY_SIZE, BLOCK_KEY)
        products = tl.dot(query, tl.trans(key), input_precision="ieee")
        offsets = entries[:, None] * CHUNK_SIZE + j
        tl.store(scores + offsets, tl.where(i >= j, products * decays, 0.0).to(dtype), is_row)

        overlaps = tl.dot(key, tl.trans(key), input_precision="ieee")
        couplings = _zero_unless_finite(tl.where(i > j, betas[:, None] * decays * overlaps, 0.0))
        weights = _invert_unit_triangle(couplings, dtype) * _zero_unless_finite(betas)[None, :]
        tl.store(update_weights + offsets, weights, is_row)


@triton.jit(do_not_specialize=LAYOUT_SIZES)
def scan_chunks(
    qkv: tl.tensor,  # [tokens, CHANNELS], from `convolve_chunks`
    update_weights: tl.tensor,  # This and the next three are the tensors of `PreparedChunks`.
    scores: tl.tensor,
    decays_from_start: tl.tensor,
    decays_to_end: tl.tensor,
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
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Takes some columns of a head's matrix through a long sequence's chunks.

    The columns are independent. The grid is (blocks of columns, value heads, sequences).
    """
    dtype: tl.constexpr = qkv.dtype.element_ty
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first = tl.load(query_starts + sequence)
    end = tl.load(query_starts + sequence + 1)
    if end - first <= MAX_RECURRENT_TOKENS:
        return
    layout = pool, tables, block_stride, table_width, rows_per_block, first_row
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    source = tl.load(sources + sequence)
    matrix = load_matrix(layout, source, head, columns, KEY_SIZE, VALUE_SIZE, BLOCK_KEY)

    query_channel = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    key_channel = KEY_HEADS * KEY_SIZE + query_channel
    value_channels = 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns
    j = tl.arange(0, CHUNK_SIZE)[None, :]
    while first < end:
        segment_end = find_segment_end(targets, first, end)
        for chunk_start in range(first, segment_end, CHUNK_SIZE):
            tokens = (chunk_start + tl.arange(0, CHUNK_SIZE)[:, None]).to(tl.int64)
            is_token = tokens < segment_end
            is_value = is_token & (columns < VALUE_SIZE)
            qkv_rows = qkv + tokens * CHANNELS
            query = load_head(qkv_rows + query_channel, is_token, KEY_SIZE, BLOCK_KEY)
            key = load_head(qkv_rows + key_channel, is_token, KEY_SIZE, BLOCK_KEY)
            value = tl.load(qkv_rows + value_channels, is_value, other=0.0)
            entries = tokens * VALUE_HEADS + head
            weights = tl.load(update_weights + entries * CHUNK_SIZE + j, is_token, other=0.0)
            chunk_scores = tl.load(scores + entries * CHUNK_SIZE + j, is_token, other=0.0)
            from_start = tl.load(decays_from_start + entries, is_token, other=0.0)
            to_end = tl.load(decays_to_end + entries, is_token, other=0.0)
            last_token = tl.minimum(chunk_start + CHUNK_SIZE, segment_end) - 1
            whole_decay = tl.load(decays_from_start + last_token * VALUE_HEADS + head)

            rounded = matrix.to(dtype)
            recalled = from_start * tl.dot(key, rounded, input_precision="ieee")
            errors = _zero_unless_finite(value.to(tl.float32) - recalled).to(dtype)
            high_weights, low_weights = _in_two_parts(weights, dtype)
            updates = tl.dot(high_weights, errors, input_precision="ieee")
            if dtype != tl.float32:
                updates = tl.dot(low_weights, errors, updates)
            results = from_start * tl.dot(query, rounded, input_precision="ieee")
            results = tl.dot(chunk_scores, updates.to(dtype), results, input_precision="ieee")
            tl.store(out + entries * VALUE_SIZE + columns, results.to(dtype), is_value)
            high, low = _in_two_parts(to_end * updates, dtype)
            matrix = tl.dot(tl.trans(key), high, whole_decay * matrix, input_precision="ieee")
            if dtype != tl.float32:
                matrix = tl.dot(tl.trans(key), low, matrix)
        target = tl.load(targets + segment_end - 1)
        store_matrix(matrix, layout, target, head, columns, KEY_SIZE, VALUE_SIZE)
        first = segment_end
