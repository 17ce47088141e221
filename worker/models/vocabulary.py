"""The tables that have a row for each token: embeddings and the LM head."""

import re
from functools import partial

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.quantized import ROWS_PER_CHUNK, Weight, dequantized_chunks
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.loading.vocabulary_lora import BaseTable, EmbeddingLora, LmHeadLora
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts


class Embedding:
    """Looks up rows of a table, times a scale. Each rank holds the rows of its own `tokens`."""

    def __init__(self, parts: Parts, table: Weight, tokens: Shard, scale: float) -> None:
        self._kernels = parts.kernels
        self._group = parts.group
        self._first_id = tokens.part.start
        # transformers rounds the scale to the model's dtype, and the model was trained so.
        self.scale = torch.tensor(scale, dtype=parts.dtype).item()
        self.table = parts.pack(_with_inputs_in_order(table, parts.dtype))
        self.lora: EmbeddingLora | None = None

    def __call__(self, token_ids: Tensor, batch: Batch | None = None) -> Tensor:
        """Each rank gives zeros for the tokens outside its shard, so their sum is the embedding."""
        own_rows = self._kernels.embed(token_ids, self.table, self._first_id, self.scale)
        if self.lora and batch:
            self.lora.add_to(own_rows, batch)
        return self._group.all_reduce(own_rows)


class Vocabulary:
    """The embedding and the LM head. Each rank holds a shard of the vocabulary.

    In a pipeline, only the last stage has the LM head. Only the first has the embedding, unless the
    config says that every stage embeds its tokens.
    """

    def __init__(
        self, parts: Parts, config: ModelConfig, embedding: str, output: str | None
    ) -> None:
        """A model that pools has no LM head, and gives None as `output`."""
        group = parts.group
        self._kernels = parts.kernels
        self._group = group
        self._tokens = parts.shard(config.vocab_size)
        self._softcap = config.logits_softcap

        names = [f"{name}.weight" for name in (embedding, output) if name]
        if output and config.tied_embeddings:
            # A tied table may be stored under either name, or under both.
            names = [name for name in names if parts.has(name)] or names
            # A quantized checkpoint repeats the table's scale, because transformers needs that.
            parts.ignore(rf"^{re.escape(output)}\.weight_scale$")
        hidden = Shard.whole(config.hidden_size)
        readers = [partial(parts.matrix, name, self._tokens, hidden) for name in names]
        tables = [read() for read in readers]
        # As in transformers, two stored tables that differ stay apart whatever the config says.
        is_tied = config.tied_embeddings and (len(tables) == 1 or _have_equal_values(*tables))

        self._stored_embedding = BaseTable(readers[0], self._tokens, hidden)
        self._stored_lm_head = BaseTable(readers[-1], self._tokens, hidden)
        self._lm_head_lora: LmHeadLora | None = None
        self._has_lm_head = group.is_last_stage and output is not None
        self._has_embedding = group.is_first_stage or config.embeds_on_every_stage
        if self._has_embedding:
            self._embedding = Embedding(parts, tables[0], self._tokens, config.embedding_scale)
            if is_tied and self._has_lm_head:
                self._lm_head = self._embedding.table
                return
            parts.unread_bytes += self._embedding.table.nbytes  # a step looks up only a few rows
        if self._has_lm_head:
            # A tied LM head takes the same form on every stage, so that stages change no result.
            lm_head = _with_inputs_in_order(tables[0], parts.dtype) if is_tied else tables[-1]
            self._lm_head = parts.pack(lm_head)

    def accept_adapters(self, parts: Parts, embedding: str | None, output: str) -> None:
        """Lets adapters target these modules. With an `embedding`, `embed` must get the batch.

        As in PEFT, an update of one of two tied tables leaves the other as it is.
        """
        if not parts.adapters:
            return
        kernels = self._kernels
        if embedding and self._has_embedding:
            table = self._stored_embedding
            scale = self._embedding.scale
            self._embedding.lora = parts.adapters.add_embedding(embedding, table, kernels, scale)
        elif embedding:
            parts.adapters.allow_unused(embedding)
        if self._has_lm_head:
            self._lm_head_lora = parts.adapters.add_lm_head(output, self._stored_lm_head, kernels)
        else:
            parts.adapters.allow_unused(output)

    def embed(self, token_ids: Tensor, batch: Batch | None = None) -> Tensor:
        return self._embedding(token_ids, batch)

    def logits(self, hidden: Tensor, adapter_slots: Tensor | None = None) -> Tensor | None:
        """Returns [tokens, vocabulary] on the rank that samples, and None on the others.

        `adapter_slots` has each row's, if any row uses an adapter.
        """
        own_columns = self._kernels.linear(hidden, self._lm_head)
        if self._lm_head_lora and adapter_slots is not None:
            self._lm_head_lora.add_to(own_columns, hidden, adapter_slots)
        if self._softcap:
            self._kernels.soft_cap(own_columns, self._softcap)
        return self._group.gather_columns(own_columns, self._tokens.total)


def _have_equal_values(first: Weight, second: Weight) -> bool:
    return all(map(torch.equal, dequantized_chunks(first), dequantized_chunks(second)))


def _with_inputs_in_order(table: Weight, dtype: torch.dtype) -> Weight:
    """Dequantizes a table whose columns are permuted, because `embed` cannot look up its rows."""
    if isinstance(table, Tensor) or table.input_order is None:
        return table
    values = torch.empty(table.outputs, table.inputs, dtype=dtype)
    for rows, chunk in zip(values.split(ROWS_PER_CHUNK), dequantized_chunks(table), strict=True):
        rows.copy_(chunk)
    return values
