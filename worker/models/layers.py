"""The layers that models are built from.

They hide tensor parallelism, quantization, LoRA and the KV cache, so a model file is only
mathematics. Activations are [tokens, features], with all the sequences of a step end to end.
"""

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nanoserve.kernels.interface import (
    Activation,
    AttentionHeads,
    AttentionParams,
    Batch,
    LoraWeights,
    NormParams,
)
from nanoserve.kernels.quantized import ROWS_PER_CHUNK, Weight, dequantize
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
    shards of those projections' outputs.
    """

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        layer: int,
        qk_norms: tuple[NormParams, NormParams] | None = None,
    ) -> None:
        group = parts.group
        query_heads, kv_heads = shard_heads(
            config.num_heads, config.num_kv_heads, group.tp_rank, group.tp_size
        )
        self.query = query_heads.times(config.head_size)
        self.kv = kv_heads.times(config.head_size)

        heads = AttentionHeads(len(query_heads.part), len(kv_heads.part), config.head_size)
        rope = config.rope
        window = 0
        if layer in config.window_layers:
            window = config.window
            rope = config.window_rope or rope
        parts.kv_cache.register(layer, AttentionSpec(heads.kv, heads.size, window))

        self._kernels = parts.kernels
        self._kv_cache = parts.kv_cache
        self._layer = layer
        self._heads = heads
        scale = config.attention_scale or config.head_size**-0.5
        self._params = AttentionParams(scale, window=window, softcap=config.attention_softcap)
        self._qkv_width = len(self.query.part) + 2 * len(self.kv.part)
        self._rotations = parts.rotations(rope, config.head_size)
        self._qk_norms = qk_norms

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        # The kernels trust their pointers, and a plug-in may pass a tensor of any shape.
        shape = len(batch.positions), self._qkv_width
        if qkv.shape != shape:
            raise ValueError(f"attention takes a tensor of {shape}, not {tuple(qkv.shape)}")
        kernels = self._kernels
        cache, batch = self._kv_cache.keys_and_values(self._layer, batch)
        qkv = qkv.to(kernels.activation_dtype).contiguous()
        kernels.rope_and_cache(qkv, self._heads, self._qk_norms, self._rotations, cache, batch)
        return kernels.attention(qkv, self._heads, self._params, cache, batch)


class Vocabulary:
    """The embedding and the LM head. Each rank holds a shard of the vocabulary.

    In a pipeline, only the first stage has the embedding, and only the last has the LM head.
    """

    def __init__(self, parts: Parts, config: ModelConfig, embedding: str, output: str) -> None:
        group = parts.group
        self._kernels = parts.kernels
        self._group = group
        self._tokens = parts.shard(config.vocab_size)
        # transformers rounds the scale to the model's dtype, and the model was trained so.
        self._scale = torch.tensor(config.embedding_scale, dtype=parts.dtype).item()
        self._softcap = config.logits_softcap

        names = [f"{embedding}.weight", f"{output}.weight"]
        if config.tied_embeddings:
            # A tied table may be stored under either name, or under both.
            names = [name for name in names if parts.has(name)] or names
            # A quantized checkpoint repeats the table's scale, because transformers needs that.
            parts.ignore(rf"^{re.escape(output)}\.weight_scale$")
        hidden = Shard.whole(config.hidden_size)
        tables = [parts.matrix(name, self._tokens, hidden) for name in names]
        # As in transformers, two stored tables that differ stay apart whatever the config says.
        is_tied = config.tied_embeddings and (len(tables) == 1 or _have_equal_values(*tables))
        embedding_table = _with_inputs_in_order(tables[0], parts.dtype)
        # A tied LM head takes the same form on every stage, so that stages change no result.
        tables = [embedding_table] if is_tied else [embedding_table, tables[-1]]

        if group.is_first_stage:
            self._embedding = parts.pack(tables[0])
        if is_tied and group.num_stages == 1:
            self._lm_head = self._embedding
            return
        if group.is_last_stage:
            self._lm_head = parts.pack(tables[-1])
        if group.is_first_stage:
            parts.unread_bytes += self._embedding.nbytes  # a step looks up only a few rows

    def embed(self, token_ids: Tensor) -> Tensor:
        """Each rank gives zeros for the tokens outside its shard, so their sum is the embedding."""
        first_id = self._tokens.part.start
        own_rows = self._kernels.embed(token_ids, self._embedding, first_id, self._scale)
        return self._group.all_reduce(own_rows)

    def logits(self, hidden: Tensor) -> Tensor | None:
        """Returns [tokens, vocabulary] on the rank that samples, and None on the others."""
        own_columns = self._kernels.linear(hidden, self._lm_head)
        if self._softcap:
            self._kernels.soft_cap(own_columns, self._softcap)
        return self._group.gather_columns(own_columns, self._tokens.total)


def _have_equal_values(first: Weight, second: Weight) -> bool:
    return all(map(torch.equal, _dequantized_chunks(first), _dequantized_chunks(second)))


def _with_inputs_in_order(table: Weight, dtype: torch.dtype) -> Weight:
    """Dequantizes a table whose columns are permuted, because `embed` cannot look up its rows."""
    if isinstance(table, Tensor) or table.input_order is None:
        return table
    values = torch.empty(table.outputs, table.inputs, dtype=dtype)
    for rows, chunk in zip(values.split(ROWS_PER_CHUNK), _dequantized_chunks(table), strict=True):
        rows.copy_(chunk)
    return values


def _dequantized_chunks(table: Weight) -> Iterator[Tensor]:
    """Yields a few rows at a time, because a whole table in float32 can outweigh the model."""
    if isinstance(table, Tensor):
        yield from table.split(ROWS_PER_CHUNK)
        return
    for start in range(0, table.outputs, ROWS_PER_CHUNK):
        yield dequantize(table.select_outputs(slice(start, start + ROWS_PER_CHUNK)))
