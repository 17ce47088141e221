"""What the kernels are told about one step: its tokens, their caches, and how to sample."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

NO_STATE = -1  # This stands in place of a state's id in a StateBatch.


class StateBatch(NamedTuple):
    """Which recurrent states a step reads and writes. All tensors are int32.

    A sequence may write to its own source. Otherwise no state is both read and written in a step,
    and none is written twice.
    """

    sources: Tensor  # [sequences]: the state before each one's first token. NO_STATE means zeros.
    # [tokens]: where the state after each token is stored, or NO_STATE. Usually only a sequence's
    # last token has a target. Snapshots and draft tokens add more.
    targets: Tensor
    tables: Tensor  # [states, blocks in a state]: the blocks of each state.


class EncoderBatch(NamedTuple):
    """Each token's rows in an encoder's small embedding tables. Both tensors are int32 [tokens]."""

    position_rows: Tensor
    token_types: Tensor


class BlockTable(NamedTuple):
    """One of a model's block tables, with a step's places in it. `Batch` describes both tensors."""

    slot_mapping: Tensor
    block_tables: Tensor


class BatchShape(NamedTuple):
    """The numbers of sequences and tokens in a batch, which fix the sizes of its tensors."""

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
    """One step's tokens, flattened sequence after sequence, and their places in the paged KV cache.

    All tensors but `residual` and `lora_columns` are int32. Padding comes last, and consists of
    sequences without tokens and of tokens without a sequence. Its results may even be NaN.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # [tokens]: each token's row of the RoPE table. That is its position, except in longrope's long
    # sequences, which use a second part of the table.
    rope_rows: Tensor
    adapter_slots: Tensor  # [tokens]: each token's LoRA slot, or -1 for the base model.
    slot_mapping: Tensor  # [tokens]: each token's cache slot, block id * block_size + offset.
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin in this batch.
    seq_lens: Tensor  # [sequences]: each sequence's length, with this step's tokens.
    table_rows: Tensor  # [sequences]: each sequence's row of block_tables.
    block_tables: Tensor  # [max sequences, max blocks]
    block_size: int
    max_query_len: int  # No sequence has more tokens than this in the batch.
    has_adapters: bool = False  # Whether any token uses a LoRA adapter.
    residual: Tensor | None = None  # float32 [tokens, hidden size], from the previous stage.
    # [tokens, max LoRA rank]: each token's column of its adapter's lora_A for the embedding.
    lora_columns: Tensor | None = None
    # A model may have several block tables. Kernels read only `slot_mapping` and `block_tables`,
    # which are those of `tables[table_index]`, so each layer selects its own table first.
    tables: Sequence[BlockTable] = ()
    table_index: int = 0
    states: StateBatch | None = None  # For a model with recurrent layers.
    encoder: EncoderBatch | None = None  # For an encoder.
    # A back end derives attention metadata from the tensors above once, and keeps it here for all
    # the layers. To run a batch again after its tensors were rewritten, give it an empty dict.
    attention_metadata: dict[Hashable, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample one token from each row of logits. All tensors are [rows]."""

    temperature: Tensor  # float32. 0 is greedy, and takes the first of equal logits.
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    top_k: Tensor  # int32. 0 keeps all tokens.
    vocab_size: Tensor  # int32. Token ids at or above it are never sampled.
    rng_keys: Tensor  # int64. A row's key is its only source of randomness.
