"""What LoRA needs for the embedding and the LM head, beyond what it needs for a projection."""

import math

import torch
from torch import Tensor

from nanoserve.kernels.interface import Batch, Kernels, LoraWeights, Matrix
from nanoserve.kernels.quantized import ROWS_PER_CHUNK
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.distributed.shards import Shard

_NUM_PROBES = 64
# How far a saved row may be from ours, relative to its length. A new row is about its whole length
# away. The first allows for 16 bits, and the second for 2.
_FLOAT_TOLERANCE = 0.03
_QUANTIZED_TOLERANCE = 0.6


class EmbeddingLora:
    """Adds adapters' updates to embeddings.

    A token's input is one-hot, so its product with lora_A is a column of that matrix. No kernel
    looks columns up by adapter, so torch does that before the step, which may be a replay. In the
    step, `add_lora` takes those columns through an identity in place of lora_A.
    """

    def __init__(self, kernels: Kernels, weights: LoraWeights, tokens: Shard, scale: float) -> None:
        """`scale` is the embedding's own, which also applies to the update."""
        self._kernels = kernels
        self._down = weights.down  # [slots, max LoRA rank, this rank's tokens]
        self._tokens = tokens.part
        num_slots, max_lora_rank, _ = weights.down.shape
        identity = torch.eye(max_lora_rank, dtype=weights.down.dtype, device=kernels.device) * scale
        self._weights = LoraWeights(
            identity.repeat(num_slots, 1, 1), weights.up, weights.lora_ranks, weights.outputs
        )
        # Until an adapter targets the embedding, every LoRA rank is 0 and no column is read.
        self.is_targeted = False

    def new_columns(self, max_tokens: int) -> Tensor:
        """Allocates what `look_up` writes: [tokens, max LoRA rank]."""
        dtype = self._kernels.activation_dtype
        return self._down.new_zeros(max_tokens, self._down.shape[1], dtype=dtype)

    def look_up(self, batch: Batch, columns: Tensor) -> Tensor:
        """Fills the first rows of `columns`, and returns them for `Batch.lora_columns`."""
        columns = columns[: len(batch.token_ids)]
        if not self.is_targeted:
            return columns
        with one_torch_thread():
            slots = batch.adapter_slots.clamp(min=0)
            ids = batch.token_ids - self._tokens.start
            own_ids = ids.clamp(0, len(self._tokens) - 1)
            # Another rank's tokens add nothing here, and memory past a LoRA rank may hold NaNs.
            lora_ranks = self._weights.lora_ranks[slots] * (ids == own_ids)
            is_unused = torch.arange(columns.shape[1], device=ids.device) >= lora_ranks[:, None]
            return columns.copy_(self._down[slots, :, own_ids]).masked_fill_(is_unused, 0)

    def add_to(self, embeddings: Tensor, batch: Batch) -> None:
        if batch.lora_columns is not None:
            slots = batch.adapter_slots
            self._kernels.add_lora(batch.lora_columns, self._weights, slots, embeddings, 0)


class LmHeadLora:
    """Adds adapters' updates to a rank's columns of the logits."""

    def __init__(self, kernels: Kernels, weights: LoraWeights) -> None:
        self._kernels = kernels
        self._weights = weights
        # Logits are never replayed, so the launches are saved until an adapter targets the head.
        self.is_targeted = False

    def add_to(self, logits: Tensor, hidden: Tensor, adapter_slots: Tensor) -> None:
        if self.is_targeted:
            self._kernels.add_lora(hidden, self._weights, adapter_slots, logits, 0)


class BaseTable:
    """A rank's shard of the embedding or of the LM head, to compare with an adapter's copy of it.

    PEFT saves such a copy with an adapter that targets the table, and loads it over the model's.
    Adapters share the model's table here, so the copy must be the same.
    """

    def __init__(self, kernels: Kernels, table: Matrix, tokens: Shard, is_quantized: bool) -> None:
        self._kernels = kernels
        self._table = table
        self.tokens = tokens
        self.hidden = Shard.whole(table.inputs)
        self._tolerance = _QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE

    def find_changed_token(self, saved: Tensor) -> int | None:
        """Returns the first token whose row differs by more than rounding.

        The table is packed, so the rows are compared by their products with random vectors.
        """
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, (_NUM_PROBES, self._table.inputs), generator=generator) * 2 - 1
        probes = signs / math.sqrt(_NUM_PROBES)  # A row's products are about as long as the row.
        ours = self._kernels.linear(probes.to(self._kernels.device), self._table).float().cpu()
        distances = []
        lengths = []
        chunks = saved[self.tokens.part.start : self.tokens.part.stop].split(ROWS_PER_CHUNK)
        for chunk, products in zip(chunks, ours.T.split(ROWS_PER_CHUNK), strict=True):
            distances.append((chunk.float() @ probes.T - products).norm(dim=1))
            lengths.append(chunk.float().norm(dim=1))
        length = torch.cat(lengths)
        # An untrained token's row is almost zero, and so has no precision of its own.
        is_same = torch.cat(distances) <= self._tolerance * (length + length.nanmedian() / 100)
        return None if is_same.all() else self.tokens.part.start + int(is_same.byte().argmin())
