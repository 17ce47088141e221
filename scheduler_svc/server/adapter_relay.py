"""Passes a worker's query for an adapter's old content to the routers, which have copies of it."""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue

from nanoserve.common.cluster.awake_time import awake_time
from nanoserve.protos.scheduler_pb2 import LinkResponse
from nanoserve.protos.worker_pb2 import AdapterPiece, AdapterQuery
from nanoserve.scheduler_svc.server.outbox import Outbox

_POLL_SECONDS = 0.05


class AdapterRelay:
    """Asks for one piece at a time, and keeps nothing.

    The step loop's thread waits for each piece. That delays nobody, because the worker is waiting
    for it in the middle of a step.
    """

    def __init__(self, routers: Container[Outbox], drop_router: Callable[[Outbox], None]) -> None:
        """`routers` is a live view of those that are linked."""
        self._routers = routers
        self._drop_router = drop_router
        self._answers: SimpleQueue[tuple[Outbox, AdapterPiece]] = SimpleQueue()

    def on_piece(self, router: Outbox, piece: AdapterPiece) -> None:
        """Takes a router's answer, on one of gRPC's threads."""
        self._answers.put((router, piece))

    def ask(self, owners: Iterable[Outbox], query: AdapterQuery, seconds: float) -> AdapterPiece:
        """Asks each of `owners` until one has the piece. It is empty if none does."""
        for router in owners:
            piece = self._ask_router(router, query, seconds)
            if piece is not None and piece.data:
                return piece
        return AdapterPiece(query=query)

    def _ask_router(
        self, router: Outbox, query: AdapterQuery, seconds: float
    ) -> AdapterPiece | None:
        router.put(LinkResponse(adapter_queries=[query]))
        deadline = awake_time() + seconds
        while router in self._routers:
            with suppress(Empty):
                sender, piece = self._answers.get(timeout=_POLL_SECONDS)
                if sender is router and piece.query == query:
                    return piece
            if awake_time() > deadline:
                # Its requests then do not fail, and it submits them again once it has caught up.
                self._drop_router(router)
        return None
