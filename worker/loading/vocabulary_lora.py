"""What LoRA needs for the embedding and the LM head, beyond what it needs for a projection."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.interface import Kernels
from nanoserve.kernels.matrices import LoraWeights
from nanoserve.kernels.quantized import ROWS_PER_CHUNK, Weight, dequantized_chunks
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.distributed.shards import Shard

# How far a saved row may be from a quantized one, relative to its length, by the codes' bits. A new
# row is about its whole length away. Codes of 2 and 3 bits count as 4.
_TOLERANCES = {4: 0.6, 5: 0.2, 6: 0.1, 8: 0.1}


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


@dataclass(frozen=True)
class BaseTable:
    """A rank's shard of the embedding or of the LM head, to compare with an adapter's copy of it.

    PEFT saves such a copy with an adapter that targets the table, and loads it over the model's.
    Adapters share the model's table here, so the copy must be the same.
    """

    # The table in memory may have been rounded or quantized, so this reads the checkpoint's again.
    read: Callable[[], Weight]
    tokens: Shard
    hidden: Shard

    def compare(self, saved: Tensor) -> tuple[int | None, float]:
        """Returns the first token whose row differs, if any, and the tolerance that was allowed."""
        stored = self.read()
        tolerance = 0.0 if isinstance(stored, Tensor) else _TOLERANCES[stored.bits]
        part = self.tokens.part
        chunks = saved[part.start : part.stop].split(ROWS_PER_CHUNK)
        pairs = zip(chunks, dequantized_chunks(stored), strict=True)
        if tolerance:
            sizes = torch.cat([_distances_and_lengths(*pair) for pair in pairs], dim=1)
            distances, lengths = sizes
            # An untrained token's row is almost zero, and so has no precision of its own.
            is_same = distances <= tolerance * (lengths + lengths.median() / 100)
        else:
            is_same = torch.cat([_are_equal_in_16_bits(*pair) for pair in pairs])
        token_id = None if is_same.all() else part.start + int(is_same.byte().argmin())
        return token_id, tolerance


def _are_equal_in_16_bits(saved: Tensor, stored: Tensor) -> Tensor:
    """Compares rows. A trainer or a converter may have rounded either side to a 16-bit type."""
    is_same = (saved.bfloat16() == stored.bfloat16()).all(dim=1)
    return is_same if is_same.all() else is_same | (saved.half() == stored.half()).all(dim=1)


def _distances_and_lengths(saved: Tensor, stored: Tensor) -> Tensor:
    """Returns [2, rows]: each saved row's distance from the stored one, and the latter's length."""
    return torch.stack([(saved.float() - stored).norm(dim=1), stored.norm(dim=1)])
