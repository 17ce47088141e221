"""What the kernels are told about one layer: its activation, norms, heads, routing or states."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from nanoserve.kernels.delta_net_sizes import delta_net_channels

MAX_HEAD_SIZE = 512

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
