"""Checks `CudaGraphs` against a test double of the parts of torch.cuda that it uses."""

from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from nanoserve.kernels.gpu.graphs import CudaGraphs

DEVICE = torch.device("cuda")


@pytest.fixture
def cuda(monkeypatch):
    """Replaces torch.cuda. As in torch, there are 32 streams, and one default capture stream."""
    state = SimpleNamespace(stream=None, captures=[], pool=cycle([Mock() for _ in range(32)]))

    @contextmanager
    def on_stream(stream):
        state.stream = stream
        yield
        state.stream = None

    def graph(cuda_graph, pool=None, stream="the default one", capture_error_mode="global"):
        state.captures.append(SimpleNamespace(graph=cuda_graph, pool=pool, stream=stream))
        return on_stream(stream)

    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: next(state.pool))
    return state


def test_no_two_open_runners_share_a_capture_stream(cuda):
    kept = CudaGraphs(DEVICE)
    kept.capture(lambda: torch.ones(1))
    for _ in range(40):  # This is more than the pool has streams.
        CudaGraphs(DEVICE).capture(lambda: torch.ones(1))
    first, *others = [each.stream for each in cuda.captures]
    assert first not in others


def test_the_first_run_is_on_the_capture_stream_where_cublas_keeps_its_workspace(cuda):
    streams = []

    def step():
        streams.append(cuda.stream)
        return torch.ones(1)

    CudaGraphs(DEVICE).capture(step)
    assert streams == [cuda.captures[0].stream] * 2


def test_graphs_share_their_pool_and_results_until_they_are_dropped(cuda):
    graphs = CudaGraphs(DEVICE)
    large = graphs.capture(lambda: torch.ones(8, 4))
    small = graphs.capture(lambda: torch.full((2, 4), 3, dtype=torch.float16))
    assert small().tolist() == [[3] * 4] * 2
    assert (large().shape, large().data_ptr()) == ((8, 4), small().data_ptr())

    graphs.drop()
    graphs.capture(lambda: torch.ones(1))
    first, second, third = cuda.captures
    assert [first.pool, second.pool, third.pool] == [None, first.graph.pool(), None]
    assert [each.graph.reset.called for each in cuda.captures] == [True, True, False]
