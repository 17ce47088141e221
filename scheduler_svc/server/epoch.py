"""The life of one group of workers, as the routers see it.

Nothing outlives an epoch. When it ends so do the routers' links, and they submit again what they
hold: recovery from a lost worker is the same as from a lost scheduler.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import cast

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.protos.admin_pb2 import Load
from nanoserve.protos.scheduler_pb2 import LinkRequest, LinkResponse
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.scheduler import Updates
from nanoserve.scheduler_svc.server.outbox import Outbox
from nanoserve.scheduler_svc.server.worker_group import WorkerGroup, WorkersLostError

_IDLE_CHECK_SECONDS = 0.5
_LOAD_REPORT_SECONDS = 0.1


class Epoch:
    """`run` owns the engine. gRPC's threads call the other methods, which queue work for it."""

    def __init__(self, workers: WorkerGroup, engine: Engine, replica: str) -> None:
        self._workers, self._engine, self._replica = workers, engine, replica
        self.text_assets = {workers.capabilities.text_assets_digest: workers.text_assets}
        self._inbox: SimpleQueue[Callable[[], Updates | None]] = SimpleQueue()
        self._lock = threading.Lock()  # so that no router joins unseen as the epoch ends
        self._routers: set[Outbox] = set()
        self._is_draining = self._is_over = False
        self._reported = self._load()

    def join(self, router: Outbox) -> bool:
        with self._lock:
            if self._is_draining or self._is_over:
                return False
            self._routers.add(router)
            router.put(LinkResponse(capabilities=self._workers.capabilities, load=self._reported))
            return True

    def post(self, router: Outbox, request: LinkRequest) -> None:
        self._inbox.put(partial(self._apply, router, request))

    def leave(self, router: Outbox) -> None:
        with self._lock:
            self._routers.discard(router)
        self._inbox.put(partial(self._engine.scheduler.cancel_all, router))
        router.put(None)

    def run(self, heartbeat: Heartbeat, on_drain: Callable[[], None]) -> None:
        """Returns after draining, and raises if the workers are lost."""
        engine = self._engine
        threading.Thread(target=self._report_load, daemon=True).start()
        try:
            while engine.has_work or not self._is_draining:
                heartbeat.tick()
                news = self._take_requests() + engine.scheduler.expire(time.monotonic())
                _deliver(news)  # a refusal does not wait for the step
                _deliver(engine.step())
                if (heartbeat.is_draining or self._workers.is_leaving) and not self._is_draining:
                    self._is_draining = True
                    on_drain()
                    self._tell_routers(LinkResponse(is_draining=True))
        except WorkersLostError:
            _deliver(engine.blame())
            for owner, sequence_id in list(engine.scheduler.sequences):  # which ends their traces
                engine.scheduler.cancel(owner, sequence_id)
            raise
        finally:
            self._is_over = True
            self._tell_routers(None)

    def _report_load(self) -> None:
        while not self._is_over:
            if (load := self._load()) != self._reported:
                self._reported = load
                self._tell_routers(LinkResponse(load=load))
            time.sleep(_LOAD_REPORT_SECONDS)

    def _load(self) -> Load:
        scheduler = self._engine.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.limits.num_blocks,
            free_blocks=len(scheduler.blocks.free),
            replica=self._replica,
            ranks=filter(None, self._workers.usage),
        )

    def _tell_routers(self, response: LinkResponse | None) -> None:
        with self._lock:
            for router in self._routers:
                router.put(response)

    def _take_requests(self) -> Updates:
        tasks = []
        if not self._engine.has_work:
            with suppress(Empty):
                tasks.append(self._inbox.get(timeout=_IDLE_CHECK_SECONDS))
            self._workers.check()
        tasks += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [each for task in tasks for each in task() or ()]

    def _apply(self, router: Outbox, request: LinkRequest) -> Updates:
        scheduler, news = self._engine.scheduler, []
        for submission in request.submissions:
            news += scheduler.add(router, submission, time.monotonic())
        for sequence_id in request.cancellations:
            scheduler.cancel(router, sequence_id)
        return news


def _deliver(news: Updates) -> None:
    responses: defaultdict[Hashable, LinkResponse] = defaultdict(LinkResponse)
    for router, update in news:
        responses[router].updates.append(update)
    for router, response in responses.items():
        cast(Outbox, router).put(response)
