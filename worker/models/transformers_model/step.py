"""The step that is running, for the layers that transformers' code calls.

That code has no argument through which a batch could reach them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn

from nanoserve.kernels.batch import Batch


class AttentionCall(NamedTuple):
    """What a model passed to its attention function. Tensors are [1, heads, tokens, head size]."""

    module: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    mask: object
    options: dict[str, Any]


# It returns [1, tokens, query heads, the values' head size].
Attend = Callable[[AttentionCall], Tensor]


class RunningStep(NamedTuple):
    """A batch, and the function that computes its attention."""

    batch: Batch
    attend: Attend


running_step: ContextVar[RunningStep] = ContextVar("running_step")
# The LM head runs after the step, on some of its rows. These are their adapters, if any has one.
sampled_adapter_slots: ContextVar[Tensor | None] = ContextVar("sampled_adapter_slots", default=None)


@contextmanager
def running(batch: Batch, attend: Attend) -> Iterator[None]:
    token = running_step.set(RunningStep(batch, attend))
    try:
        yield
    finally:
        running_step.reset(token)
