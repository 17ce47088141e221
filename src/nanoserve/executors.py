"""Starts what runs an LLMEngine's plans: a model in this process, or one worker for each rank."""

from collections import deque
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from nanoserve.blocking_call import defer_ctrl_c
from nanoserve.common.config.settings import Settings
from nanoserve.local_cluster import local_workers
from nanoserve.protos.worker_pb2 import Plan, StepResult
from nanoserve.router.text.adapter_copies import AdapterCopies
from nanoserve.scheduler_svc.engine import Executor

if TYPE_CHECKING:
    from nanoserve.worker.device.transfers import PendingResult
    from nanoserve.worker.model_runner import ModelRunner

# While the engine waits for its workers, each check that they are alive blocks this long at most.
_WATCH_SECONDS = 0.01


class LocalExecutor:
    """Runs plans on a ModelRunner in this process, on the thread that collects their results."""

    def __init__(self, runner: "ModelRunner") -> None:
        self._runner = runner
        self.capabilities = runner.capabilities
        # A GPU keeps computing while the scheduler plans the next step.
        self.max_in_flight = 2 if runner.device.type == "cuda" else 1
        self._plans: deque[Plan] = deque()
        self._launched: deque[PendingResult] = deque()

    def submit(self, plan: Plan) -> None:
        self._plans.append(plan)

    def collect(self) -> StepResult:
        """Launches the submitted plans, and returns the result of the oldest."""
        # An entry leaves its queue only after it has been handled, so that Ctrl-C loses no step.
        while self._plans:
            plan = self._plans[0]
            # A step that drafts from its grammars advances them, and so cannot be launched twice.
            with defer_ctrl_c() if plan.wants_grammar_drafts else nullcontext():
                self._launched.append(self._runner.launch(plan))
                self._plans.popleft()
        result = self._launched[0].wait()
        self._launched.popleft()
        return result


def start_executor(
    settings: Settings, adapter_copies: AdapterCopies, cleanup: ExitStack
) -> tuple[Executor, bytes]:
    """Returns the executor and the model's serialized TextAssets. `cleanup` stops the executor."""
    # Each case imports only what it needs: torch for one rank, and ZeroMQ for several.
    if settings.num_ranks == 1:
        from nanoserve.worker.distributed.rank_group import RankGroup
        from nanoserve.worker.model_runner import ModelRunner

        runner = ModelRunner(settings, RankGroup())
        runner.start(runner.capabilities.num_blocks, read_adapter_piece=adapter_copies.read_piece)
        cleanup.callback(runner.close)
        return LocalExecutor(runner), runner.text_assets

    from nanoserve.scheduler_svc.server.worker_group import WorkerGroup

    supervisor, settings = cleanup.enter_context(local_workers(settings))
    watch_workers = partial(supervisor.watch, _WATCH_SECONDS)
    workers = cleanup.enter_context(closing(WorkerGroup(settings, watch_workers)))
    # The workers end before their socket closes, or they would log that they lost the scheduler.
    cleanup.callback(supervisor.kill_children)
    workers.read_adapter_piece = lambda query, _: adapter_copies.read_piece(query)
    workers.form()
    return workers, workers.text_assets
