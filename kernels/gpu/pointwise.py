"""The small kernels that work on each token alone. backend.py launches them.

Row offsets are int64 throughout, because a tensor may have more than 2**31 elements.
"""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.eight_bit import narrow, row_scales


@triton.jit(do_not_specialize=["first_id", "num_ids"])
def embed(
    token_ids: tl.tensor,  # [tokens]
    table: tl.tensor,  # [num_ids, SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    first_id: int,
    num_ids: int,
    scale: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Looks up tokens in a shard of the embedding table. The grid is (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.zeros([BLOCK], tl.int64) + tl.load(token_ids + token) - first_id
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_in_shard = (columns < SIZE) & (row >= 0) & (row < num_ids)
    values = tl.load(table + row * SIZE + columns, is_in_shard, other=0).to(tl.float32)
    tl.store(out + token * SIZE + columns, values * scale, columns < SIZE)


@triton.jit
def add_rms_norm(
    update: tl.tensor | None,  # [tokens, SIZE]
    residual: tl.tensor,  # [tokens, SIZE]
    weight: tl.tensor,  # [SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    epsilon: float,
    update_scale: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fuses the residual add with RMSNorm. The grid is (tokens,), and one block covers a row."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(residual + offsets, columns < SIZE, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, columns < SIZE, other=0.0).to(tl.float32) * update_scale
        tl.store(residual + offsets, x, columns < SIZE)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)
    x *= inverse_rms * tl.load(weight + columns, columns < SIZE, other=0.0)
    tl.store(out + offsets, x.to(out.dtype.element_ty), columns < SIZE)


@triton.jit
def act_and_mul(
    gate_up: tl.tensor,  # [tokens, 2 * SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    IS_GELU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes SiLU(gate) * up or GELU(gate) * up. The grid is (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = gate_up + token * 2 * SIZE
    gate = tl.load(row + columns, columns < SIZE, other=0.0).to(tl.float32)
    up = tl.load(row + SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    # SiLU and GELU's tanh form are both gate * sigmoid(something), as 1 + tanh(z) = 2 sigmoid(2z).
    sigmoid_input = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    targets = out + token * SIZE + columns
    result = gate * tl.sigmoid(sigmoid_input) * up
    tl.store(targets, result.to(out.dtype.element_ty), columns < SIZE)


@triton.jit
def apply_softcap(scores: tl.tensor, softcap: float) -> tl.tensor:
    """Returns softcap * tanh(scores / softcap), with an error of about softcap * float32's epsilon.

    Triton has no portable tanh, so this uses tanh(z) = 2 sigmoid(2z) - 1.
    """
    return 2 * softcap * tl.sigmoid(scores * (2 / softcap)) - softcap


@triton.jit
def soft_cap(logits: tl.tensor, cap: float, width: int, BLOCK: tl.constexpr) -> None:
    """Soft-caps `logits` [rows, width] in place. The grid is (rows, blocks of a row)."""
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * width + ids
    capped = apply_softcap(tl.load(pointers, ids < width).to(tl.float32), cap)
    tl.store(pointers, capped.to(logits.dtype.element_ty), ids < width)


@triton.jit
def apply_token_bitmask(
    logits: tl.tensor,  # [all rows, width]
    rows: tl.tensor,  # [masked rows]
    bitmask: tl.tensor,  # uint8 [masked rows, ceil(width / 8)]
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    """Sets a logit to -inf where its bit is 0. The grid is (masked rows, blocks of a row)."""
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row_bitmask = bitmask + index * ((width + 7) // 8)
    bits = tl.load(row_bitmask + ids // 8, ids < width, other=0).to(tl.int32)
    is_banned = (ids < width) & (((bits >> (ids % 8)) & 1) == 0)
    minus_infinity = tl.full([BLOCK], float("-inf"), tl.float32).to(logits.dtype.element_ty)
    tl.store(logits + tl.load(rows + index) * width + ids, minus_infinity, is_banned)


@triton.jit
def _norm_and_rope(
    source: tl.tensor,  # [heads, 1]: a pointer to each head
    target: tl.tensor,  # [heads, 1]: where each head's result goes, which may be `source`
    target_scale: tl.tensor | None,  # Where the scale goes, if the result is one quantized head.
    is_head: tl.tensor,  # [heads, 1]
    norm_weight: tl.tensor | None,  # [HEAD_SIZE]
    epsilon: float,
    cos: tl.tensor,  # [1, BLOCK_HALF]
    sin: tl.tensor,  # [1, BLOCK_HALF]
    zero_or_nan: tl.tensor,  # A scalar that is added to the result. NaN marks a key as invalid.
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Applies RMSNorm, if there is a weight, and then RoPE to some heads."""
    pairs = tl.arange(0, BLOCK_HALF)[None, :]
    is_pair = pairs < HEAD_SIZE // 2
    dims1 = pairs
    dims2 = pairs + HEAD_SIZE // 2
    if ROTARY_SIZE < HEAD_SIZE:
        # The elements that RoPE leaves alone are paired too, and are rotated by an angle of 0.
        dims1 = tl.where(pairs < ROTARY_SIZE // 2, pairs, pairs + ROTARY_SIZE // 2)
        dims2 = tl.where(pairs < ROTARY_SIZE // 2, pairs + ROTARY_SIZE // 2, dims2)
    x1 = tl.load(source + dims1, is_head & is_pair, other=0.0).to(tl.float32)
    x2 = tl.load(source + dims2, is_head & is_pair, other=0.0).to(tl.float32)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, axis=1)[:, None] / HEAD_SIZE + epsilon)
        x1 *= inverse_rms * tl.load(norm_weight + dims1, is_pair, other=0.0)
        x2 *= inverse_rms * tl.load(norm_weight + dims2, is_pair, other=0.0)
    # Several warps may each hold a copy of a small tile. All of them must read it before any of
    # them overwrites it.
    tl.debug_barrier()
    out1 = x1 * cos - x2 * sin + zero_or_nan
    out2 = x2 * cos + x1 * sin
    if target_scale is not None:
        dtype: tl.constexpr = target.dtype.element_ty
        scale = tl.maximum(row_scales(out1, dtype), row_scales(out2, dtype), tl.PropagateNan.ALL)
        tl.store(target_scale + tl.zeros([1, 1], tl.int32), scale)
        out1 = narrow(out1 / scale, dtype)
        out2 = narrow(out2 / scale, dtype)
    tl.store(target + dims1, out1.to(target.dtype.element_ty), is_head & is_pair)
    tl.store(target + dims2, out2.to(target.dtype.element_ty), is_head & is_pair)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,  # [tokens, (GROUP_SIZE + 2) * KV_HEADS, HEAD_SIZE]
    rope_rows: tl.tensor,  # [tokens]
    slot_mapping: tl.tensor,  # [tokens]
    rope_table: tl.tensor | None,  # [positions, ROTARY_SIZE]
    key_cache: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    value_cache: tl.tensor,  # [slots, KV_HEADS, HEAD_SIZE]
    key_scales: tl.tensor | None,  # [slots, KV_HEADS], for a quantized cache
    value_scales: tl.tensor | None,  # [slots, KV_HEADS], for a quantized cache
    query_norm: tl.tensor | None,  # [HEAD_SIZE]
    key_norm: tl.tensor | None,  # [HEAD_SIZE]
    epsilon: float,
    GROUP_SIZE: tl.constexpr,  # The number of query heads for each KV head.
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,  # GROUP_SIZE, padded to a power of two.
    BLOCK_HALF: tl.constexpr,  # Half of HEAD_SIZE, padded to a power of two.
) -> None:
    """Applies QK-norm and RoPE, and writes keys and values to the paged KV cache.

    The grid is (tokens, KV heads). A program takes one KV head and the query heads of its group.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    row = qkv + token * (GROUP_SIZE + 2) * KV_HEADS * HEAD_SIZE
    cos = tl.full([1, BLOCK_HALF], 1, tl.float32)
    sin = tl.zeros([1, BLOCK_HALF], tl.float32)
    if rope_table is not None:
        pairs = tl.arange(0, BLOCK_HALF)[None, :]
        cos_sin = rope_table + tl.load(rope_rows + token).to(tl.int64) * ROTARY_SIZE + pairs
        cos = tl.load(cos_sin, pairs < ROTARY_SIZE // 2, other=1.0)
        sin = tl.load(cos_sin + ROTARY_SIZE // 2, pairs < ROTARY_SIZE // 2, other=0.0)
    entry = tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + kv_head

    # The queries are rotated in place.
    heads_in_group = tl.arange(0, BLOCK_HEADS)[:, None]
    queries = row + (kv_head * GROUP_SIZE + heads_in_group) * HEAD_SIZE
    _norm_and_rope(
        queries,
        queries,
        None,
        heads_in_group < GROUP_SIZE,
        query_norm,
        epsilon,
        cos,
        sin,
        0.0,
        HEAD_SIZE,
        ROTARY_SIZE,
        BLOCK_HALF,
    )

    # A value that is not finite is cached as zero, and its key as NaN. interface.py says why.
    key = row + (GROUP_SIZE * KV_HEADS + kv_head) * HEAD_SIZE
    dims = tl.arange(0, 2 * BLOCK_HALF)[None, :]
    value = tl.load(key + KV_HEADS * HEAD_SIZE + dims, dims < HEAD_SIZE, other=0.0).to(tl.float32)
    zero_or_nan = tl.sum(value * 0.0)
    value = tl.where(zero_or_nan == 0, value, 0.0)
    single_head = tl.zeros([1, 1], tl.int32)  # Adding it gives a scalar pointer the shape [1, 1].
    key_scale_target = key_scales
    if key_scales is not None and value_scales is not None:
        key_scale_target = key_scales + entry
        value_scale = row_scales(value, value_cache.dtype.element_ty)
        tl.store(value_scales + entry + single_head, value_scale)
        value = narrow(value / value_scale, value_cache.dtype.element_ty)
    value_targets = value_cache + entry * HEAD_SIZE + dims
    tl.store(value_targets, value.to(value_cache.dtype.element_ty), dims < HEAD_SIZE)

    # The key is rotated on its way into the cache.
    key_target = key_cache + entry * HEAD_SIZE + single_head
    _norm_and_rope(
        key + single_head,
        key_target,
        key_scale_target,
        single_head == 0,
        key_norm,
        epsilon,
        cos,
        sin,
        zero_or_nan,
        HEAD_SIZE,
        ROTARY_SIZE,
        BLOCK_HALF,
    )
