"""The output stage of a model that embeds or reranks."""

import torch
from torch import Tensor

from nanoserve.kernels.interface import WARMUP_ROW_COUNTS
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device.transfers import StepOutput
from nanoserve.worker.device.usage import Stopwatch
from nanoserve.worker.models.pooling_head import PoolingHead
from nanoserve.worker.step_inputs import StepTensors


class Pooler:
    """Pools each prompt that ends in a step. It samples no token."""

    def __init__(self, head: PoolingHead, gives_results: bool) -> None:
        """The ranks of a stage all hold the same hidden states, so only one `gives_results`."""
        self._head = head
        self._gives_results = gives_results

    def __call__(
        self, plan: Plan, step_tensors: StepTensors, hidden: Tensor, stopwatch: Stopwatch | None
    ) -> StepOutput:
        if stopwatch:
            stopwatch.mark()
        no_tokens = step_tensors.sampled_token_ids[:0]
        if not self._gives_results or not any(plan.should_sample):
            return StepOutput(no_tokens)
        assert step_tensors.pooled_spans is not None
        return StepOutput(no_tokens, pooled=self._head(hidden, *step_tensors.pooled_spans))

    def compile_kernels(self, step_tensors: StepTensors, hidden: Tensor) -> None:
        for num_prompts in WARMUP_ROW_COUNTS:
            self._pool_first_token(hidden, num_prompts)

    def allocate_most(self, hidden: Tensor, max_drafts: int) -> None:
        self._pool_first_token(hidden, len(hidden))

    def _pool_first_token(self, hidden: Tensor, num_prompts: int) -> None:
        starts = torch.zeros(num_prompts, dtype=torch.int32, device=hidden.device)
        self._head(hidden, starts, starts + 1)
