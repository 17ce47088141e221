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

The products have operands in the model's dtype. Their sums, the decays and S are float32.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.delta_net.heads import load_gates, load_head, store_gated_norm
from nanoserve.kernels.gpu.delta_net.segments import (
    MAX_RECURRENT_TOKENS,
    find_segment_end,
    load_chunk,
)
from nanoserve.kernels.gpu.delta_net.states import LAYOUT_SIZES, load_matrix, store_matrix


@triton.jit
def _zero_or_nan(x: tl.tensor) -> tl.tensor:
    """Returns [rows, 1]: zero for each row of `x` that is finite, and NaN for any other."""
    return tl.sum(x.to(tl.float32) * 0.0, axis=1)[:, None]


@triton.jit
def _zero_unless_finite(x: tl.tensor) -> tl.tensor:
    """Keeps a bad token from earlier ones, whose sums would multiply its NaN by zero."""
    return tl.where(x * 0.0 == 0.0, x, 0.0)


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
    # Masks that were hoisted out of the loop would spill from the registers.
    count = tl.load(num_chunks)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), disable_licm=True):
        _, tokens, is_token = load_chunk(chunks, index, CHUNK_SIZE)
        rows = qkv + tokens.to(tl.int64) * CHANNELS
        query = load_head(rows + query_channel, is_token, KEY_SIZE, BLOCK_KEY)
        key = load_head(rows + key_channel, is_token, KEY_SIZE, BLOCK_KEY)
        value = load_head(rows + value_channel, is_token, VALUE_SIZE, BLOCK_VALUE)
        log_decays, betas = load_gates(
            x, decay_rates, decay_bias, tokens, is_token, head, X_WIDTH, VALUE_HEADS
        )
        entries = tokens.to(tl.int64) * VALUE_HEADS + head
        # A bad token's terms are dropped, so this NaN is what spoils it and the tokens after it.
        zero_or_nan = _zero_or_nan(key) + _zero_or_nan(value) + betas * 0.0
        log_from_start = tl.cumsum(log_decays + zero_or_nan, axis=0)
        tl.store(decays_from_start + entries, tl.exp(log_from_start), is_token)
        # Each decay has a sum of its own, and no exponent is positive. After one strong decay, a
        # difference of two running sums would lose the weak ones that follow.
        log_steps = tl.where(i > j, log_decays, 0.0)
        tl.store(decays_to_end + entries, tl.exp(tl.sum(log_steps, axis=0))[:, None], is_token)
        decays = tl.exp(tl.cumsum(log_steps, axis=0))

        products = tl.dot(query, tl.trans(key), input_precision="ieee")
        chunk_scores = tl.where(i >= j, products * decays, 0.0)
        tl.store(scores + entries * CHUNK_SIZE + j, chunk_scores.to(dtype), is_token)

        overlaps = tl.dot(key, tl.trans(key), input_precision="ieee")
        couplings = _zero_unless_finite(tl.where(i > j, betas * decays * overlaps, 0.0))
        weights = _invert_unit_triangle(couplings, dtype) * tl.trans(_zero_unless_finite(betas))
        tl.store(update_weights + entries * CHUNK_SIZE + j, weights.to(dtype), is_token)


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
            errors = _zero_unless_finite(value.to(tl.float32) - recalled)
            updates = tl.dot(weights, errors.to(dtype), input_precision="ieee")
            results = from_start * tl.dot(query, rounded, input_precision="ieee")
            results = tl.dot(chunk_scores, updates.to(dtype), results, input_precision="ieee")
            tl.store(out + entries * VALUE_SIZE + columns, results.to(dtype), is_value)
            lasting = (to_end * updates).to(dtype)
            matrix = tl.dot(tl.trans(key), lasting, whole_decay * matrix, input_precision="ieee")
        target = tl.load(targets + segment_end - 1)
        store_matrix(matrix, layout, target, head, columns, KEY_SIZE, VALUE_SIZE)
        first = segment_end


@triton.jit
def normalize_chunks(
    x: tl.tensor,  # [tokens, X_WIDTH]
    norm_weight: tl.tensor,  # [VALUE_SIZE]
    out: tl.tensor,  # [tokens, VALUE_HEADS, VALUE_SIZE], from `scan_chunks`
    epsilon: float,
    num_chunks: tl.tensor,  # This and the next are from `list_chunks`.
    chunks: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    CHUNK_SIZE: tl.constexpr,
) -> None:
    """Applies the gated norm to `out` in place. The grid is (any number, value heads)."""
    head = tl.program_id(1)
    for index in range(tl.program_id(0), tl.load(num_chunks), tl.num_programs(0)):
        _, tokens, is_token = load_chunk(chunks, index, CHUNK_SIZE)
        heads = out + (tokens.to(tl.int64) * VALUE_HEADS + head) * VALUE_SIZE
        results = load_head(heads, is_token, VALUE_SIZE, BLOCK_VALUE).to(tl.float32)
        tl.debug_barrier()  # As in `load_matrix`.
        arguments = x, norm_weight, out, epsilon, tokens, is_token, head
        store_gated_norm(results, *arguments, X_WIDTH, CHANNELS, VALUE_HEADS, VALUE_SIZE)
