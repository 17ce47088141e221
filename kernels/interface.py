"""The operations that a model may ask of a back end (`Kernels`), and the types that they take.

Three back ends implement them: reference/ in plain torch, cpu/ in C++, and gpu/ in Triton.
Activations are contiguous [tokens, features] tensors.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from nanoserve.kernels.delta_net_sizes import delta_net_channels
from nanoserve.kernels.quantized import QuantizedWeight, Weight

MAX_HEAD_SIZE = 512
LORA_RANK_PADDING = 16
MIN_L2_NORM = 1e-12  # A row of zeros stays as it is, as in torch's `normalize`.
# A back end may choose its kernels by the number of rows. These numbers reach every choice.
WARMUP_ROW_COUNTS = 1, 32, 65, 257

NO_STATE = -1  # This stands in place of a state's id in a StateBatch.

Activation = Literal["silu", "gelu_tanh"]  # That of a gated MLP.
# A function of each number alone. "gelu" is the exact one, with erf.
PointwiseActivation = Literal["gelu", "gelu_tanh", "relu", "silu", "tanh", "sigmoid"]
PoolingMode = Literal["mean", "max", "first", "last"]


@dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's gated activation: gate * sigmoid(alpha * gate) * (up + 1).

    The gate is first clamped from above at `limit`, and `up` from both sides. A NaN stays a NaN.
    """

    alpha: float
    limit: float


ExpertActivation = Activation | ClampedSwiGLU


class RankLostError(Exception):
    """A collective or a transfer between ranks failed. Their process group cannot be used again."""


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weight and bias, as `Kernels.pack` prepared them for one back end.

    A back end that keeps more for a quantized weight has a subclass for it.
    """

    data: Tensor  # The weight [outputs, inputs], in the back end's own layout.
    outputs: int
    inputs: int
    bias: Tensor | None  # [outputs]

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


@dataclass(frozen=True)
class FusedMatrix:
    """Projections of one input that are stored in different types, with their outputs in a row."""

    segments: tuple[Matrix, ...]

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)

    @property
    def inputs(self) -> int:
        return self.segments[0].inputs

    @property
    def nbytes(self) -> int:
        return sum(segment.nbytes for segment in self.segments)


LinearWeight = Matrix | FusedMatrix


@dataclass(frozen=True)
class RowMajorQuantized(Matrix):
    """A quantized matrix that is kept in the form in which it was read. `data` is its codes."""

    weight: QuantizedWeight

    @property
    def nbytes(self) -> int:
        factors = self.weight.scales + self.weight.offsets
        return self.data.nbytes + sum(factor.values.nbytes for factor in factors)


def pack_row_major(weight: Weight, bias: Tensor | None, device: torch.device) -> Matrix:
    """Packs a weight for a back end that needs no special layout.

    The weight is always copied, so that the model does not depend on a memory-mapped file.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    if isinstance(weight, Tensor):
        return Matrix(copy(weight), len(weight), weight.shape[1], bias)
    copied = weight.map_tensors(copy)
    return RowMajorQuantized(copied.codes, weight.outputs, weight.inputs, bias, copied)


@dataclass(frozen=True)
class LoraWeights:
    """One projection's LoRA matrices, stacked over all the adapter slots.

    The last two dimensions of `down` and `up` are padded to a multiple of LORA_RANK_PADDING. For an
    adapter of LoRA rank r, the rows from r up to the next such multiple are zero. Later rows are
    undefined.
    """

    down: Tensor  # [slots, max LoRA rank, inputs]: LoRA's A.
    up: Tensor  # [slots, max LoRA rank, outputs]: LoRA's B, transposed and already scaled.
    lora_ranks: Tensor  # int32 [slots]: 0 where the adapter does not target this projection.
    outputs: int  # The number of outputs, without padding.


@dataclass(frozen=True)
class AttentionHeads:
    """The attention heads of one layer that one rank holds."""

    query: int  # The number of query heads.
    kv: int  # The number of KV heads.
    size: int  # The number of elements in a head.


