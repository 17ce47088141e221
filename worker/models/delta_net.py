"""The gated delta net: linear attention, whose cache is a state of a fixed size."""

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import DeltaNetParams, NormParams
from nanoserve.worker.distributed.shards import Shard, fused, shard_heads
from nanoserve.worker.models.attention import TokenMixer
from nanoserve.worker.models.families.qwen_hybrid import DeltaNetShape, HybridConfig
from nanoserve.worker.models.layers import ColumnParallelLinear, ColumnSelection, RowParallelLinear
from nanoserve.worker.models.parts import Parts


class GatedDeltaNet(TokenMixer):
    """The projections around the kernels' `delta_net`, which describes the recurrence.

    Ranks split it as they split attention: value heads like queries, and key heads like KV heads.
    """

    def __init__(self, parts: Parts, config: HybridConfig, layer_name: str, layer: int) -> None:
        self.name = name = f"{layer_name}.linear_attn"
        shape = config.delta_net
        group = parts.group
        value_heads, key_heads = shard_heads(
            shape.value_heads, shape.key_heads, group.tp_rank, group.tp_size
        )
        keys = key_heads.times(shape.key_size)
        values = value_heads.times(shape.value_size)

        self._reorder: ColumnSelection | None = None
        if shape.is_stored_by_key_head:
            projections, columns = _locate_by_key_head(name, shape, key_heads, value_heads)
            self._reorder = ColumnSelection(parts, *columns)
        else:
            projections = [
                *fused(f"{name}.in_proj_qkv", keys, keys, values),
                (f"{name}.in_proj_z", values),
                (f"{name}.in_proj_b", value_heads),
                (f"{name}.in_proj_a", value_heads),
            ]
        self._project = ColumnParallelLinear(parts, config.hidden_size, projections)
        self.output = RowParallelLinear(parts, f"{name}.out_proj", values, config.hidden_size)

        conv_name = f"{name}.conv1d.weight"
        taps = parts.tensor(conv_name, shape.channels, 1, shape.conv_width)[:, 0]
        own_taps = [_own_rows(taps, rows) for _, rows in fused(conv_name, keys, keys, values)]
        # This norm's weights have no offset, unlike those of the family's other norms.
        norm_weight = parts.tensor(f"{name}.norm.weight", shape.value_size)
        device = parts.kernels.device
        self._params = DeltaNetParams(
            key_heads=len(key_heads.part),
            value_heads=len(value_heads.part),
            key_size=shape.key_size,
            value_size=shape.value_size,
            conv_weight=torch.cat(own_taps).T.contiguous(),
            decay_rates=parts.vector(f"{name}.A_log", value_heads).to(device).exp(),
            decay_bias=parts.vector(f"{name}.dt_bias", value_heads).to(device),
            norm=NormParams(norm_weight, config.norm_epsilon),
        )

        parts.kv_cache.register(layer, shape.state_spec(len(key_heads.part), len(value_heads.part)))
        self._kernels = parts.kernels
        self._kv_cache = parts.kv_cache
        self._layer = layer

    def run_heads(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self._project(x, batch)
        if self._reorder:
            projected = self._reorder(projected)
        states = self._kv_cache.states(self._layer)
        return self._kernels.delta_net(projected, self._params, states, batch)


def _own_rows(tensor: Tensor, shard: Shard) -> Tensor:
    return tensor[shard.part.start : shard.part.stop]


def _locate_by_key_head(
    name: str, shape: DeltaNetShape, key_heads: Shard, value_heads: Shard
) -> tuple[list[tuple[str, Shard]], list[range]]:
    """Returns Qwen3-Next's projections, and their outputs in the order that the kernels take.

    For each key head, in_proj_qkvz has the query, the key, and then v and z of its value heads.
    in_proj_ba has their b and a. A rank that shares a key head drops the others' value heads.
    """
    group_size = shape.value_heads // shape.key_heads
    values_width = group_size * shape.value_size
    qkvz_width = 2 * shape.key_size + 2 * values_width
    qkvz = key_heads.times(qkvz_width)
    ba = key_heads.times(2 * group_size)

    def of_key_heads(offset: int) -> list[range]:
        starts = range(offset, len(qkvz.part), qkvz_width)
        return [range(start, start + shape.key_size) for start in starts]

    def of_value_heads(offset: int, stride: int, size: int) -> list[range]:
        """`stride` lies between key heads, and `size` between the value heads of one."""
        first_head = key_heads.part.start * group_size
        places = (divmod(head - first_head, group_size) for head in value_heads.part)
        starts = (offset + key_head * stride + member * size for key_head, member in places)
        return [range(start, start + size) for start in starts]

    columns = [
        *of_key_heads(0),
        *of_key_heads(shape.key_size),
        *of_value_heads(2 * shape.key_size, qkvz_width, shape.value_size),
        *of_value_heads(2 * shape.key_size + values_width, qkvz_width, shape.value_size),
        *of_value_heads(len(qkvz.part), 2 * group_size, 1),
        *of_value_heads(len(qkvz.part) + group_size, 2 * group_size, 1),
    ]
    return [(f"{name}.in_proj_qkvz", qkvz), (f"{name}.in_proj_ba", ba)], columns
