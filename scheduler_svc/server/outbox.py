"""What waits to go to one router. A router is known by its outbox."""

from collections.abc import Iterator
from queue import SimpleQueue

from nanoserve.protos.scheduler_pb2 import LinkResponse

_MAX_MERGED_STEPS = 16  # so that reading one message does not hold up the router's other work


class Outbox:
    def __init__(self) -> None:
        self._queue: SimpleQueue[LinkResponse | None] = SimpleQueue()

    def put(self, response: LinkResponse | None) -> None:
        """None ends the call."""
        self._queue.put(response)

    def messages(self) -> Iterator[LinkResponse]:
        """What queues up while the router is busy goes out as one."""
        while first := self._queue.get():
            responses = [first]
            for _ in range(min(self._queue.qsize(), _MAX_MERGED_STEPS - 1)):
                if (response := self._queue.get()) is None:
                    yield _merged(responses)
                    return
                responses.append(response)
            yield _merged(responses) if len(responses) > 1 else first


def _merged(responses: list[LinkResponse]) -> LinkResponse:
    merged = LinkResponse()  # a response may be in other outboxes too
    for response in responses:
        if response.HasField("load"):
            merged.ClearField("load")  # a merge would keep the old numbers where the new are 0
        merged.MergeFrom(response)
    return merged