@dataclass(frozen=True)
class AttentionParams:
    """Describes how one layer's queries weigh the keys. Every back end takes the same description.

    A score is `scale * (query . key)`. It is soft-capped, and then the position bias is added. The
    softmax runs over the scores of the keys in range, and over the head's sink.
    """

    scale: float
    # If this is False, a query also sees the later keys of its sequence. The step must then hold
    # the rest of the sequence, because a key that is not cached yet cannot be seen.
    causal: bool = True
    # A query sees only the keys that are less than this far from it. 0 means no limit.
    window: int = 0
    # A score becomes softcap * tanh(score / softcap). 0 leaves it as it is.
    softcap: float = 0.0
    # float32 [query heads]: a score that takes its share of the softmax, but has no value.
    sinks: Tensor | None = None
    # float32 [query heads, 2 * reach + 1]. A key's column is reach + its position - the query's
    # position, and a key that is further away than `reach` takes the first or the last column.
    position_bias: Tensor | None = None


@dataclass(frozen=True)
class NormParams:
    """An RMSNorm's parameters."""

    weight: Tensor  # float32 [size]
    epsilon: float


@dataclass(frozen=True)
class LayerNormParams:
    """A LayerNorm's parameters."""

    weight: Tensor  # float32 [size]
    bias: Tensor  # float32 [size]
    epsilon: float


@dataclass(frozen=True)
class ExpertWeights:
    """The gated MLPs of one mixture-of-experts layer, as `Kernels.stack_experts` prepared them.

    All experts have the same shape, but their matrices may be stored in different types. A back end
    that needs more than the matrices, such as a table of their addresses, has a subclass for it.
    """

    # Each is [2 * inner size, hidden size], with the gate first. Any matrix may have a bias.
    gate_ups: tuple[LinearWeight, ...]
    downs: tuple[Matrix, ...]  # Each is [hidden size, inner size].


@dataclass(frozen=True)
class RoutingParams:
    """Describes how a router's logits choose each token's experts and weigh them.

    The logits become scores, and the experts with the highest scores are chosen. Among equal scores
    the lowest id wins. An expert's weight is its score, normalized if asked for, times `scale`.
    """

    per_token: int  # The number of experts that each token goes to.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalizes_weights: bool = True  # Whether a token's chosen scores are divided by their sum.
    scale: float = 1.0
    # float32 [experts]. It is added to the scores for choosing, and does not change the weights.
    selection_bias: Tensor | None = None
    # The experts form groups of equal size. A token chooses only within its best groups, and a
    # group is as good as the sum of its two highest scores, with the bias.
    num_groups: int = 1
    groups_per_token: int = 1
    expert_scales: Tensor | None = None  # float32 [experts]: a last factor of each one's weight.


class Routing(NamedTuple):
    """Each token's experts. Both tensors are [tokens, experts per token]."""

    weights: Tensor  # float32
    expert_ids: Tensor  # int32


class SharedExpertOutput(NamedTuple):
    """The result of the expert that every token goes to, which is an ordinary MLP."""

    values: Tensor  # [tokens, hidden size]
    gate_logits: Tensor | None = None  # [tokens, 1]. The values are weighted by their sigmoid.


