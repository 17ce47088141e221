"""Runs one rank's layers for a plan, by replaying a captured step or else eagerly.

A captured step is a CUDA graph on a GPU, and a recording of kernel calls on a CPU. `can_replay`
decides whether a model's steps may be captured, and the kernels choose the shapes worth capturing.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nanoserve.common.config.settings import Settings
from nanoserve.kernels.batch import Batch, BatchShape
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device.backends import one_torch_thread
from nanoserve.worker.distributed.rank_group import Collectives
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.decoder import Decoder
from nanoserve.worker.step_inputs import StepInputs, StepTensors


def can_replay(
    loaded: LoadedModel, settings: Settings, can_capture_all_reduce: bool = True
) -> bool:
    """Decides whether a model's steps may be captured and replayed.

    Only connected ranks know whether their all-reduce can be captured. gloo's cannot.
    """
    return not settings.enforce_eager and _uses_only_kernels(loaded) and can_capture_all_reduce


def expects_to_replay(loaded: LoadedModel, settings: Settings, collectives: Collectives) -> bool:
    """Predicts `can_replay` before the ranks have connected."""
    has_all_reduce = loaded.parts.group.tp_size > 1
    uses_nccl = collectives.own_gpu is not None
    # Ranks on CPUs are expected to find that they are on one host, and so can share memory.
    uses_shared_memory = collectives.cpu_kernels is not None
    return can_replay(loaded, settings, not has_all_reduce or uses_nccl or uses_shared_memory)


def _uses_only_kernels(loaded: LoadedModel) -> bool:
    """A plug-in computes with torch between the kernels, which cannot be captured."""
    return loaded.config.is_built_in


class Forward:
    """The forward pass of one model on one rank.

    A captured step holds the KV cache's addresses, so each new cache needs a new Forward.
    """

    def __init__(self, loaded: LoadedModel, inputs: StepInputs, can_replay: bool) -> None:
        self.loaded = loaded
        self.inputs = inputs
        self.can_replay = can_replay
        self.supports_adapters = loaded.adapters is not None
        self._model = loaded.model
        self._kernels = loaded.kernels
        self._group = loaded.parts.group
        has_kernel_threads = isinstance(self._kernels, CpuKernels)
        self._limits_torch_threads = has_kernel_threads and not _uses_only_kernels(loaded)
        # The key is the padded shape, and whether the step applies adapters.
        self._replays: dict[tuple[BatchShape, bool], Callable[[], Tensor]] = {}
        # A later pipeline stage receives the residual stream here: [tokens, hidden size].
        num_rows = 0 if self._group.is_first_stage else inputs.largest_shape.tokens
        hidden_size = loaded.config.hidden_size
        self._residual = torch.zeros(num_rows, hidden_size, device=self._kernels.device)
        self._embedding_lora = loaded.adapters.embedding if loaded.adapters else None
        if self._embedding_lora:
            self._lora_columns = self._embedding_lora.new_columns(inputs.largest_shape.tokens)

    def __call__(self, plan: Plan) -> tuple[StepTensors, Tensor]:
        """Returns the plan's tensors, and this stage's hidden states: [tokens, hidden size].

        It may return only the states that are sampled from. `sample_rows` is then None.
        """
        num_tokens = len(plan.token_ids)
        padded_shape = self.replay_shape(BatchShape(len(plan.slots), num_tokens))
        step_tensors = self.inputs.load(plan, padded_shape)
        # A draft model gets the target's plans, but has none of its adapters.
        has_adapters = step_tensors.batch.has_adapters and self.supports_adapters
        batch = self._stage_batch(step_tensors.batch, has_adapters)

        # Capturing may run the step, which overwrites the residual, so it comes before receiving.
        replay = self._get_or_capture(batch, padded_shape) if padded_shape else None
        if batch.residual is not None:
            self._group.receive_from_previous_stage(batch.residual[:num_tokens])
        if replay:
            hidden = replay()
        elif step := self._step_for_sampled_rows(plan, step_tensors, batch):
            hidden = self._run_eagerly(step)
            step_tensors = replace(step_tensors, sample_rows=None)
        else:
            hidden = self._run_eagerly(partial(self._model, batch))
        if padded_shape and padded_shape.tokens > num_tokens:
            hidden = hidden[:num_tokens]
        self._group.send_to_next_stage(hidden)
        return step_tensors, hidden

    def replay_shape(self, shape: BatchShape) -> BatchShape | None:
        """Returns the shape that a step is padded to for replay, or None if it runs eagerly."""
        if not self.can_replay:
            return None
        return self._kernels.replay_shape(shape, self.inputs.largest_shape)

    def capture(self, shape: BatchShape, has_adapters: bool) -> None:
        """Captures a shape ahead of the first step that needs it."""
        self._get_or_capture(self._dummy_batch(shape, has_adapters), shape)

    def run_dummy(self, shape: BatchShape) -> Tensor:
        """Runs a batch of padding eagerly, and exchanges nothing with other pipeline stages."""
        return self._model(self._dummy_batch(shape, self.supports_adapters))

    def _step_for_sampled_rows(
        self, plan: Plan, step_tensors: StepTensors, batch: Batch
    ) -> Callable[[], Tensor] | None:
        """Returns a shorter step, if nothing but the sampler's rows of its result would be read."""
        model = self._model
        rows = step_tensors.sample_rows
        if rows is None or not isinstance(model, Decoder) or batch.has_adapters:
            return None
        if plan.prompt_logprob_rows or step_tensors.pooled_spans or not self._group.is_last_stage:
            return None
        return partial(model.hidden_states_of, rows, batch)

    def _run_eagerly(self, step: Callable[[], Tensor]) -> Tensor:
        if self.can_replay:
            return self._kernels.run_once(step)
        if self._limits_torch_threads:
            with one_torch_thread():
                return step()
        return step()

    def _get_or_capture(self, batch: Batch, shape: BatchShape) -> Callable[[], Tensor]:
        key = shape, batch.has_adapters
        if key not in self._replays:
            # The closure must not hold `self`, or a cycle would delay freeing the weights.
            model = self._model
            self._replays[key] = self._kernels.capture(
                lambda: model(replace(batch, attention_metadata={}))
            )
        return self._replays[key]

    def _dummy_batch(self, shape: BatchShape, has_adapters: bool) -> Batch:
        step_tensors = self.inputs.load(self.inputs.dummy_plan([1]), shape)
        return self._stage_batch(step_tensors.batch, has_adapters)

    def _stage_batch(self, batch: Batch, has_adapters: bool) -> Batch:
        """Sets a batch's `has_adapters`, and gives it the buffers that this stage reads."""
        if has_adapters and self._embedding_lora:
            lora_columns = self._embedding_lora.look_up(batch, self._lora_columns)
            batch = replace(batch, lora_columns=lora_columns)
        if not self._group.is_first_stage:
            residual = self._residual[: len(batch.positions)]
            return replace(batch, has_adapters=has_adapters, residual=residual)
        if has_adapters != batch.has_adapters:
            return replace(batch, has_adapters=has_adapters)
        return batch
