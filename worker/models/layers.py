"""The layers that hide sharding, adapters and the KV cache. Each acts as the whole."""

import re
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from nanoserve.kernels.int8 import as_float
from nanoserve.kernels.interface import Batch, Heads, Norm
from nanoserve.worker.distributed.shards import Shard, shard_heads
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts


class _Linear:
    def __init__(
        self,
        parts: Parts,
        inputs: Shard,
        outputs: Sequence[tuple[str, Shard]],
        bias: Tensor | None,
        transposed: bool,
    ) -> None:
        self._kernels = parts.kernels
        rows = [parts.matrix(f"{name}.weight", own, inputs, transposed) for name, own in outputs]
        self._weight = parts.pack(*rows, bias=bias)
        adapters = parts.adapters
        firsts = accumulate((len(own.part) for _, own in outputs), initial=0)
        self._low_ranks = [
            (adapters.add_target(name, own, inputs), first)
            for (name, own), first in zip(outputs, firsts, strict=False)
            if adapters
        ]

    def _multiply(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._kernels.linear(x, self._weight)
        if batch.has_adapters:
            for low_rank, first in self._low_ranks:
                self._kernels.add_lora(x, low_rank, batch.adapter_slots, out, first)
        return out


class ColumnParallelLinear(_Linear):
    """Projections of one input, side by side. Each rank computes its own share of each."""

    def __init__(
        self,
        parts: Parts,
        inputs: int,
        outputs: Sequence[tuple[str, Shard]],
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        biases = (
            torch.cat([parts.vector(f"{name}.bias", own) for name, own in outputs])
            if bias
            else None
        )
        super().__init__(parts, Shard.whole(inputs), outputs, biases, transposed)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._multiply(x, batch)


class RowParallelLinear(_Linear):
    """Each rank multiplies its own share of the inputs, and the ranks add up their results."""

    def __init__(
        self,
        parts: Parts,
        name: str,
        inputs: Shard,
        outputs: int,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        self._group, whole = parts.group, Shard.whole(outputs)
        stored = parts.vector(f"{name}.bias", whole) if bias else None
        once = stored if parts.group.tp_rank == 0 else None
        super().__init__(parts, inputs, [(name, whole)], once, transposed)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self._group.all_reduce(self._multiply(x, batch))


class PagedAttention:
    """Takes this rank's queries, keys and values side by side; `query` and `kv` say which."""

    def __init__(
        self,
        parts: Parts,
        config: ModelConfig,
        layer: int,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        size, group, slides = config.head_size, parts.group, layer in config.window_layers
        query, kv = shard_heads(config.num_heads, config.num_kv_heads, group.tp_rank, group.tp_size)
        self.query, self.kv = query.times(size), kv.times(size)
        self._heads = Heads(len(query.part), len(kv.part), size, config.window if slides else 0)
        self._rotations = parts.rotations((slides and config.window_rope) or config.rope, size)
        self._kernels, self._caches = parts.kernels, parts.caches
        self._layer = layer - parts.layers.start
        self._qk_norms = qk_norms

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        kernels, heads, cache = self._kernels, self._heads, self._caches[self._layer]
        # The kernels trust their pointers, and a plug-in's tensor may be anything.
        if qkv.shape != (
            shape := (len(batch.positions), (heads.query + 2 * heads.kv) * heads.size)
        ):
            raise ValueError(f"attention takes a tensor of {shape}, not {tuple(qkv.shape)}")
        qkv = qkv.to(kernels.activation_dtype).contiguous()
        kernels.rotate_and_cache(qkv, heads, self._qk_norms, self._rotations, cache, batch)
        return kernels.attention(qkv, heads, cache, batch)


class Vocabulary:
    """The embedding and the output layer. Each rank holds a share of the tokens.

    In a pipeline, only the first stage has the one, and only the last has the other.
    """

    def __init__(self, parts: Parts, config: ModelConfig, embedding: str, output: str) -> None:
        self._kernels, self._group = parts.kernels, parts.group
        self._tokens, width = parts.shard(config.vocab_size), Shard.whole(config.hidden_size)
        self._scale = torch.tensor(config.embedding_scale, dtype=parts.dtype).item()  # as trained
        names, tied = [f"{embedding}.weight", f"{output}.weight"], config.tied_embeddings
        if tied:  # either name may stand for both; as in transformers, two that differ stay apart
            names = [name for name in names if parts.has(name)] or names
            parts.ignore(rf"^{re.escape(output)}\.weight_scale$")  # transformers needs this copy
        tables = [parts.matrix(name, self._tokens, width) for name in names]
        shared = tied and (len(tables) == 1 or torch.equal(*map(as_float, tables)))
        if parts.group.is_first_stage:
            self._embedding = parts.pack(tables[0])
        if shared and parts.group.num_stages == 1:
            self._output = self._embedding
            return
        if parts.group.is_last_stage:
            self._output = parts.pack(tables[-1])
        parts.unread_bytes += self._embedding.nbytes if parts.group.is_first_stage else 0

    def embed(self, token_ids: Tensor) -> Tensor:
        first = self._tokens.part.start
        return self._group.all_reduce(
            self._kernels.embed(token_ids, self._embedding, first, self._scale)
        )

    def logits(self, hidden: Tensor) -> Tensor | None:
        """None except on rank 0, which samples."""
        held = self._kernels.linear(hidden, self._output)
        return self._group.gather_columns(held, self._tokens.total)
