"""CUDA graphs: the shapes that steps are padded to, and the capture and replay of a step."""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

from nanoserve.kernels.batch import BatchShape

_TORCH_STREAM_POOL_SIZE = 32


def graph_shape(shape: BatchShape, largest: BatchShape) -> BatchShape:
    """Returns the bucket that a step is padded to. Each bucket has one graph.

    Decode steps have buckets of their own, whose graphs leave out the prefill attention kernels.
    """
    if shape.is_decoding:
        spacing = 8 if shape.tokens <= 256 else 32
        size = min(_round_up_to_bucket(shape.tokens, spacing), largest.sequences)
        return BatchShape(sequences=size, tokens=size)
    # Up to a few hundred tokens, a step is bound by reading the weights, so padding is nearly free.
    # In a larger step, padding costs as much as real tokens do. Eight buckets for each doubling
    # keep that cost under an eighth.
    spacing = max(32, _next_power_of_2(shape.tokens) // 16)
    tokens = min(_round_up_to_bucket(shape.tokens, spacing), largest.tokens)
    # An empty sequence costs almost nothing, so a bucket has room for as many sequences as can
    # occur. A step that is not a decode step has fewer sequences than tokens.
    return BatchShape(sequences=min(tokens - 1, largest.sequences), tokens=tokens)


def _round_up_to_bucket(size: int, spacing: int) -> int:
    """Rounds up to a multiple of `spacing` or to a power of two, whichever is smaller."""
    next_multiple = -(-size // spacing) * spacing
    return min(_next_power_of_2(size), next_multiple)


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class CudaGraphs:
    """The graphs of one model runner. They run one at a time, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.stream = _unused_stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._result_buffer = torch.empty(0, dtype=torch.uint8)
        _live_instances.add(self)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Runs `step` once, captures it, and returns a function that replays the graph."""
        # The warm-up run compiles the kernels and allocates cuBLAS's workspace. Neither may happen
        # during a capture.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            warmup_result = step()
        result = self._result_like(warmup_result)
        del warmup_result

        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        # In the default error mode, a CUDA call by NCCL's watchdog thread could fail the capture.
        with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
            result.copy_(step())
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def drop(self) -> None:
        """Frees the graphs without waiting for the GPU, which may be stuck in a collective."""
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()

    def _result_like(self, example: Tensor) -> Tensor:
        """Returns a view of the buffer that all the graphs write their results to.

        If each graph kept a result of its own, they could take gigabytes together.
        """
        if len(self._result_buffer) < example.nbytes:
            self._result_buffer = example.new_empty(example.nbytes, dtype=torch.uint8)
        return self._result_buffer[: example.nbytes].view(example.dtype).view(example.shape)


_live_instances: WeakSet[CudaGraphs] = WeakSet()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream that no other model runner in this process captures on.

    Dropping a graph frees the cuBLAS workspace of its capture stream, so runners must not share a
    stream. torch does not create new streams, but hands out those of a fixed pool in turn.
    """
    taken = [instance.stream for instance in _live_instances]
    for _ in range(_TORCH_STREAM_POOL_SIZE):
        stream = torch.cuda.Stream(device)
        if stream not in taken:
            return stream
    raise RuntimeError(f"{len(taken)} models are open on one GPU; close some, or set enforce_eager")
