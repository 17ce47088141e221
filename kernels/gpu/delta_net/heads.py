"""What the recurrent and the chunked form both compute for a head, before and after its state.

`tokens` is always [rows, 1], with indices in the batch, and `is_token` masks it. X_WIDTH and
CHANNELS are as in convolution.py.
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

    Both are [rows, 1]. Padding does not decay.
    """
    row_ends = x + (tokens.to(tl.int64) + 1) * X_WIDTH
    b = tl.load(row_ends - 2 * VALUE_HEADS + head, is_token, other=0.0).to(tl.float32)
    a = tl.load(row_ends - VALUE_HEADS + head, is_token, other=0.0).to(tl.float32)
    log_decays = -tl.load(decay_rates + head) * _softplus(a + tl.load(decay_bias + head))
    return tl.where(is_token, log_decays, 0.0), tl.sigmoid(b)


@triton.jit
def store_gated_norm(
    results: tl.tensor,  # [rows, dims]: query @ state, with zeros as padding
    x: tl.tensor,
    norm_weight: tl.tensor,  # [VALUE_SIZE]
    out: tl.tensor,  # [all tokens, VALUE_HEADS, VALUE_SIZE]
    epsilon: float,
    tokens: tl.tensor,
    is_token: tl.tensor,
    head: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> None:
    """Writes rms_norm(results) * silu(z) to `out`."""
    dims = tl.arange(0, results.shape[1])[None, :]
    columns = head * VALUE_SIZE + dims
    rows = tokens.to(tl.int64)
    in_bounds = is_token & (dims < VALUE_SIZE)
    z = tl.load(x + rows * X_WIDTH + CHANNELS + columns, in_bounds, other=0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(results * results, axis=1) / VALUE_SIZE + epsilon)[:, None]
    weights = tl.load(norm_weight + dims, dims < VALUE_SIZE, other=0.0)
    gated = results * inverse_rms * weights * z * tl.sigmoid(z)
    targets = out + rows * VALUE_HEADS * VALUE_SIZE + columns
    tl.store(targets, gated.to(out.dtype.element_ty), in_bounds)
