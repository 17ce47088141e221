"""Runs one rank's layers for a plan: by replaying a captured step where it can, or else eagerly."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.interface import Batch, BatchShape
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device import devices
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.step_inputs import StepInputs, StepTensors

_EAGER_WARM_UP_TOKENS = 32  # enough to reach the kernels that prompts use


class Forward:
    """For one cache and one epoch, because a captured step holds the cache's addresses."""

    def __init__(self, loaded: LoadedModel, inputs: StepInputs, may_replay: bool) -> None:
        self._model = loaded.model
        self._kernels = loaded.kernels
        self._group = loaded.parts.group
        self._inputs = inputs
        self._takes_adapters = loaded.adapters is not None
        self._may_replay = may_replay and loaded.uses_kernels_alone
        has_own_threads = isinstance(self._kernels, CpuKernels) and not loaded.uses_kernels_alone
        self._around_model = devices.one_torch_thread if has_own_threads else nullcontext
        # By the padded shape, and by whether the step applies adapters.
        self._replays: dict[tuple[BatchShape, bool], Callable[[], Tensor]] = {}
        rows = 0 if self._group.is_first_stage else inputs.largest.tokens
        self._received = torch.zeros(rows, loaded.config.hidden_size, device=self._kernels.device)

    def __call__(self, plan: Plan) -> tuple[StepTensors, Tensor]:
        """On the last stage, the tensor is the final hidden states of the plan's tokens."""
        num_tokens = len(plan.token_ids)
        padded = self._replay_shape(BatchShape(len(plan.slots), num_tokens))
        step = self._inputs.load(plan, padded)
        batch = self._own_batch(step.batch, step.batch.has_adapters and self._takes_adapters)
        # Capturing runs the step, which updates the residual in place, so it precedes receiving.
        replay = self._replay(batch, padded) if padded else None
        if batch.residual is not None:
            self._group.receive_from_previous_stage(batch.residual[:num_tokens])
        with self._around_model():
            hidden = replay() if replay else self._model(batch)
        if len(hidden) > num_tokens:
            hidden = hidden[:num_tokens]
        self._group.send_to_next_stage(hidden)
        return step, hidden

    def warm_up(self, check_epoch: Callable[[], object]) -> None:
        """Compiles the kernels, and captures every shape. A stage's ranks call it together.

        That can take minutes, so `check_epoch` is called between shapes, and may raise.
        """
        for shape, has_adapters in self.captured_kinds():
            check_epoch()
            self._replay(self._filler_batch(shape, has_adapters), shape)
        if not self._may_replay:
            self.run_fillers(BatchShape(1, min(_EAGER_WARM_UP_TOKENS, self._inputs.largest.tokens)))
            self.run_fillers(BatchShape(1, 1))

    def run_fillers(self, shape: BatchShape) -> Tensor:
        """Runs a step of only padding eagerly, and sends nothing to the next stage."""
        return self._model(self._filler_batch(shape, self._takes_adapters))

    def captured_kinds(self) -> list[tuple[BatchShape, bool]]:
        """What `warm_up` captures. The largest come first, so that the rest fit in their memory."""
        largest = self._inputs.largest
        decoding = [BatchShape(size, size) for size in range(1, largest.sequences + 1)]
        mixed = [BatchShape(1, tokens) for tokens in range(2, largest.tokens + 1)]
        shapes = set(filter(None, map(self._replay_shape, decoding + mixed)))
        ordered = sorted(shapes, key=lambda shape: (-shape.tokens, shape.sequences))
        adapter_cases = (True, False) if self._takes_adapters else (False,)
        return [(shape, has_adapters) for shape in ordered for has_adapters in adapter_cases]

    def _replay_shape(self, shape: BatchShape) -> BatchShape | None:
        return self._kernels.replay_shape(shape, self._inputs.largest) if self._may_replay else None

    def _filler_batch(self, shape: BatchShape, has_adapters: bool) -> Batch:
        step = self._inputs.load(self._inputs.filler_plan([1]), shape)
        return self._own_batch(step.batch, has_adapters)

    def _own_batch(self, batch: Batch, has_adapters: bool) -> Batch:
        """The batch as this model and stage take it. A draft model has no adapters."""
        if self._group.is_first_stage and has_adapters == batch.has_adapters:
            return batch
        residual = None if self._group.is_first_stage else self._received[: len(batch.positions)]
        return replace(batch, has_adapters=has_adapters, residual=residual)

    def _replay(self, batch: Batch, shape: BatchShape) -> Callable[[], Tensor]:
        kind = shape, batch.has_adapters
        if kind not in self._replays:
            model = self._model
            self._replays[kind] = self._kernels.capture(lambda: model(replace(batch, memo={})))
        return self._replays[kind]
