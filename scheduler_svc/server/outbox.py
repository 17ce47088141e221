"""The queue of responses for one router."""

from collections.abc import Iterator
from queue import SimpleQueue

from nanoserve.protos.scheduler_pb2 import LinkResponse

# Merging stops at this many updates, so that reading one message does not hold up the router.
_MAX_MERGED_UPDATES = 2048


class Outbox:
    """Carries responses from the step loop to a router's gRPC thread, without blocking the loop."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[LinkResponse | None] = SimpleQueue()

    def put(self, response: LinkResponse | None) -> None:
        """Queues a response. None ends the router's call, once all before it has been sent."""
        self._queue.put(response)

    def messages(self) -> Iterator[LinkResponse]:
        """Yields the messages to send. Responses that queue up meanwhile are merged into one."""
        while True:
            first = self._queue.get()
            if first is None:
                return
            responses = [first]
            num_updates = len(first.updates)
            while num_updates < _MAX_MERGED_UPDATES and not self._queue.empty():
                response = self._queue.get()
                if response is None:
                    yield _merged(responses)
                    return
                responses.append(response)
                num_updates += len(response.updates)
            yield _merged(responses)


def _merged(responses: list[LinkResponse]) -> LinkResponse:
    if len(responses) == 1:
        return responses[0]
    # The merge needs a new message, because a response may be in other outboxes too.
    merged = LinkResponse()
    for response in responses:
        if response.HasField("load"):
            # MergeFrom would keep the old load's numbers wherever the new ones are 0.
            merged.ClearField("load")
        merged.MergeFrom(response)
    return merged
