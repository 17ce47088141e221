"""The modules that take the place of a model's embedding and LM head."""

import torch
from torch import Tensor, nn

from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.linear import weight_placeholder
from nanoserve.worker.models.transformers_model.skeleton import Skeleton
from nanoserve.worker.models.transformers_model.step import running_step, sampled_adapter_slots
from nanoserve.worker.models.transformers_model.tensors import StoredTensors
from nanoserve.worker.models.vocabulary import Vocabulary


class KernelEmbedding(nn.Embedding):
    """Looks tokens up in a `Vocabulary`."""

    vocabulary: Vocabulary
    activation_dtype: torch.dtype

    def forward(self, input: Tensor) -> Tensor:
        # Outside a step, the model embeds only the placeholders that `LmHead` gives it.
        step = running_step.get(None)
        batch = step.batch if step and len(step.batch.token_ids) == input.numel() else None
        rows = self.vocabulary.embed(input.reshape(-1).int().contiguous(), batch)
        return rows.view(*input.shape, -1).to(self.activation_dtype)


class KernelLmHead(nn.Module):
    """Multiplies by a `Vocabulary`. The model then scales or caps the logits as it likes."""

    def __init__(
        self, parts: Parts, vocabulary: Vocabulary, vocab_size: int, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.weight = weight_placeholder(parts.kernels.device, parts.kernels.activation_dtype)
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._bias = None if bias is None else bias.to(self.weight, copy=True)

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1]).to(self.weight.dtype)
        logits = self._vocabulary.logits(rows.contiguous(), sampled_adapter_slots.get())
        if logits is None:  # This rank does not sample, but the model's code needs a tensor.
            return hidden.new_zeros(*hidden.shape[:-1], self._vocab_size)
        if self._bias is not None:
            logits += self._bias
        return logits.view(*hidden.shape[:-1], -1)


def replace_vocabulary(
    parts: Parts, config: ModelConfig, skeleton: Skeleton, tensors: StoredTensors
) -> None:
    """An embedding and an LM head that a `Vocabulary` cannot hold stay as they are."""
    model = skeleton.model
    embedding = model.get_submodule(skeleton.embedding_name)
    head = model.get_submodule(skeleton.head_name)
    if not isinstance(embedding, nn.Embedding) or type(head) is not nn.Linear:
        return
    names = skeleton.embedding_name, skeleton.head_name
    is_converted = any(tensors.is_converted(f"{name}.weight") for name in names)
    if is_converted or embedding.weight.shape != head.weight.shape or embedding.max_norm:
        return
    stored_names = [tensors.stored_name(f"{name}.weight").removesuffix(".weight") for name in names]
    vocabulary = Vocabulary(parts, config, *stored_names)
    # Of what a subclass does to its rows, PEFT does only `embed_scale` to an adapter's update.
    takes_adapters = type(embedding) is nn.Embedding or hasattr(embedding, "embed_scale")
    vocabulary.accept_adapters(parts, names[0] if takes_adapters else None, names[1])

    bias = None
    if head.bias is not None:
        bias = tensors.read(tensors.source_of(f"{skeleton.head_name}.bias"))
    model.set_submodule(
        skeleton.head_name, KernelLmHead(parts, vocabulary, config.vocab_size, bias)
    )

    # A subclass scales or normalizes what `super().forward` returns, so ours goes beneath it.
    own_class = type(embedding)
    bases = (KernelEmbedding,) if own_class is nn.Embedding else (own_class, KernelEmbedding)
    embedding.__class__ = type(own_class.__name__, bases, {})
    del embedding.weight
    # The scale is rounded to the weight's dtype, and the model was trained so.
    vars(embedding).update(
        weight=weight_placeholder(parts.kernels.device, parts.dtype),
        vocabulary=vocabulary,
        activation_dtype=parts.kernels.activation_dtype,
    )
