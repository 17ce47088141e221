"""What a model may ask of a back end. Activations are contiguous [tokens, features] tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from nanoserve.kernels.int8 import Weight

MAX_HEAD_SIZE = 256
LORA_RANK_PADDING = 16

Activation = Literal["silu", "gelu_tanh"]


class RankLostError(Exception):
    """An exchange between ranks failed, which breaks their group for good."""


@dataclass(frozen=True)
class Matrix:
    """A weight of [outputs, inputs] and its bias, in the layout of the back end that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None
    scales: Tensor | None = None  # with int8 data: float32 [spans, outputs or more]
    span: int = 0

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)


def plain_matrix(weight: Weight, bias: Tensor | None, device: torch.device) -> Matrix:
    """Row after row. A copy, so that the model does not depend on a file mapped into memory."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    if isinstance(weight, Tensor):
        return Matrix(copy(weight), len(weight), weight.shape[1], bias)
    outputs, inputs = weight.values.shape
    return Matrix(copy(weight.values), outputs, inputs, bias, copy(weight.scales.T), weight.span)


@dataclass(frozen=True)
class LoraWeights:
    """One projection's LoRA factors, for every adapter slot.

    The last two sizes are padded to LORA_RANK_PADDING. A slot holds zeros up to its padded rank,
    and anything beyond.
    """

    down: Tensor  # [slots, max rank, inputs]
    up: Tensor  # [slots, max rank, outputs], scaled
    lora_ranks: Tensor  # int32 [slots]; 0 where the adapter leaves this projection alone
    outputs: int


@dataclass(frozen=True)
class Heads:
    """The attention heads that one rank holds."""

    query: int
    kv: int
    size: int
    window: int = 0  # a query sees this many keys, its own included; 0 for all


@dataclass(frozen=True)
class Norm:
    """An RMSNorm's parameters."""

    weight: Tensor  # float32
    epsilon: float


class BatchShape(NamedTuple):
    """The sizes of a batch's tensors."""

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
    """One step's tokens, sequence after sequence. All tensors are int32.

    Padding comes last: sequences without tokens, and tokens of no sequence, whose results may be
    anything, NaN included.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    rotation_rows: Tensor  # [tokens]: the position, except in longrope's long sequences
    adapter_slots: Tensor  # [tokens]; -1 for the base model
    slot_mapping: Tensor  # [tokens]: block id * block_size + place in the block
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin
    lengths: Tensor  # [sequences]: each one's tokens, up to the end of this step
    table_rows: Tensor  # [sequences]: each sequence's row of block_tables
    block_tables: Tensor  # [max sequences, max blocks]
    block_size: int
    max_query_len: int  # no sequence has more tokens in this step
    has_adapters: bool = False  # whether any token has an adapter slot
    residual: Tensor | None = None  # float32 [tokens, hidden size], from the stage before
    # Attention metadata that a back end derives from the tensors above, once for all the layers.
    # To run a batch again after its tensors were rewritten, give it an empty dict.
    memo: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SamplingMetadata:
    """How to draw one token from each row of logits. All tensors are [rows]."""

    temperature: Tensor  # float32; 0 takes the first likeliest token
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32; 0 keeps all
    vocab_size: Tensor  # int32; ids from here on are never drawn
    rng_keys: Tensor  # int64; the draw's only source of randomness


class Kernels(Protocol):
    name: str
    device: torch.device
    activation_dtype: torch.dtype
    smallest_block: int  # in tokens; any larger power of two will do as well
    # Whether first runs are slow, so that every kind of step should be run before serving.
    compiles: bool
    # Whether a token's results are bit for bit the same in any batch, chunk and thread count.
    batch_invariant: bool

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix: ...

    def new_cache(
        self, num_layers: int, num_tokens: int, heads: Heads, dtype: torch.dtype
    ) -> list[Tensor]:
        """A zeroed KV cache for each layer. In int8, a scale goes with each key and each value."""

    def cache_bytes_per_token(self, heads: Heads, dtype: torch.dtype) -> int:
        """For one layer."""

    def embed(self, token_ids: Tensor, table: Matrix, first_id: int, scale: float = 1) -> Tensor:
        """Scaled rows of a table that starts at `first_id`; zeros for other ids. Float32."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """For an int8 weight, each group of `x` is first rounded to int8."""

    def add_lora(
        self, x: Tensor, weight: LoraWeights, slots: Tensor, out: Tensor, first: int
    ) -> None:
        """Adds x @ down.T @ up, of each row's own slot, to `out` from column `first` on."""

    def add_rms_norm(self, update: Tensor | None, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `update` to `residual` in place, and returns the sum, normalised."""

    def gated(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """activation(first half of each row) * second half."""

    def rotate_and_cache(
        self,
        qkv: Tensor,
        heads: Heads,
        qk_norms: tuple[Norm, Norm] | None,
        rotations: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> None:
        """Normalises and rotates queries (in place) and keys, and caches keys and values.

        A value that is not finite is cached as zero, and its key as NaN: a mask can hide a key,
        but only multiplies a value by zero. `rotations` is float32 [rows, size]: cosines, then
        sines, for the first `size` elements of a head.
        """

    def attention(self, qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
        """Causal attention of the queries in `qkv` over their sequences' cached tokens."""

    def mask(self, logits: Tensor, rows: Tensor, allowed: Tensor) -> None:
        """Sets to -inf the logits of `rows` (int64) whose bits in `allowed` are 0.

        `allowed` is uint8 [len(rows), ceil(tokens / 8)], with the lowest bit first.
        """

    def sample(self, logits: Tensor, draws: SamplingMetadata, out: Tensor) -> None:
        """Writes a token id for each row to `out`, or -1 if the row has a NaN or no finite peak.

        After temperature come top-k, top-p and min-p, in that order; each keeps all ties. The
        winner has the highest probability / noise, where the noise is exponentially distributed
        and a hash of the key and the token id. Unlike a walk along the cumulative distribution,
        this rarely changes its pick when the logits change slightly. May overwrite `logits`.
        """

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape | None:
        """The shape to pad a step to, so that few need capturing; None if it should run eagerly."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A faster way to run `step` on the same tensors. Its result lasts until the next step.

        `step` must compute through these kernels alone. Capturing may or may not run it.
        """

    def drop_captures(self) -> None:
        """Frees what `capture` has made, which must not be run again."""
