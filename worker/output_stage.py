"""The last part of a step. A model that generates has a Sampler, and one that pools a Pooler."""

from typing import Protocol

from torch import Tensor

from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker.device.transfers import StepOutput
from nanoserve.worker.device.usage import Stopwatch
from nanoserve.worker.step_inputs import StepTensors


class OutputStage(Protocol):
    """Turns a step's hidden states into its output. Every rank of the last stage calls it."""

    def __call__(
        self, plan: Plan, step_tensors: StepTensors, hidden: Tensor, stopwatch: Stopwatch | None
    ) -> StepOutput:
        """It marks the stopwatch once, where the model's own work ends."""

    def compile_kernels(self, step_tensors: StepTensors, hidden: Tensor) -> None:
        """Runs every kernel that it may use, given a dummy step of one token."""

    def allocate_most(self, hidden: Tensor, max_drafts: int) -> None:
        """Allocates as much as it ever will. `hidden` has the most sequences, with a row each."""
