"""Where an in-process engine's plans run: in this process for one rank, else in workers."""

from collections import deque
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING

from nanoserve.common.config.settings import Settings
from nanoserve.local_cluster import local_workers
from nanoserve.protos.worker_pb2 import Plan, StepResult
from nanoserve.scheduler_svc.engine import Executor

if TYPE_CHECKING:
    from nanoserve.worker.device.transfers import PendingResult
    from nanoserve.worker.model_runner import ModelRunner


class LocalExecutor:
    def __init__(self, runner: "ModelRunner") -> None:
        self._runner = runner
        self.capabilities = runner.capabilities
        # A GPU works on while the scheduler plans the next step.
        self.max_in_flight = 2 if runner.device.type == "cuda" else 1
        self._plans: deque[Plan] = deque()
        self._launched: deque[PendingResult] = deque()

    def submit(self, plan: Plan) -> None:
        self._plans.append(plan)

    def collect(self) -> StepResult:
        """Each entry leaves its queue only when it is done with, so Ctrl-C loses no step."""
        while self._plans:
            self._launched.append(self._runner.launch(self._plans[0]))
            self._plans.popleft()
        result = self._launched[0].wait()
        self._launched.popleft()
        return result


def start_executor(settings: Settings, cleanup: ExitStack) -> tuple[Executor, bytes]:
    """Also returns the model's serialized TextAssets.

    Each case imports only what it needs: torch for one rank, ZeroMQ for several.
    """
    if settings.num_ranks == 1:
        from nanoserve.worker.distributed.rank_group import RankGroup
        from nanoserve.worker.model_runner import ModelRunner

        runner = ModelRunner(settings, RankGroup())
        runner.start(runner.capabilities.num_blocks)
        cleanup.callback(runner.close)
        return LocalExecutor(runner), runner.text_assets

    from nanoserve.scheduler_svc.server.worker_group import WorkerGroup

    supervisor, settings = cleanup.enter_context(local_workers(settings))
    workers = cleanup.enter_context(closing(WorkerGroup(settings, partial(supervisor.watch, 0.01))))
    workers.form()
    return workers, workers.text_assets
