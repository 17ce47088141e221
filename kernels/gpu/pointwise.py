"""The small kernels that work on each token alone. backend.py launches them.

Row offsets are int64 throughout, because a tensor may have more than 2**31 elements.
"""

import triton
import triton.language as tl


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
    sum_scale: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fuses the residual add with RMSNorm. The grid is (tokens,), and one block covers a row."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    x = tl.load(residual + offsets, columns < SIZE, other=0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, columns < SIZE, other=0.0).to(tl.float32) * update_scale
        x *= sum_scale
        tl.store(residual + offsets, x, columns < SIZE)
    inverse_rms = tl.rsqrt(tl.sum(x * x) / SIZE + epsilon)
    x *= inverse_rms * tl.load(weight + columns, columns < SIZE, other=0.0)
    tl.store(out + offsets, x.to(out.dtype.element_ty), columns < SIZE)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        result = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        result = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        result = 0.5 * x * (1 + tl.erf(x * 0.7071067812))
    elif ACTIVATION == "relu":
        result = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif ACTIVATION == "tanh":
        result = 2 * tl.sigmoid(2 * x) - 1
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        # Triton has no portable tanh, so this uses 1 + tanh(z) = 2 sigmoid(2z).
        result = x * tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    return result


@triton.jit
def activate(x: tl.tensor, size: int, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Replaces `x` [tokens, size] with activation(x). The grid is (tokens, blocks of a row)."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + tl.program_id(0).to(tl.int64) * size + columns
    result = _activate(tl.load(pointers, columns < size, other=0.0).to(tl.float32), ACTIVATION)
    tl.store(pointers, result.to(x.dtype.element_ty), columns < size)


@triton.jit
def act_and_mul(
    gate_up: tl.tensor,  # [tokens, 2 * SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes activation(gate) * up. The grid is (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = gate_up + token * 2 * SIZE
    gate = tl.load(row + columns, columns < SIZE, other=0.0).to(tl.float32)
    up = tl.load(row + SIZE + columns, columns < SIZE, other=0.0).to(tl.float32)
    result = _activate(gate, ACTIVATION) * up
    tl.store(out + token * SIZE + columns, result.to(out.dtype.element_ty), columns < SIZE)


@triton.jit
def clamped_swiglu(
    gate_up: tl.tensor,  # [tokens, 2 * size]
    out: tl.tensor,  # [tokens, size]
    alpha: float,
    limit: float,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Computes `ClampedSwiGLU`. The grid is (tokens, blocks of a row)."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = gate_up + token * 2 * size
    gate = tl.load(row + columns, columns < size, other=0.0).to(tl.float32)
    up = tl.load(row + size + columns, columns < size, other=0.0).to(tl.float32)
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    result = gate * tl.sigmoid(alpha * gate) * (up + 1)
    tl.store(out + token * size + columns, result.to(out.dtype.element_ty), columns < size)


@triton.jit
def apply_gate(
    x: tl.tensor,  # [tokens, size]
    gate: tl.tensor,  # [tokens, size]
    out: tl.tensor,  # [tokens, size]
    size: int,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes activation(gate) * x. The grid is (tokens, blocks of a row)."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * size + columns
    gates = tl.load(gate + offsets, columns < size, other=0.0).to(tl.float32)
    values = tl.load(x + offsets, columns < size, other=0.0).to(tl.float32)
    result = _activate(gates, ACTIVATION) * values
    tl.store(out + offsets, result.to(out.dtype.element_ty), columns < size)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["columns"])
def take_columns(
    x: tl.tensor,  # [tokens, width]
    columns: tl.tensor,  # [size]
    out: tl.tensor,  # [tokens, size]
    width: int,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    """Copies x[:, columns] to `out`. The grid is (tokens, blocks of a row of `out`)."""
    token = tl.program_id(0).to(tl.int64)
    indices = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(columns + indices, indices < size, other=0)
    values = tl.load(x + token * width + sources, indices < size)
    tl.store(out + token * size + indices, values.to(out.dtype.element_ty), indices < size)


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
