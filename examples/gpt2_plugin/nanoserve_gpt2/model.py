"""GPT-2's weights and forward pass."""

from torch import Tensor
from torch.nn import functional

from nanoserve import ModelConfig
from nanoserve.modeling import (
    Batch,
    ColumnParallelLinear,
    PagedAttention,
    Parts,
    RowParallelLinear,
    Vocabulary,
    fused,
)

_CONV1D = {"bias": True, "transposed": True}  # GPT-2 stores its matrices as [inputs, outputs]


class LayerNorm:
    """A layer norm with a bias. Every rank holds all of its weights."""

    def __init__(self, parts: Parts, config: ModelConfig, name: str) -> None:
        self.weight = parts.tensor(f"{name}.weight", config.hidden_size)
        self.bias = parts.tensor(f"{name}.bias", config.hidden_size)
        self.epsilon = config.norm_epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


class Layer:
    """One transformer block: attention and a feed-forward, each sharded across the ranks."""

    def __init__(self, parts: Parts, config: ModelConfig, name: str, index: int) -> None:
        width = config.hidden_size
        inner = parts.shard(config.intermediate_size)  # this rank's part of the feed-forward
        self.norm_1 = LayerNorm(parts, config, f"{name}.ln_1")
        self.attend = PagedAttention(parts, config, index)
        query = self.attend.query
        kv = self.attend.kv
        # c_attn holds the query, key and value projections in one matrix.
        projections = fused(f"{name}.attn.c_attn", query, kv, kv)
        self.qkv = ColumnParallelLinear(parts, width, projections, **_CONV1D)
        self.output = RowParallelLinear(parts, f"{name}.attn.c_proj", query, width, **_CONV1D)
        self.norm_2 = LayerNorm(parts, config, f"{name}.ln_2")
        self.up = ColumnParallelLinear(parts, width, [(f"{name}.mlp.c_fc", inner)], **_CONV1D)
        self.down = RowParallelLinear(parts, f"{name}.mlp.c_proj", inner, width, **_CONV1D)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv = self.qkv(self.norm_1(x), batch)
        x = x + self.output(self.attend(qkv, batch), batch)
        inner = functional.gelu(self.up(self.norm_2(x), batch), approximate="tanh")
        return x + self.down(inner, batch)


class GPT2:
    """The whole model. It returns hidden states, and `vocabulary` turns them into logits."""

    def __init__(self, parts: Parts, config: ModelConfig) -> None:
        # Some checkpoints put this prefix before every name.
        root = "transformer." if parts.has("transformer.wte.weight") else ""
        self.vocabulary = Vocabulary(parts, config, f"{root}wte", "lm_head")
        self.positions = parts.tensor(f"{root}wpe.weight", config.max_positions, config.hidden_size)
        self.layers = [Layer(parts, config, f"{root}h.{i}", i) for i in range(config.num_layers)]
        self.norm = LayerNorm(parts, config, f"{root}ln_f")

    def __call__(self, batch: Batch) -> Tensor:
        x = self.vocabulary.embed(batch.token_ids) + self.positions[batch.positions]
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x)
