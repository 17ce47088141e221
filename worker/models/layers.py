"""The layers that models are built from.

They hide tensor parallelism, quantization, LoRA and the KV cache, so a model file is only
mathematics. Activations are [tokens, features], with all the sequences of a step end to end.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import (
    Activation,
    AttentionHeads,
    AttentionParams,
    NormParams,
    PointwiseActivation,
)
from nanoserve.kernels.matrices import LoraWeights
from nanoserve.worker.distributed.shards import Shard, shard_heads
from nanoserve.worker.models.cache_specs import AttentionSpec
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts


class _Linear:
    """One or more projections of the same input, fused into one matrix, with their LoRA weights."""

    def __init__(
        self,
        parts: Parts,
        inputs: Shard,
        projections: Sequence[tuple[str, Shard]],
        bias: Tensor | None,
        transposed: bool,
    ) -> None:
        """Each projection is a module's name, and this rank's shard of its outputs."""
        self._kernels = parts.kernels
        matrices = [
            parts.projection(f"{name}.weight", outputs, inputs, transposed)
            for name, outputs in projections
        ]
        self._weight = parts.fuse(*matrices, bias=bias)
        # Each projection's LoRA weights, with its first column in the fused output.
        self._loras: list[tuple[LoraWeights, int]] = []
        if parts.adapters:
            first_column = 0
            for name, outputs in projections:
                self._loras.append((parts.adapters.add_target(name, outputs, inputs), first_column))
                first_column += len(outputs.part)

    def _multiply(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._kernels.linear(x, self._weight)
        if batch.has_adapters:
            for lora, first_column in self._loras:
                self._kernels.add_lora(x, lora, batch.adapter_slots, out, first_column)
        return out


class ColumnParallelLinear(_Linear):
    """Projections of one input, side by side. Each rank computes its own shard of each."""

    def __init__(
        self,
        parts: Parts,
        inputs: int,
        outputs: Sequence[tuple[str, Shard]],
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        biases = None
        if bias:
            biases = torch.cat([parts.vector(f"{name}.bias", shard) for name, shard in outputs])
        super().__init__(parts, Shard.whole(inputs), outputs, biases, transposed)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._multiply(x, batch)


class GatedLinear(ColumnParallelLinear):
    """The first half of a gated MLP: activation(gate(x)) * up(x), for this rank's shard."""

    def __init__(
        self,
        parts: Parts,
        inputs: int,
        gate_and_up: Sequence[tuple[str, Shard]],
        bias: bool,
        activation: Activation,
    ) -> None:
        super().__init__(parts, inputs, gate_and_up, bias)
        self._activation = activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        # An adapter's update comes before the activation, so the kernel cannot fuse the two.
        if batch.has_adapters:
            return self._kernels.act_and_mul(self._multiply(x, batch), self._activation)
        return self._kernels.linear(x, self._weight, self._activation)


class ActivatedLinear(ColumnParallelLinear):
    """The first half of an encoder's MLP: activation(up(x)). It takes no LoRA adapters."""

    def __init__(
        self, parts: Parts, name: str, inputs: int, outputs: Shard, activation: PointwiseActivation
    ) -> None:
        super().__init__(parts, inputs, [(name, outputs)], bias=True)
        self._activation = activation

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._kernels.linear(x, self._weight, activation=self._activation)


class RowParallelLinear(_Linear):
    """Each rank multiplies its own shard of the inputs, and an all-reduce adds up the results."""

    def __init__(
        self,
        parts: Parts,
        name: str,
        inputs: Shard,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        self._group = parts.group
        all_outputs = Shard.whole(outputs)
        stored_bias = parts.vector(f"{name}.bias", all_outputs) if bias else None
        # Only one rank adds the bias, or the all-reduce would count it once for each rank.
        own_bias = stored_bias if parts.group.tp_rank == 0 else None
        super().__init__(parts, inputs, [(name, all_outputs)], own_bias, transposed)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._group.all_reduce(self._multiply(x, batch))

    def partial_sum(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the result, for a caller that adds more before its all-reduce."""
        return self._multiply(x, batch)


class PagedAttention:
    """Causal attention with RoPE, over the paged KV cache.

    It takes this rank's queries, keys and values side by side. `query` and `kv` are this rank's
    shards of those projections' outputs. A layer that reads another's cache takes only queries.
    """

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        layer: int,
        qk_norms: tuple[NormParams, NormParams] | None = None,
        value_norm: NormParams | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`sinks` has a number for each query head of the whole layer."""
        group = parts.group
        shape = config.attention_shape(layer)
        query_heads, kv_heads = shard_heads(
            config.num_heads, shape.num_kv_heads, group.tp_rank, group.tp_size
        )
        self.query = query_heads.times(shape.head_size)
        self.kv = kv_heads.times(shape.head_size)

        heads = AttentionHeads(len(query_heads.part), len(kv_heads.part), shape.head_size)
        self._qkv_width = len(self.query.part)
        if shape.kv_source is None:
            parts.kv_cache.register(layer, AttentionSpec(heads.kv, heads.size, shape.window))
            self._qkv_width += 2 * len(self.kv.part)

        self._kernels = parts.kernels
        self._kv_cache = parts.kv_cache
        self._cached_layer = layer if shape.kv_source is None else shape.kv_source
        self._heads = heads
        self._params = AttentionParams(
            scale=config.attention_scale or shape.head_size**-0.5,
            window=shape.window,
            softcap=config.attention_softcap,
            sinks=None if sinks is None else sinks[list(query_heads.part)],
        )
        self._rotations = parts.rotations(shape.rope, shape.head_size)
        self._qk_norms = qk_norms
        self._value_norm = value_norm

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        # The kernels trust their pointers, and a plug-in may pass a tensor of any shape.
        shape = len(batch.positions), self._qkv_width
        if qkv.shape != shape:
            raise ValueError(f"attention takes a tensor of {shape}, not {tuple(qkv.shape)}")
        kernels = self._kernels
        cache, batch = self._kv_cache.keys_and_values(self._cached_layer, batch)
        qkv = qkv.to(kernels.activation_dtype).contiguous()
        kernels.rope_and_cache(
            qkv, self._heads, self._qk_norms, self._rotations, cache, batch, self._value_norm
        )
        return kernels.attention(qkv, self._heads, self._params, cache, batch)


class ColumnSelection:
    """Picks some of a projection's outputs, in a new order.

    The matrix keeps its stored order, so its quantized groups and its adapters apply unchanged.
    """

    def __init__(self, parts: Parts, *runs: range) -> None:
        columns = [column for run in runs for column in run]
        self._kernels = parts.kernels
        self._columns = torch.tensor(columns, dtype=torch.int32, device=parts.kernels.device)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.take_columns(x, self._columns)


def load_norm(parts: Parts, config: ModelConfig, name: str, size: int) -> NormParams:
    weight = parts.tensor(f"{name}.weight", size)
    return NormParams(weight + config.norm_offset, config.norm_epsilon)
