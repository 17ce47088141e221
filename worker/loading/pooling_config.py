"""The description of how a model turns a prompt's hidden states into an embedding or a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # That module imports torch.
    from nanoserve.kernels.layer_types import PointwiseActivation, PoolingMode


@dataclass(frozen=True)
class DenseModule:
    """A linear layer after the pooling, with its activation."""

    name: str  # its tensors are NAME.weight and NAME.bias
    inputs: int
    outputs: int
    has_bias: bool = True
    activation: "PointwiseActivation | None" = None
    filename: str | None = None  # None means that the tensors are among the model's own


@dataclass(frozen=True)
class NormalizeModule:
    """Scales a vector to length 1."""


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """What sentence-transformers does before and after it runs the model's layers."""

    task: Literal["embed", "rerank"]
    # None stands for a ...ForSequenceClassification head. Its family supplies the mode and modules.
    mode: "PoolingMode | None"
    modules: tuple[DenseModule | NormalizeModule, ...] = ()  # in the order in which they run
    score_activation: "PointwiseActivation | None" = None  # a reranker's last step
    max_size: int | None = None  # an embedding is cut to so many numbers, after all the modules

    max_seq_len: int | None = None  # None means as many tokens as the model has positions
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    pools_prompts: bool = True  # If not, a prompt only gives the text its context.

    @property
    def dense_modules(self) -> list[DenseModule]:
        return [module for module in self.modules if isinstance(module, DenseModule)]

    @property
    def is_normalized(self) -> bool:
        """Whether every result has length 1."""
        return self.modules[-1:] == (NormalizeModule(),) and self.max_size is None

    def pooled_size(self, hidden_size: int) -> int:
        """How many numbers a prompt is pooled into."""
        size = self.dense_modules[-1].outputs if self.dense_modules else hidden_size
        return min(size, self.max_size or size)
