"""The kernel that fuses the norms of attention's heads, RoPE and the write to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import as_kernel_argument, narrow, row_scales
from nanoserve.kernels.gpu.kv_cache import locate_keys
from nanoserve.kernels.layer_types import AttentionHeads, NormParams

_QUERY_ELEMENTS_PER_THREAD = 32
_MAX_THREADS = 512


@triton.jit
def _norm_and_rope(
    source: tl.tensor,  # [heads, 1]: a pointer to each head
    target: tl.tensor,  # [heads, 1]: where each head's result goes, which may be `source`
    target_scale: tl.tensor | None,  # [1, 1]: where the scale goes, if `target` is in 8 bits.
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
    dtype: tl.constexpr = target.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        scale = tl.maximum(row_scales(out1, dtype), row_scales(out2, dtype), tl.PropagateNan.ALL)
        tl.store(target_scale, scale)
        out1 = narrow(out1 / scale, dtype)
        out2 = narrow(out2 / scale, dtype)
    tl.store(target + dims1, out1.to(dtype), is_head & is_pair)
    tl.store(target + dims2, out2.to(dtype), is_head & is_pair)


@triton.jit
def _cache_value(
    source: tl.tensor,  # [1, 1]: a pointer to the value
    target: tl.tensor,  # [1, 1]
    target_scale: tl.tensor,  # [1, 1]: where the scale goes, if `target` is in 8 bits.
    norm_weight: tl.tensor | None,  # [HEAD_SIZE]
    epsilon: float,
    HEAD_SIZE: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> tl.tensor:
    """Applies RMSNorm, if there is a weight, and caches a value. Returns what to add to its key.

    A value that is not finite is cached as zero, and its key as NaN. interface.py says why.
    """
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    value = tl.load(source + dims, dims < HEAD_SIZE, other=0.0).to(tl.float32)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(value * value) / HEAD_SIZE + epsilon)
        value *= inverse_rms * tl.load(norm_weight + dims, dims < HEAD_SIZE, other=0.0)
    zero_or_nan = tl.sum(value * 0.0)
    value = tl.where(zero_or_nan == 0, value, 0.0)
    dtype: tl.constexpr = target.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        scale = row_scales(value, dtype)
        tl.store(target_scale, scale)
        value = narrow(value / scale, dtype)
    tl.store(target + dims, value.to(dtype), dims < HEAD_SIZE)
    return zero_or_nan


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def _rope_and_cache(
    qkv: tl.tensor,  # [tokens, qkv_width]
    rope_rows: tl.tensor,  # [tokens]
    slot_mapping: tl.tensor,  # [tokens]
    rope_table: tl.tensor | None,  # [positions, ROTARY_SIZE]
    cache: tl.tensor | None,  # None means that `qkv` holds only queries.
    query_norm: tl.tensor | None,  # [HEAD_SIZE]
    key_norm: tl.tensor | None,  # [HEAD_SIZE]
    value_norm: tl.tensor | None,  # [HEAD_SIZE]
    query_epsilon: float,
    key_epsilon: float,
    value_epsilon: float,
    qkv_width: int,
    block_stride: int,
    GROUP_SIZE: tl.constexpr,  # The number of query heads for each KV head.
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,  # The number of tokens in a block of the KV cache.
    BLOCK_HEADS: tl.constexpr,  # GROUP_SIZE, padded to a power of two.
    BLOCK_HALF: tl.constexpr,  # Half of HEAD_SIZE, padded to a power of two.
) -> None:
    """Applies the norms and RoPE, and writes keys and values to the paged KV cache.

    The grid is (tokens, KV heads). A program takes one KV head and the query heads of its group.
    """
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    row = qkv + token * qkv_width
    cos = tl.full([1, BLOCK_HALF], 1, tl.float32)
    sin = tl.zeros([1, BLOCK_HALF], tl.float32)
    if rope_table is not None:
        pairs = tl.arange(0, BLOCK_HALF)[None, :]
        cos_sin = rope_table + tl.load(rope_rows + token).to(tl.int64) * ROTARY_SIZE + pairs
        cos = tl.load(cos_sin, pairs < ROTARY_SIZE // 2, other=1.0)
        sin = tl.load(cos_sin + ROTARY_SIZE // 2, pairs < ROTARY_SIZE // 2, other=0.0)

    # The queries are rotated in place.
    heads_in_group = tl.arange(0, BLOCK_HEADS)[:, None]
    queries = row + (kv_head * GROUP_SIZE + heads_in_group) * HEAD_SIZE
    _norm_and_rope(
        queries,
        queries,
        None,
        heads_in_group < GROUP_SIZE,
        query_norm,
        query_epsilon,
        cos,
        sin,
        0.0,
        HEAD_SIZE,
        ROTARY_SIZE,
        BLOCK_HALF,
    )

    if cache is not None:
        single_head = tl.zeros([1, 1], tl.int32)  # Adding it gives a scalar the shape [1, 1].
        key = row + (GROUP_SIZE * KV_HEADS + kv_head) * HEAD_SIZE + single_head
        slot = tl.load(slot_mapping + token) + single_head
        place = slot // BLOCK_SIZE, slot % BLOCK_SIZE, kv_head
        key_target, key_scale = locate_keys(
            cache, block_stride, *place, KV_HEADS, HEAD_SIZE, BLOCK_SIZE
        )
        zero_or_nan = _cache_value(
            key + KV_HEADS * HEAD_SIZE,
            key_target + KV_HEADS * HEAD_SIZE,
            key_scale + KV_HEADS,
            value_norm,
            value_epsilon,
            HEAD_SIZE,
            2 * BLOCK_HALF,
        )
        # The key is rotated on its way into the cache.
        _norm_and_rope(
            key,
            key_target,
            key_scale,
            single_head == 0,
            key_norm,
            key_epsilon,
            cos,
            sin,
            zero_or_nan,
            HEAD_SIZE,
            ROTARY_SIZE,
            BLOCK_HALF,
        )


def rope_and_cache(
    chip: Chip,
    qkv: Tensor,
    heads: AttentionHeads,
    qk_norms: tuple[NormParams, NormParams] | None,
    rope_table: Tensor,
    cache: Tensor,
    batch: Batch,
    value_norm: NormParams | None,
) -> None:
    """Implements `Kernels.rope_and_cache`."""
    has_keys = qkv.shape[1] > heads.query * heads.size
    query_norm, key_norm = qk_norms or (None, None)
    norms = query_norm, key_norm, value_norm
    group_size = heads.query // heads.kv
    rotary_size = rope_table.shape[1]
    block_heads = triton.next_power_of_2(group_size)
    block_half = triton.next_power_of_2(heads.size // 2)
    num_threads = min(block_heads * 2 * block_half // _QUERY_ELEMENTS_PER_THREAD, _MAX_THREADS)
    _rope_and_cache[len(qkv), heads.kv](
        qkv,
        batch.rope_rows,
        batch.slot_mapping,
        rope_table if rotary_size else None,
        as_kernel_argument(chip, cache) if has_keys else None,
        *(norm.weight if norm else None for norm in norms),
        *(float(norm.epsilon) if norm else 0.0 for norm in norms),
        qkv.shape[1],
        cache.stride(0),
        GROUP_SIZE=group_size,
        KV_HEADS=heads.kv,
        HEAD_SIZE=heads.size,
        ROTARY_SIZE=rotary_size,
        BLOCK_SIZE=batch.block_size,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=block_half,
        num_warps=chip.num_warps(num_threads),
    )
