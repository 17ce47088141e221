"""The operations that a model may ask of a back end.

Three back ends implement them: reference/ in plain torch, cpu/ in C++, and gpu/ in Triton.
Activations are contiguous [tokens, features] tensors. The other arguments' types are in batch.py,
layer_types.py and matrices.py.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch, BatchShape, SamplingMetadata
from nanoserve.kernels.layer_types import (
    Activation,
    AttentionHeads,
    AttentionParams,
    DeltaNetParams,
    ExpertActivation,
    LayerNormParams,
    LayerStates,
    NormParams,
    PointwiseActivation,
    PoolingMode,
    Routing,
    RoutingParams,
    SharedExpertOutput,
)
from nanoserve.kernels.matrices import (
    ExpertWeights,
    FusedMatrix,
    LinearWeight,
    LoraWeights,
    Matrix,
)
from nanoserve.kernels.quantized import Weight

MIN_L2_NORM = 1e-12  # A row of zeros stays as it is, as in torch's `normalize`.
# A back end may choose its kernels by the number of rows. These numbers reach every choice.
WARMUP_ROW_COUNTS = 1, 32, 65, 257


class RankLostError(Exception):
    """A collective or a transfer between ranks failed. Their process group cannot be used again."""


class Kernels(Protocol):
    """A back end: the tensor operations of a model's forward pass and of sampling."""

    name: str
    device: torch.device
    activation_dtype: torch.dtype
    # The smallest KV cache block, in tokens. Any larger power of two works too.
    min_block_size: int
    # Whether kernels are compiled on first use, so that each kind of step must run before serving.
    needs_warmup: bool
    # Whether a token's results are bit for bit the same in any batch, chunk and thread count.
    batch_invariant: bool

    def pack(
        self, weight: Weight, bias: Tensor | None = None, is_compute_bound: bool = False
    ) -> Matrix:
        """Copies a weight [outputs, inputs] to the device, in the layout that the kernels read.

        `is_compute_bound` is a hint that it will mostly multiply many rows, as in an encoder.
        """

    def cache_bytes_per_token(self, heads: AttentionHeads, dtype: torch.dtype) -> int:
        """The bytes that one token takes in one layer's KV cache.

        A layer's `cache` is [blocks, the bytes of a block's tokens / dtype.itemsize], and starts as
        zeros. Its stride(0) may be larger, because other layers may lie between its blocks. Only
        the back end knows the layout within a block. In int8 and in FP8, which the C++ kernels
        lack, each key and each value has its own scale there.
        """

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        """Returns the embeddings of `token_ids`, times `scale`, as float32 [tokens, table.inputs].

        `table` is this rank's shard of the vocabulary, and starts at `first_id`. Ids outside the
        shard get zeros. A quantized table has no `input_order`.
        """

    def add_embeddings(self, x: Tensor, table: Tensor, ids: Tensor) -> None:
        """Adds table[ids] to `x`, which is float32 [tokens, size]. `ids` is int32 [tokens].

        `table` is float32 [rows, size], and is not packed, because it is as small as a table of
        positions or token types. An id that is out of range adds nothing.
        """

    def linear(
        self,
        x: Tensor,
        weight: LinearWeight,
        gate: Activation | None = None,
        activation: PointwiseActivation | None = None,
    ) -> Tensor:
        """Returns x @ weight.T + bias. `x` is [tokens, inputs], and the result [tokens, outputs].

        For a quantized weight, a back end may first quantize `x` in groups of neighbouring columns.
        With a `gate`, it returns `act_and_mul` of that result, bit for bit. With an `activation`,
        it returns that function of each number in the result. A call never has both.
        """

    def stack_experts(
        self, gate_ups: Sequence[LinearWeight], downs: Sequence[Matrix]
    ) -> ExpertWeights:
        """Joins the packed matrices of a layer's experts. The caller then drops them."""

    def route(self, logits: Tensor, params: RoutingParams) -> Routing:
        """Chooses each token's experts from the router's `logits`, which are [tokens, experts].

        A token's ids are distinct and in range even if its logits are NaN, as padding's may be.
        """

    def experts(
        self,
        x: Tensor,
        weights: ExpertWeights,
        routing: Routing,
        activation: ExpertActivation,
        shared: SharedExpertOutput | None = None,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `shared`: [tokens, hidden size].

        A token's terms are added in the order of its row of `routing`, with `shared` last, so the
        batch cannot change the order. The host never reads `routing`, so the call can be captured.

        An id that is out of range adds nothing, whatever its weight. Some of transformers' routers
        use such an id to mean "no expert".
        """

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first_column: int
    ) -> None:
        """Adds x @ down.T @ up to `out`, from `first_column` on, with each token's own adapter.

        `x` is [tokens, inputs], and `slots` is the batch's `adapter_slots`. `out` may be wider than
        the projection, because several projections can be fused into one matrix.
        """

    def add_rms_norm(
        self,
        update: Tensor | None,
        residual: Tensor,
        norm: NormParams,
        update_scale: float = 1,
        sum_scale: float = 1,
    ) -> Tensor:
        """Sets `residual` to (residual + update * update_scale) * sum_scale, and returns its norm.

        All three tensors are [tokens, size]. Without an `update`, `residual` stays as it is.
        """

    def add_layer_norm(
        self, update: Tensor | None, residual: Tensor, norm: LayerNormParams
    ) -> Tensor:
        """Sets `residual` to the LayerNorm of residual + update, as a post-norm layer does.

        Both are [tokens, size], and `residual` is float32. It returns the new residual in the
        activations' dtype, which may be `residual` itself.
        """

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Returns x[rows], in the dtype of `x`. `rows` is int32."""

    def take_columns(self, x: Tensor, columns: Tensor) -> Tensor:
        """Returns x[:, columns] in the activations' dtype. `columns` is int32.

        It splits or reorders the outputs of a projection, whose rows stay as they are stored.
        """

    def apply_gate(
        self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "gelu_tanh"]
    ) -> Tensor:
        """Returns activation(gate) * x. All three tensors are [tokens, size]."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces each of `logits` with cap * tanh(logit / cap). A NaN stays a NaN."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Returns activation(gate) * up. `gate_up` is [tokens, 2 * size], with the gate first."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        qk_norms: tuple[NormParams, NormParams] | None,
        rope_table: Tensor,
        cache: Tensor,
        batch: Batch,
        value_norm: NormParams | None = None,
    ) -> None:
        """Applies QK-norm and RoPE to queries and keys, and writes keys and values to the cache.

        `qkv` is [tokens, (query heads + 2 * KV heads) * head size], and its queries change in
        place. `rope_table` is float32 [rows, rotary size], with cosines and then sines in each row.
        RoPE applies to the first `rotary size` elements of a head.

        A layer that reads another layer's cache passes only its queries as `qkv`, here and to
        `attention`. Nothing is cached then.

        A value that is not finite is cached as zero, and its key as NaN. The causal mask replaces a
        key's score, but only multiplies its value by zero, so a NaN in a value would reach queries
        that must not see it.
        """

    def attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Computes the attention of the queries in `qkv` over their sequences' cached tokens.

        Returns [tokens, query heads * head size].
        """

    def encoder_attention(
        self,
        qkv: Tensor,
        heads: AttentionHeads,
        scale: float,
        position_bias: Tensor | None,
        batch: Batch,
    ) -> Tensor:
        """Computes attention in which each token sees all of its sequence, without a cache.

        The step holds every sequence whole, and only `batch.query_starts` and `max_query_len` are
        read. `qkv` is [tokens, 3 * heads * head size], with a KV head for each query head. `scale`
        and `position_bias` are as in `AttentionParams`. Returns [tokens, heads * head size].
        """

    def pool(self, hidden: Tensor, starts: Tensor, ends: Tensor, mode: PoolingMode) -> Tensor:
        """Reduces each hidden[start:end] to one row, and returns float32 [len(starts), size].

        `starts` and `ends` are int32. An empty range gives zeros, and a NaN survives "max".
        """

    def l2_normalize(self, x: Tensor) -> Tensor:
        """Returns each row of `x` divided by max(its length, MIN_L2_NORM), as float32."""

    def delta_net(
        self, x: Tensor, params: DeltaNetParams, states: LayerStates, batch: Batch
    ) -> Tensor:
        """Runs a gated delta net between its projections: [tokens, value heads * value size].

        A row of `x` holds a token's queries, keys and values, then z for each value, and then b and
        a for each value head. The first three pass through the convolution and SiLU. Each query and
        key is then divided by sqrt(its sum of squares + 1e-6), and a query by sqrt(key size) too.
        With a value head's state S [key size, value size], a token computes:

            S *= exp(-decay_rate * softplus(a + decay_bias))
            S += outer(key, sigmoid(b) * (value - key @ S))
            out = rms_norm(query @ S) * silu(z)

        `batch.states` says which states are read and written. States are always float32.
        """

    def apply_token_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        """Sets to -inf the logits of `rows` (int64) whose bits in `bitmask` are 0.

        `bitmask` is uint8 [len(rows), ceil(vocabulary size / 8)], with the lowest bit first.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        """Samples a token id from each row of `logits` into `out`, which is int32 [rows].

        A row that has a NaN, or whose maximum is not finite, gets -1. `logits` may be overwritten.

        Temperature applies first, and then top-k, top-p and min-p, each of which keeps all ties.
        The sampled token is `argmax(probs / noise)`, which is equivalent to the Gumbel-max trick.
        The noise is exponentially distributed, and is a hash of the row's key and the token id.
        Unlike a search of the cumulative distribution, this method rarely samples another token
        when the logits change slightly.
        """

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        """Returns the shape to pad a step to, or None if the step should run eagerly.

        Each padded shape is captured once, so padding keeps the number of captures small.
        """

    def run_once(self, step: Callable[[], Tensor]) -> Tensor:
        """Runs `step` without keeping a capture. It must compute through these kernels alone."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Returns a function that replays `step` on the same tensors, as a CUDA graph does.

        `step` must compute through these kernels alone. Capturing may or may not run it. The result
        of a replay is valid until the next step runs.
        """

    def drop_captures(self) -> None:
        """Frees all the captured steps. They must not be replayed afterwards."""


def linear_by_segments(
    kernels: Kernels, x: Tensor, weight: FusedMatrix, gate: Activation | None
) -> Tensor:
    """Implements `linear` for a fused matrix, with one call for each segment."""
    out = torch.cat([kernels.linear(x, segment) for segment in weight.segments], dim=1)
    return kernels.act_and_mul(out, gate) if gate else out
