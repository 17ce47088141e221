"""An epoch: the engine that serves the routers for as long as one group of workers lives.

Nothing outlives an epoch. When it ends, so do the routers' links, and the routers submit their
requests again. Recovery from a lost worker is thus the same as from a lost scheduler.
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
from nanoserve.protos.scheduler_pb2 import LinkRequest, LinkResponse, Update
from nanoserve.protos.worker_pb2 import AdapterPiece, AdapterQuery
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.scheduler import Updates
from nanoserve.scheduler_svc.server.adapter_relay import AdapterRelay
from nanoserve.scheduler_svc.server.outbox import Outbox
from nanoserve.scheduler_svc.server.worker_group import WorkerGroup, WorkersLostError

_IDLE_CHECK_SECONDS = 0.5
_LOAD_REPORT_SECONDS = 0.1


class Epoch:
    """Runs the step loop for one group of workers, and connects it to the routers.

    Only the thread in `run` changes the engine. gRPC's threads call `join`, `post` and `leave`,
    which queue tasks for that thread. A router is identified by its Outbox.
    """

    def __init__(self, workers: WorkerGroup, engine: Engine, replica: str) -> None:
        self._workers = workers
        self._engine = engine
        self._replica = replica
        # The workers' text assets, by their digest.
        self.text_assets = {workers.capabilities.text_assets_digest: workers.text_assets}
        self._tasks: SimpleQueue[Callable[[], Updates]] = SimpleQueue()
        # The lock keeps a router from joining unnoticed while the others are told of the end.
        self._lock = threading.Lock()
        self._routers: set[Outbox] = set()
        self._adapter_relay = AdapterRelay(self._routers, self.leave)
        self._is_draining = False
        self._is_over = False
        self._reported_load = self._current_load()

    def join(self, router: Outbox) -> bool:
        """Adds a router and sends it the capabilities. Returns False if the epoch is ending."""
        with self._lock:
            if self._is_draining or self._is_over:
                return False
            self._routers.add(router)
            capabilities = self._workers.capabilities
            router.put(LinkResponse(capabilities=capabilities, load=self._reported_load))
            return True

    def post(self, router: Outbox, request: LinkRequest) -> None:
        """Queues a router's submissions and cancellations, to be applied before the next step."""
        if request.adapter_pieces:
            # The step in flight waits for these. A task would hold their memory until it ends.
            for piece in request.adapter_pieces:
                self._adapter_relay.on_piece(router, piece)
            request = _without_adapter_pieces(request)
        self._tasks.put(partial(self._apply_request, router, request))

    def leave(self, router: Outbox) -> None:
        """Ends a router's link, and cancels its sequences."""
        with self._lock:
            self._routers.discard(router)
        self._tasks.put(partial(self._cancel_all, router))
        router.put(None)

    def run(self, heartbeat: Heartbeat, on_drain: Callable[[], None]) -> None:
        """Runs steps until the scheduler has drained. Raises if the workers are lost."""
        engine = self._engine
        self._workers.read_adapter_piece = self._read_adapter_piece
        self._workers.during_step = self._take_in_requests
        threading.Thread(target=self._report_load, daemon=True).start()
        try:
            while engine.has_work or not self._is_draining:
                heartbeat.tick()
                self._take_in_requests()
                _deliver(engine.step())

                should_drain = heartbeat.is_draining or self._workers.is_leaving
                if should_drain and not self._is_draining:
                    self._is_draining = True
                    on_drain()
                    self._send_to_all(LinkResponse(is_draining=True))
        except WorkersLostError:
            _deliver(engine.fail_steps_in_flight())
            # The other sequences are cancelled so that their traces are recorded.
            for owner, sequence_id in list(engine.scheduler.sequences):
                engine.scheduler.cancel(owner, sequence_id)
            raise
        finally:
            self._is_over = True
            # The group outlives this epoch.
            del self._workers.read_adapter_piece
            self._workers.during_step = None
            self._send_to_all(None)

    def _take_in_requests(self) -> None:
        """This also runs during a slow step, so that no refusal or timeout waits for its end."""
        refusals = self._run_tasks()
        refusals += self._engine.scheduler.expire(time.monotonic())
        _deliver(refusals)

    def _run_tasks(self) -> Updates:
        """Runs the queued tasks. An idle engine first waits a while for one to come."""
        tasks = []
        if not self._engine.has_work:
            with suppress(Empty):
                tasks.append(self._tasks.get(timeout=_IDLE_CHECK_SECONDS))
            self._workers.check_connections()
        for _ in range(self._tasks.qsize()):
            tasks.append(self._tasks.get())

        updates: Updates = []
        for task in tasks:
            updates += task()
        return updates

    def _apply_request(self, router: Outbox, request: LinkRequest) -> Updates:
        scheduler = self._engine.scheduler
        updates: Updates = []
        processing_by_id = {each.id: each for each in request.logits_processing}
        for submission in request.submissions:
            processing = processing_by_id.get(submission.logits_processing_id)
            updates += scheduler.add(router, submission, time.monotonic(), processing)
        for sequence_id in request.cancellations:
            scheduler.cancel(router, sequence_id)
        return updates

    def _cancel_all(self, router: Outbox) -> Updates:
        self._engine.scheduler.cancel_all(router)
        return []

    def _read_adapter_piece(self, query: AdapterQuery, seconds: float) -> AdapterPiece:
        owners = {
            cast(Outbox, sequence.owner): None
            for sequence in self._engine.scheduler.sequences.values()
            if sequence.variant.adapter_digest == query.digest
        }
        return self._adapter_relay.ask(owners, query, seconds)

    def _report_load(self) -> None:
        """Tells the routers whenever the load has changed. This runs on a thread of its own."""
        while not self._is_over:
            load = self._current_load()
            if load != self._reported_load:
                self._reported_load = load
                self._send_to_all(LinkResponse(load=load))
            time.sleep(_LOAD_REPORT_SECONDS)

    def _current_load(self) -> Load:
        scheduler = self._engine.scheduler
        return Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(scheduler.grammar_waits),
            total_blocks=scheduler.limits.num_blocks,
            free_blocks=scheduler.blocks.pool.num_free_blocks,
            replica=self._replica,
            ranks=[usage for usage in self._workers.usage if usage is not None],
        )

    def _send_to_all(self, response: LinkResponse | None) -> None:
        with self._lock:
            for router in self._routers:
                router.put(response)


def _without_adapter_pieces(request: LinkRequest) -> LinkRequest:
    # Clearing a field frees no memory, so the rest goes into a new message.
    rest = {field.name: value for field, value in request.ListFields()}
    del rest["adapter_pieces"]
    return LinkRequest(**rest)


def _deliver(updates: Updates) -> None:
    """Sends each router one message with all its updates."""
    by_router: defaultdict[Hashable, list[Update]] = defaultdict(list)
    for router, update in updates:
        by_router[router].append(update)
    for router, own_updates in by_router.items():
        response = LinkResponse()
        response.updates.extend(own_updates)
        cast(Outbox, router).put(response)
