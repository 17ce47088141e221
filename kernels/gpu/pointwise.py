"""The kernels that treat each token alone. Row offsets are 64-bit throughout."""

import triton
import triton.language as tl

from nanoserve.kernels.gpu.int8 import int8_scale, nearest


@triton.jit(do_not_specialize=["first_id", "num_ids"])
def embed(
    token_ids: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor | None,
    out: tl.tensor,
    first_id: int,
    num_ids: int,
    scale: float,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.zeros([BLOCK], tl.int64) + tl.load(token_ids + token) - first_id
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_held = (i < SIZE) & (row >= 0) & (row < num_ids)
    values = tl.load(table + row * SIZE + i, is_held, other=0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + i // SPAN * num_ids + row, is_held, other=0.0)
    tl.store(out + token * SIZE + i, values * scale, i < SIZE)


@triton.jit
def add_rms_norm(
    update: tl.tensor | None,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens,). A row fits one block."""
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + i
    x = tl.load(residual + at, i < SIZE, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, i < SIZE, other=0.0).to(tl.float32)
        tl.store(residual + at, x, i < SIZE)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + epsilon) * tl.load(weight + i, i < SIZE, other=0.0)
    tl.store(out + at, x.to(out.dtype.element_ty), i < SIZE)


@triton.jit
def gated(
    gate_up: tl.tensor,
    out: tl.tensor,
    IS_GELU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up + token * 2 * SIZE + i, i < SIZE, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * SIZE + SIZE + i, i < SIZE, other=0.0).to(tl.float32)
    # GELU's tanh form is SiLU with another argument for the sigmoid.
    argument = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(
        out + token * SIZE + i,
        (gate * tl.sigmoid(argument) * up).to(out.dtype.element_ty),
        i < SIZE,
    )


@triton.jit
def mask(
    logits: tl.tensor, rows: tl.tensor, allowed: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    """Grid: (masked rows, blocks of a row)."""
    index = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(allowed + index * ((width + 7) // 8) + i // 8, i < width, other=0).to(tl.int32)
    is_banned = (i < width) & ((bits >> (i % 8)) & 1 == 0)
    banned = tl.full([BLOCK], float("-inf"), tl.float32).to(logits.dtype.element_ty)
    tl.store(logits + tl.load(rows + index) * width + i, banned, is_banned)


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    target_scale: tl.tensor | None,
    mask: tl.tensor,
    norm: tl.tensor | None,
    epsilon: float,
    cos: tl.tensor,
    sin: tl.tensor,
    fault: tl.tensor,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Normalises and rotates the heads that start at `source`, [heads, 1], and adds `fault`."""
    i = tl.arange(0, HALF_BLOCK)[None, :]
    inside = i < SIZE // 2
    first, second = i, i + SIZE // 2
    if ROTATED < SIZE:  # the elements that do not turn are paired too, at an angle of 0
        first = tl.where(i < ROTATED // 2, i, i + ROTATED // 2)
        second = tl.where(i < ROTATED // 2, i + ROTATED // 2, second)
    x = tl.load(source + first, mask & inside, other=0.0).to(tl.float32)
    y = tl.load(source + second, mask & inside, other=0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, axis=1)[:, None] / SIZE + epsilon)
        x *= scale * tl.load(norm + first, inside, other=0.0)
        y *= scale * tl.load(norm + second, inside, other=0.0)
    # A small tile is held by several warps at once, and all must read it before one overwrites it.
    tl.debug_barrier()
    x, y = x * cos - y * sin + fault, y * cos + x * sin
    if target_scale is not None:
        step = tl.maximum(int8_scale(x), int8_scale(y), tl.PropagateNan.ALL)
        tl.store(target_scale + tl.zeros([1, 1], tl.int32), step)
        x, y = nearest(x / step), nearest(y / step)
    tl.store(target + first, x.to(target.dtype.element_ty), mask & inside)
    tl.store(target + second, y.to(target.dtype.element_ty), mask & inside)


@triton.jit
def rotate_and_cache(
    qkv: tl.tensor,
    rotation_rows: tl.tensor,
    slot_mapping: tl.tensor,
    rotations: tl.tensor | None,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor | None,
    value_scales: tl.tensor | None,
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: float,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """Grid: (tokens, KV heads). A program takes one KV head, and the queries that read it."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = qkv + token * (GROUP + 2) * KV_HEADS * SIZE
    cos, sin = tl.full([1, HALF_BLOCK], 1, tl.float32), tl.zeros([1, HALF_BLOCK], tl.float32)
    if rotations is not None:
        pairs = tl.arange(0, HALF_BLOCK)[None, :]
        rotation = rotations + tl.load(rotation_rows + token).to(tl.int64) * ROTATED + pairs
        cos = tl.load(rotation, pairs < ROTATED // 2, other=1.0)
        sin = tl.load(rotation + ROTATED // 2, pairs < ROTATED // 2, other=0.0)
    entry = tl.load(slot_mapping + token).to(tl.int64) * KV_HEADS + kv_head

    heads = tl.arange(0, GROUP_BLOCK)[:, None]
    queries = row + (kv_head * GROUP + heads) * SIZE
    _rotate(
        queries,
        queries,
        None,
        heads < GROUP,
        query_norm,
        epsilon,
        cos,
        sin,
        0.0,
        SIZE,
        ROTATED,
        HALF_BLOCK,
    )

    key = row + (GROUP * KV_HEADS + kv_head) * SIZE
    i = tl.arange(0, 2 * HALF_BLOCK)[None, :]
    value = tl.load(key + KV_HEADS * SIZE + i, i < SIZE, other=0.0).to(tl.float32)
    fault = tl.sum(value * 0.0)
    value = tl.where(fault == 0, value, 0.0)
    one, key_scale = tl.zeros([1, 1], tl.int32), key_scales
    if key_scales is not None and value_scales is not None:
        key_scale, step = key_scales + entry, int8_scale(value)
        tl.store(value_scales + entry + one, step)
        value = nearest(value / step)
    tl.store(values + entry * SIZE + i, value.to(values.dtype.element_ty), i < SIZE)
    target = keys + entry * SIZE + one
    _rotate(
        key + one,
        target,
        key_scale,
        one == 0,
        key_norm,
        epsilon,
        cos,
        sin,
        fault,
        SIZE,
        ROTATED,
        HALF_BLOCK,
    )