@dataclass(frozen=True)
class DeltaNetParams:
    """The heads and the small weights of one gated delta net layer that one rank holds.

    Value head h uses the query and the key of key head h // (value_heads // key_heads).
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    # float32 [width, channels]: the taps of a causal convolution, with the current token's last.
    conv_weight: Tensor
    decay_rates: Tensor  # float32 [value heads]: exp(A_log).
    decay_bias: Tensor  # float32 [value heads]: dt_bias.
    norm: NormParams  # [value size], for the output of each head.

    @property
    def channels(self) -> int:
        return delta_net_channels(self.key_heads, self.value_heads, self.key_size, self.value_size)


class LayerStates(NamedTuple):
    """Where one layer's recurrent states lie in the pool of cache blocks.

    A sequence's state is the rows of all its layers, which fill the blocks of its table in order.
    So row r of this layer is row `(first_row + r) % rows per block` of the block at index
    `(first_row + r) // rows per block` of the table.
    """

    pool: Tensor  # float32 [blocks, rows per block, row size]. Only stride(0) may leave gaps.
    first_row: int


class StateBatch(NamedTuple):
    """Which recurrent states a step reads and writes. All tensors are int32.

    A sequence may write to its own source. Otherwise no state is both read and written in a step,
    and none is written twice.
    """

    sources: Tensor  # [sequences]: the state before each one's first token. NO_STATE means zeros.
    # [tokens]: where the state after each token is stored, or NO_STATE. Usually only a sequence's
    # last token has a target. Snapshots and draft tokens add more.
    targets: Tensor
    tables: Tensor  # [states, blocks in a state]: the blocks of each state.


class EncoderBatch(NamedTuple):
    """Each token's rows in an encoder's small embedding tables. Both tensors are int32 [tokens]."""

    position_rows: Tensor
    token_types: Tensor


class BlockTable(NamedTuple):
    """One of a model's block tables, with a step's places in it. `Batch` describes both tensors."""

    slot_mapping: Tensor
    block_tables: Tensor


class BatchShape(NamedTuple):
    """The numbers of sequences and tokens in a batch, which fix the sizes of its tensors."""

    sequences: int
    tokens: int

    @property
    def is_decoding(self) -> bool:
        """Whether no sequence has more than one token."""
        return self.tokens == self.sequences

    @property
    def max_query_len(self) -> int:
        """The most tokens that a sequence can have in any batch that is padded to this shape."""
        return 1 if self.is_decoding else self.tokens


@dataclass(frozen=True)
class Batch:
    """One step's tokens, flattened sequence after sequence, and their places in the paged KV cache.

    All tensors but `residual` and `lora_columns` are int32. Padding comes last, and consists of
    sequences without tokens and of tokens without a sequence. Its results may even be NaN.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # [tokens]: each token's row of the RoPE table. That is its position, except in longrope's long
    # sequences, which use a second part of the table.
    rope_rows: Tensor
    adapter_slots: Tensor  # [tokens]: each token's LoRA slot, or -1 for the base model.
    slot_mapping: Tensor  # [tokens]: each token's cache slot, block id * block_size + offset.
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin in this batch.
    seq_lens: Tensor  # [sequences]: each sequence's length, with this step's tokens.
    table_rows: Tensor  # [sequences]: each sequence's row of block_tables.
    block_tables: Tensor  # [max sequences, max blocks]
    block_size: int
    max_query_len: int  # No sequence has more tokens than this in the batch.
    has_adapters: bool = False  # Whether any token uses a LoRA adapter.
    residual: Tensor | None = None  # float32 [tokens, hidden size], from the previous stage.
    # [tokens, max LoRA rank]: each token's column of its adapter's lora_A for the embedding.
    lora_columns: Tensor | None = None
    # A model may have several block tables. Kernels read only `slot_mapping` and `block_tables`,
    # which are those of `tables[table_index]`, so each layer selects its own table first.
    tables: Sequence[BlockTable] = ()
    table_index: int = 0
    states: StateBatch | None = None  # For a model with recurrent layers.
    encoder: EncoderBatch | None = None  # For an encoder.
    # A back end derives attention metadata from the tensors above once, and keeps it here for all
    # the layers. To run a batch again after its tensors were rewritten, give it an empty dict.
    attention_metadata: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample one token from each row of logits. All tensors are [rows]."""

    temperature: Tensor  # float32. 0 is greedy, and takes the first of equal logits.
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32. 0 keeps all tokens.
    vocab_size: Tensor  # int32. Token ids at or above it are never sampled.
    rng_keys: Tensor  # int64. A row's key is its only source of randomness.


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
