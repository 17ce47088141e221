"""Computes a step's logits, samples its tokens, and computes the logprobs that its plan asks for.

Every rank of the last stage calls these methods, because each computes a shard of the logits. Only
the first of those ranks gathers the shards, so the others get None in place of the logits.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nanoserve.kernels.batch import Batch
from nanoserve.kernels.interface import WARMUP_ROW_COUNTS
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.device.transfers import LogprobTensors, StepOutput, to_device
from nanoserve.worker.device.usage import Stopwatch
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.sampling.logits_processor import LogitsProcessor
from nanoserve.worker.step_inputs import StepTensors

# Prompt logprobs are computed this many rows at a time. A whole step's logits would take gigabytes.
PROMPT_LOGPROB_ROWS = 64
# An upper bound for one logit: itself, its float32 copy, and what processing and logprobs allocate.
SCRATCH_BYTES_PER_LOGIT = 24


class Sampler:
    """Samples from one model's hidden states. A draft model's sampler has no logits processor."""

    def __init__(self, loaded: LoadedModel, processor: LogitsProcessor | None = None) -> None:
        self._kernels = loaded.kernels
        self._lm_head = loaded.model.vocabulary.logits
        self._lm_head_takes_adapters = bool(loaded.adapters and loaded.adapters.lm_head)
        self._vocab_size = loaded.config.vocab_size
        self._processor = processor
        self._logprob_buffer: Tensor | None = None

    def __call__(
        self, plan: Plan, step_tensors: StepTensors, hidden: Tensor, stopwatch: Stopwatch | None
    ) -> StepOutput:
        prompt_logprobs = self.compute_prompt_logprobs(plan, step_tensors.batch, hidden)
        logits = self.compute_logits(step_tensors, hidden)
        if stopwatch:
            stopwatch.mark()
        sample_logprobs = self.sample(plan, step_tensors, logits)
        return StepOutput(step_tensors.sampled_token_ids, prompt_logprobs, sample_logprobs)

    def compute_logits(self, step_tensors: StepTensors, hidden: Tensor) -> Tensor | None:
        """Returns [samples, vocabulary], or None if the step has no samples."""
        if step_tensors.sampled_token_ids.numel() == 0:
            return None
        return self._logits_of_rows(step_tensors.batch, hidden, step_tensors.sample_rows)

    def sample(
        self, plan: Plan, step_tensors: StepTensors, logits: Tensor | None
    ) -> LogprobTensors | None:
        """Writes `step_tensors.sampled_token_ids`, and returns the requested logprobs."""
        processor = self._processor
        # The processor must see every admission, even in a step that has no samples.
        rows = processor.prepare(plan) if processor else []
        if logits is None:
            return None
        if not rows and not plan.sample_logprob_indices:
            self._kernels.sample(logits, step_tensors.sampling, step_tensors.sampled_token_ids)
            return None

        with one_torch_thread():
            # Logprobs are the model's own, so they are taken before the logits are changed.
            if plan.sample_logprob_indices:
                indices = self._to_device(plan.sample_logprob_indices)
                all_logprobs = _to_logprobs(self._copy_rows(logits, indices))

            if processor and rows:
                logits = logits.float()  # bfloat16 would lose a small penalty: 20 - 0.05 is 20.
                processor.apply(logits, rows)
                self._kernels.sample(logits, step_tensors.sampling, step_tensors.sampled_token_ids)
                processor.record_sampled(step_tensors.sampled_token_ids, logits, rows)
            else:
                self._kernels.sample(logits, step_tensors.sampling, step_tensors.sampled_token_ids)

            if not plan.sample_logprob_indices:
                return None
            token_ids = step_tensors.sampled_token_ids[indices]
            return _gather_logprobs(all_logprobs, token_ids, plan.num_top_logprobs)

    def compute_prompt_logprobs(
        self, plan: Plan, batch: Batch, hidden: Tensor
    ) -> LogprobTensors | None:
        parts = []
        for start in range(0, len(plan.prompt_logprob_rows), PROMPT_LOGPROB_ROWS):
            end = start + PROMPT_LOGPROB_ROWS
            with one_torch_thread():
                rows = self._to_device(plan.prompt_logprob_rows[start:end])
                logits = self._logits_of_rows(batch, hidden, rows)  # [rows, vocabulary]
                if logits is not None:
                    token_ids = self._to_device(plan.prompt_logprob_token_ids[start:end])
                    all_logprobs = _to_logprobs(logits)
                    parts.append(_gather_logprobs(all_logprobs, token_ids, plan.num_top_logprobs))
        if not parts:
            return None
        return LogprobTensors(
            logprobs=torch.cat([part.logprobs for part in parts]),
            top_token_ids=torch.cat([part.top_token_ids for part in parts]),
            top_logprobs=torch.cat([part.top_logprobs for part in parts]),
        )

    def compile_kernels(self, step_tensors: StepTensors, hidden: Tensor) -> None:
        for rows in WARMUP_ROW_COUNTS:
            self._lm_head(hidden.repeat(rows, 1))
        logits = self._lm_head(hidden)
        if logits is None:
            return
        self._kernels.sample(logits, step_tensors.sampling, step_tensors.sampled_token_ids)
        if self._processor:
            logits = logits.float()
            bitmask = logits.new_zeros(1, math.ceil(logits.shape[1] / 8), dtype=torch.uint8)
            self._kernels.apply_token_bitmask(logits, self._to_device([0]), bitmask)
            self._kernels.sample(logits, step_tensors.sampling, step_tensors.sampled_token_ids)

    def allocate_most(self, hidden: Tensor, max_drafts: int) -> None:
        self._lm_head(hidden)
        # This tensor stands for the temporary ones of logits processing and logprobs.
        num_rows = max(len(hidden), PROMPT_LOGPROB_ROWS) + max_drafts
        scratch_shape = num_rows, self._vocab_size, SCRATCH_BYTES_PER_LOGIT
        torch.empty(scratch_shape, dtype=torch.uint8, device=self._kernels.device)

    def _logits_of_rows(self, batch: Batch, hidden: Tensor, rows: Tensor | None) -> Tensor | None:
        """Without `rows`, it takes all of `hidden`, which lacks the batch's padding."""
        selected = hidden if rows is None else hidden[rows]
        if batch.has_adapters and self._lm_head_takes_adapters:
            slots = batch.adapter_slots
            return self._lm_head(selected, slots[: len(hidden)] if rows is None else slots[rows])
        return self._lm_head(selected)  # A plug-in's own `logits` may take nothing more.

    def _copy_rows(self, logits: Tensor, indices: Tensor) -> Tensor:
        """The copy lasts until the next. On a CPU, new memory for each would triple its time."""
        buffer = self._logprob_buffer
        if buffer is None or len(buffer) < len(indices):
            buffer = self._logprob_buffer = logits.new_empty(len(indices), logits.shape[1])
        return torch.index_select(logits, 0, indices, out=buffer[: len(indices)])

    def _to_device(self, indices: Sequence[int]) -> Tensor:
        return to_device(indices, torch.int64, self._kernels.device)


def _to_logprobs(logits: Tensor) -> Tensor:
    """Returns float32 logprobs, which overwrite `logits` if those are float32 too."""
    logits = logits.float()
    return torch.log_softmax(logits, 1, out=logits)


def _gather_logprobs(all_logprobs: Tensor, token_ids: Tensor, num_top: int) -> LogprobTensors:
    """Picks the given and the likeliest tokens' logprobs out of [tokens, vocabulary]."""
    vocab_size = all_logprobs.shape[1]
    # A failed sample has a negative code in place of its token id.
    columns = token_ids.long().clamp(0, vocab_size - 1)[:, None]  # [tokens, 1]
    logprobs = all_logprobs.gather(1, columns)
    top = all_logprobs.topk(min(num_top, vocab_size))
    return LogprobTensors(logprobs, top.indices, top.values)
