"""CUDA graphs: the shapes that steps are padded to, and the graphs of one runner."""

from collections.abc import Callable
from weakref import WeakSet

import torch
from torch import Tensor

from nanoserve.kernels.interface import BatchShape

_STREAMS_IN_TORCHS_POOL = 32


def graph_shape(shape: BatchShape, largest: BatchShape) -> BatchShape:
    """The bucket of a step. Decoding has graphs of its own, which launch nothing for prompts."""
    if shape.is_decoding:
        size = min(_round_up(shape.tokens, 8 if shape.tokens <= 256 else 32), largest.sequences)
        return BatchShape(sequences=size, tokens=size)
    # Up to a few hundred tokens a step is bound by reading the weights, so padding is nearly free.
    # Beyond, it costs its share, which eight buckets for each doubling keep under an eighth.
    spacing = max(32, _next_power_of_2(shape.tokens) // 16)
    tokens = min(_round_up(shape.tokens, spacing), largest.tokens)
    # An empty sequence costs next to nothing, so each bucket has room for as many as can occur.
    return BatchShape(sequences=min(tokens - 1, largest.sequences), tokens=tokens)


def _round_up(size: int, spacing: int) -> int:
    """To a multiple of `spacing`, or to a power of two below it."""
    return min(_next_power_of_2(size), -(-size // spacing) * spacing)


def _next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Graphs:
    """The graphs of one runner. They run one at a time, so they share their memory."""

    def __init__(self, device: torch.device) -> None:
        self.stream = _unused_stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._results = torch.empty(0, dtype=torch.uint8)
        _all_runners.add(self)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        # A first run compiles the kernels and makes cuBLAS's workspace, which a capture must not.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            first_result = step()
        result = self._result_like(first_result)
        del first_result

        graph = torch.cuda.CUDAGraph()
        pool = self._graphs[0].pool() if self._graphs else None
        # In the default mode, NCCL's watchdog thread could void the capture with a call of its own.
        with torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"):
            result.copy_(step())
        self._graphs.append(graph)

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def drop(self) -> None:
        """Does not wait for the GPU, which may be stuck in a collective."""
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()

    def _result_like(self, example: Tensor) -> Tensor:
        """A view of one buffer. If each graph kept its own result, they could take gigabytes."""
        if len(self._results) < example.nbytes:
            self._results = example.new_empty(example.nbytes, dtype=torch.uint8)
        return self._results[: example.nbytes].view(example.dtype).view(example.shape)


_all_runners: WeakSet[Graphs] = WeakSet()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Dropping a graph frees its capture stream's cuBLAS workspace, so runners must not share one.

    torch does not make new streams: it hands out those of a pool in turn.
    """
    taken = [each.stream for each in _all_runners]
    for _ in range(_STREAMS_IN_TORCHS_POOL):
        stream = torch.cuda.Stream(device)
        if stream not in taken:
            return stream
    raise RuntimeError(f"{len(taken)} models are open on one GPU; close some, or set enforce_eager")
