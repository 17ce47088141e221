"""A real worker whose kernels do nothing, so that only the host's part of a step takes time.

Steps are padded and replayed as on a GPU. The launches of CUDA graphs and kernels are left out, and
so are the copies to and from the device.
"""

import sys
from collections.abc import Callable
from functools import cache
from unittest.mock import patch

import torch
from torch import Tensor

from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.batch import BatchShape, SamplingMetadata
from nanoserve.kernels.gpu.graphs import graph_shape
from nanoserve.kernels.layer_types import AttentionHeads
from nanoserve.kernels.matrices import LinearWeight
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.worker import loaded_model
from nanoserve.worker.server.service import run_worker

_TOKEN_ID = 1000


class NullKernels(ReferenceKernels):
    """Runs each shape once, to capture it. Replays, the LM head and sampling compute nothing."""

    def replay_shape(self, shape: BatchShape, largest: BatchShape) -> BatchShape:
        return graph_shape(shape, largest)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        result = step()
        return lambda: result

    def linear(self, x: Tensor, weight: LinearWeight, gate: object = None, *_: object) -> Tensor:
        return _zeros(x.shape[0], weight.outputs // 2 if gate else weight.outputs)

    def attention(self, qkv: Tensor, heads: AttentionHeads, *_: object) -> Tensor:
        return _zeros(qkv.shape[0], heads.query * heads.size)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, out: Tensor) -> None:
        out.fill_(_TOKEN_ID)


@cache
def _zeros(rows: int, columns: int) -> Tensor:
    return torch.zeros(rows, columns)


def main() -> None:
    """Takes its settings from the environment, and exits when the socket on its stdin closes."""
    settings = Settings.resolve("worker", {})
    with patch.object(loaded_model, "select_kernels", return_value=NullKernels()):
        run_worker(settings, Heartbeat(sys.stdin.fileno(), settings, private_folder=None))


if __name__ == "__main__":
    main()
