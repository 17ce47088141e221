"""What the recurrent and the chunked form both compute for a head, before and after its state.

X_WIDTH and CHANNELS are as in convolution.py.
"""

import triton
import triton.language as tl


@triton.jit
def load_head(
    heads: tl.tensor,  # [rows, 1]: a pointer to each token's head
    is_token: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, BLOCK_DIMS], with zeros as padding."""
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    return tl.load(heads + dims, is_token & (dims < HEAD_SIZE), other=0.0)


@triton.jit
def to_unit_length(heads: tl.tensor) -> tl.tensor:
    """Applies the L2 norm to each row of queries or keys."""
    return heads * tl.rsqrt(tl.sum(heads * heads, axis=1) + 1e-6)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # 1 + exp(x) would round away a slow decay, so the logarithm of a small term is a series.
    small = tl.exp(-tl.abs(x))
    return tl.where(x > 0, x, 0.0) + tl.where(
        small < 2**-8, small - 0.5 * small * small, tl.log(1 + small)
    )


@triton.jit
def load_gates(
    x: tl.tensor,
    decay_rates: tl.tensor,  # [VALUE_HEADS]
    decay_bias: tl.tensor,  # [VALUE_HEADS]
    tokens: tl.tensor,
    is_token: tl.tensor,
    head: tl.tensor,
    X_WIDTH: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logarithm of each token's decay, and its beta, which is sigmoid(b).

    Both have the shape of `tokens`. Padding does not decay.
    """
    row_ends = x + (tokens.to(tl.int64) + 1) * X_WIDTH
    b = tl.load(row_ends - 2 * VALUE_HEADS + head, is_token, other=0.0).to(tl.float32)
    a = tl.load(row_ends - VALUE_HEADS + head, is_token, other=0.0).to(tl.float32)
    log_decays = -tl.load(decay_rates + head) * _softplus(a + tl.load(decay_bias + head))
    return tl.where(is_token, log_decays, 0.0), tl.sigmoid(b)


@triton.jit(do_not_specialize=["num_rows"])
def apply_gated_norm(
    x: tl.tensor,  # [tokens, X_WIDTH]
    norm_weight: tl.tensor,  # [VALUE_SIZE]
    out: tl.tensor,  # [num_rows, VALUE_SIZE]: query @ state, for each token and value head
    epsilon: float,
    num_rows: int,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Replaces `out` with rms_norm(out) * silu(z). The grid is (blocks of rows,)."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens = (rows // VALUE_HEADS).to(tl.int64)
    z_heads = x + tokens * X_WIDTH + CHANNELS + rows % VALUE_HEADS * VALUE_SIZE
    z = load_head(z_heads, rows < num_rows, VALUE_SIZE, BLOCK_VALUE).to(tl.float32)
    heads = out + rows.to(tl.int64) * VALUE_SIZE
    results = load_head(heads, rows < num_rows, VALUE_SIZE, BLOCK_VALUE).to(tl.float32)
    # Several warps may each hold a copy of a small tile, so all must read it before any writes it.
    tl.debug_barrier()
    dims = tl.arange(0, BLOCK_VALUE)[None, :]
    inverse_rms = tl.rsqrt(tl.sum(results * results, axis=1) / VALUE_SIZE + epsilon)[:, None]
    weights = tl.load(norm_weight + dims, dims < VALUE_SIZE, other=0.0)
    gated = results * inverse_rms * weights * z * tl.sigmoid(z)
    tl.store(heads + dims, gated.to(out.dtype.element_ty), (rows < num_rows) & (dims < VALUE_SIZE))
