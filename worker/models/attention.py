"""The usual self-attention layer, and its variant with an output gate."""

from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.worker.distributed.shards import Shard, fused
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.layers import (
    ColumnParallelLinear,
    ColumnSelection,
    PagedAttention,
    RowParallelLinear,
    load_norm,
)
from nanoserve.worker.models.parts import Parts


class TokenMixer:
    """The half of a decoder layer that looks at earlier tokens: heads, and then a projection."""

    name: str
    output: RowParallelLinear

    def run_heads(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the results of this rank's heads, side by side."""
        raise NotImplementedError

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.output(self.run_heads(x, batch), batch)


class Attention(TokenMixer):
    """Self-attention, with its input and output projections."""

    def __init__(self, parts: Parts, config: ModelConfig, layer_name: str, layer: int) -> None:
        self.name = name = f"{layer_name}.self_attn"
        qk_norms = None
        if config.qk_norm:
            query_norm = load_norm(parts, config, f"{name}.q_norm", config.head_size)
            qk_norms = query_norm, load_norm(parts, config, f"{name}.k_norm", config.head_size)
        sinks = parts.tensor(f"{name}.sinks", config.num_heads) if config.attention_sinks else None
        self._attend = PagedAttention(parts, config, layer, qk_norms, sinks=sinks)

        query = self._attend.query
        kv = self._attend.kv
        projections = [
            (f"{name}.q_proj", self._q_proj_rows(query)),
            (f"{name}.k_proj", kv),
            (f"{name}.v_proj", kv),
        ]
        if config.tensor_names.has_fused_qkv:
            projections = fused(f"{name}.qkv_proj", query, kv, kv)
        width = config.hidden_size
        self._qkv = ColumnParallelLinear(parts, width, projections, config.qkv_bias)
        self.output = RowParallelLinear(parts, f"{name}.o_proj", query, width, config.output_bias)

    def run_heads(self, x: Tensor, batch: Batch) -> Tensor:
        return self._attend(self._qkv(x, batch), batch)

    def _q_proj_rows(self, query: Shard) -> Shard:
        return query


class GatedAttention(Attention):
    """Multiplies each head's result by a sigmoid gate. In q_proj, a gate follows each query."""

    def __init__(self, parts: Parts, config: ModelConfig, layer_name: str, layer: int) -> None:
        super().__init__(parts, config, layer_name, layer)
        size = config.head_size
        keys_start = 2 * len(self._attend.query.part)
        head_starts = range(0, keys_start, 2 * size)
        queries = [range(start, start + size) for start in head_starts]
        gates = [range(start + size, start + 2 * size) for start in head_starts]
        keys_and_values = range(keys_start, keys_start + 2 * len(self._attend.kv.part))
        self._kernels = parts.kernels
        self._select_qkv = ColumnSelection(parts, *queries, keys_and_values)
        self._select_gates = ColumnSelection(parts, *gates)

    def run_heads(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self._qkv(x, batch)
        attended = self._attend(self._select_qkv(projected), batch)
        return self._kernels.apply_gate(attended, self._select_gates(projected), "sigmoid")

    def _q_proj_rows(self, query: Shard) -> Shard:
        return query.times(2)
