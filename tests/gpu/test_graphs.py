"""`Graphs`, against a double of the parts of torch.cuda that it uses."""

from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from nanoserve.kernels.gpu.graphs import Graphs

DEVICE = torch.device("cuda")


@pytest.fixture
def cuda(monkeypatch):
    """As in torch, streams come from a pool of 32, and graphs share a default capture stream."""
    state = SimpleNamespace(stream=None, captures=[], pool=cycle([Mock() for _ in range(32)]))

    @contextmanager
    def on_stream(stream):
        state.stream = stream
        yield
        state.stream = None

    def graph(cuda_graph, pool=None, stream="the default one", capture_error_mode="global"):
        state.captures.append(SimpleNamespace(graph=cuda_graph, pool=pool, stream=stream))
        return on_stream(stream)

    doubles = {"stream": on_stream, "graph": graph, "CUDAGraph": Mock, "current_stream": Mock}
    for name, double in {**doubles, "Stream": lambda device: next(state.pool)}.items():
        monkeypatch.setattr(torch.cuda, name, double)
    return state


def test_no_two_open_runners_share_a_capture_stream(cuda):
    kept = Graphs(DEVICE)
    kept.capture(lambda: torch.ones(1))
    for _ in range(40):  # more than the pool has
        Graphs(DEVICE).capture(lambda: torch.ones(1))
    first, *others = [each.stream for each in cuda.captures]
    assert first not in others


def test_the_first_run_is_on_the_capture_stream_where_cublas_keeps_its_workspace(cuda):
    streams = []
    Graphs(DEVICE).capture(lambda: streams.append(cuda.stream) or torch.ones(1))
    assert streams == [cuda.captures[0].stream] * 2


def test_graphs_share_their_pool_and_results_until_they_are_dropped(cuda):
    graphs = Graphs(DEVICE)
    large = graphs.capture(lambda: torch.ones(8, 4))
    small = graphs.capture(lambda: torch.full((2, 4), 3, dtype=torch.float16))
    assert small().tolist() == [[3] * 4] * 2
    assert (large().shape, large().data_ptr()) == ((8, 4), small().data_ptr())

    graphs.drop()
    graphs.capture(lambda: torch.ones(1))
    first, second, third = cuda.captures
    assert [first.pool, second.pool, third.pool] == [None, first.graph.pool(), None]
    assert [each.graph.reset.called for each in cuda.captures] == [True, True, False]
