"""The per-layer embeddings of the small Gemma 4 models: a short input for each layer and token."""

from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.layer_types import NormParams
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.families.gemma4 import Gemma4Config
from nanoserve.worker.models.layers import ColumnParallelLinear, ColumnSelection, load_norm
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.vocabulary import Embedding


class PerLayerEmbeddings:
    """Computes the inputs of this stage's layers, side by side: [tokens, layers * size].

    An input is (a row of a table + the norm of a projection of the token's embedding) / sqrt(2).
    """

    def __init__(self, parts: Parts, config: Gemma4Config, root: str) -> None:
        self._kernels = parts.kernels
        self._size = size = config.per_layer_size
        columns = Shard(parts.layers, config.num_layers).times(size)

        tokens = parts.shard(config.per_layer_vocab_size)
        table_name = f"{root}.embed_tokens_per_layer.weight"
        # Whole rows are quantized before they are cut, so that stages change no result.
        table = parts.convert(parts.matrix(table_name, tokens, Shard.whole(columns.total)))
        if isinstance(table, Tensor):
            table = table[:, columns.part.start : columns.part.stop]
        else:
            table = table.select_inputs(columns.part)
        self._look_up = Embedding(parts, table, tokens, size**0.5)
        parts.unread_bytes += self._look_up.table.nbytes  # a step looks up only a few rows

        projection = f"{root}.per_layer_model_projection", columns
        self._project = ColumnParallelLinear(parts, config.hidden_size, [projection])
        # The model divides the projection by sqrt(hidden size). A norm sees that only in epsilon.
        norm = load_norm(parts, config, f"{root}.per_layer_projection_norm", size)
        self._norm = NormParams(norm.weight, norm.epsilon * config.hidden_size)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        inputs = self._look_up(batch.token_ids)
        projected = self._project(embeddings, batch).view(-1, self._size)
        normalized = self._kernels.add_rms_norm(None, projected, self._norm)
        # Only the addition to `inputs` counts here, and not the norm.
        by_layer = inputs.view(-1, self._size)
        self._kernels.add_rms_norm(normalized, by_layer, self._norm, sum_scale=2**-0.5)
        return inputs


class PerLayerGate:
    """A layer's update from its own input: norm(projection(gelu(gate(residual)) * input)).

    Its matrices are small, so every rank holds them whole, which saves an all-reduce.
    """

    def __init__(self, parts: Parts, config: Gemma4Config, name: str, layer: int) -> None:
        size = config.per_layer_size
        width = config.hidden_size
        first_column = (layer - parts.layers.start) * size
        gate = f"{name}.per_layer_input_gate", Shard.whole(size)
        projection = f"{name}.per_layer_projection", Shard.whole(width)
        self._kernels = parts.kernels
        self._select_input = ColumnSelection(parts, range(first_column, first_column + size))
        self._gate = ColumnParallelLinear(parts, width, [gate])
        self._project = ColumnParallelLinear(parts, size, [projection])
        self._norm = load_norm(parts, config, f"{name}.post_per_layer_input_norm", width)

    def __call__(self, residual: Tensor, per_layer_inputs: Tensor, batch: Batch) -> Tensor:
        own_input = self._select_input(per_layer_inputs)
        gated = self._kernels.apply_gate(own_input, self._gate(residual, batch), "gelu_tanh")
        return self._kernels.add_rms_norm(None, self._project(gated, batch), self._norm)
