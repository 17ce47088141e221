"""From a step's hidden states to its tokens and their scores. Only rank 0 gets logits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device.devices import one_torch_thread
from nanoserve.worker.device.transfers import send_up
from nanoserve.worker.sampling.logits_processor import Shaper
from nanoserve.worker.step_inputs import StepTensors

SCORED_AT_ONCE = 64  # rows; a whole step's logits would take gigabytes
SCRATCH_BYTES_PER_LOGIT = 24  # at most: the logit, its float32 copy, and shaping and scoring it


class Sampler:
    def __init__(
        self, kernels: Kernels, logits: Callable[[Tensor], Tensor | None], shaper: Shaper | None
    ) -> None:
        self._kernels, self._logits, self._shaper = kernels, logits, shaper
        self._indices = partial(send_up, dtype=torch.int64, device=kernels.device)

    def score_prompts(self, plan: Plan, hidden: Tensor) -> list[Tensor]:
        pieces = []
        for first in range(0, len(plan.prompt_logprob_rows), SCORED_AT_ONCE):
            some = slice(first, first + SCORED_AT_ONCE)
            with one_torch_thread():
                logits = self._logits(hidden[self._indices(plan.prompt_logprob_rows[some])])
                if logits is not None:
                    token_ids = self._indices(plan.prompt_logprob_token_ids[some])
                    pieces.append(_scores(logits.float().log_softmax(1), token_ids, plan))
        return [torch.cat(parts) for parts in zip(*pieces, strict=True)]

    def logits(self, step: StepTensors, hidden: Tensor) -> Tensor | None:
        """Of the rows that draw, if there are any."""
        if len(step.drawn) == 0:
            return None
        return self._logits(hidden if step.draw_rows is None else hidden[step.draw_rows])

    def draw(self, plan: Plan, step: StepTensors, logits: Tensor | None) -> list[Tensor]:
        """Writes `step.drawn`, and returns the scores that the plan asks for."""
        shaper, scores = self._shaper, []
        rows = shaper.load(plan) if shaper else []
        if logits is None:
            return []
        with one_torch_thread() if rows or plan.sample_logprob_indices else nullcontext():
            if plan.sample_logprob_indices:
                scored = self._indices(plan.sample_logprob_indices)
                logprobs = logits[scored].float().log_softmax(1)
            if shaper and rows:
                logits = logits.float()  # in bfloat16, 20 - 0.05 is 20
                shaper.shape(logits, rows)
            self._kernels.sample(logits, step.draws, step.drawn)
            if shaper and rows:
                shaper.follow(step.drawn, rows)
            if plan.sample_logprob_indices:
                scores = _scores(logprobs, step.drawn[scored], plan)
        return scores

    def warm_up(self, step: StepTensors, hidden: Tensor) -> None:
        """Compiles the kernels for any draw, given a step of one token."""
        self._logits(hidden.repeat(SCORED_AT_ONCE, 1))  # int8 has another kernel for many rows
        if (logits := self._logits(hidden)) is None:
            return
        self._kernels.sample(logits, step.draws, step.drawn)
        if self._shaper:
            logits = logits.float()
            allowed = logits.new_zeros(1, -(-logits.shape[1] // 8), dtype=torch.uint8)
            self._kernels.mask(logits, self._indices([0]), allowed)
            self._kernels.sample(logits, step.draws, step.drawn)


def _scores(logprobs: Tensor, token_ids: Tensor, plan: Plan) -> list[Tensor]:
    width = logprobs.shape[1]
    own = logprobs.gather(1, token_ids.long().clamp(0, width - 1)[:, None])
    top = logprobs.topk(min(plan.num_top_logprobs, width))
    return [own, top.indices, top.values]
