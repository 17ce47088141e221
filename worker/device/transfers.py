"""A step's copies, to the device and back. On a GPU the host waits for neither."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nanoserve.protos.worker_pb2 import Logprobs, StepResult
from nanoserve.worker.device.stopwatch import Stopwatch

_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that has less
_KEPT_VIEWS = 256


class Upload:
    """Named arrays at fixed places in one buffer, so that a captured step finds them again."""

    def __init__(self, arrays: Mapping[str, tuple[torch.dtype, int]], device: torch.device) -> None:
        """`arrays` gives types and capacities. Only the last one's unused end is not copied."""
        self._offsets, size = {}, 0
        for name, (dtype, capacity) in arrays.items():
            self._offsets[name] = size
            size += -(-capacity * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
        self._host = torch.zeros(size, dtype=torch.uint8)
        self._buffer = self._host.to(device)  # on a CPU they are one

        def views(whole: Tensor) -> dict[str, Tensor]:
            return {n: whole[self._offsets[n] :].view(t) for n, (t, _) in arrays.items()}

        self._host_views = {name: view.numpy() for name, view in views(self._host).items()}
        on_device = views(self._buffer)
        # Most steps have the last one's sizes, and slicing a tensor is slow.
        self._front = lru_cache(_KEPT_VIEWS)(lambda name, length: on_device[name][:length])

    def __call__(self, **arrays: NDArray[Any]) -> dict[str, Tensor]:
        for name, array in arrays.items():
            self._host_views[name][: len(array)] = array
        if self._buffer is not self._host:
            views = self._host_views
            end = max(self._offsets[n] + len(a) * views[n].itemsize for n, a in arrays.items())
            staged = _staged(self._host[:end], self._buffer.device)
            self._buffer[:end].copy_(staged, non_blocking=True)
        return {name: self._front(name, len(array)) for name, array in arrays.items()}


def send_up(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For what only some steps need, and no captured step reads."""
    tensor = torch.from_numpy(np.array(values)).to(dtype)
    return _staged(tensor, device).to(device, non_blocking=True)


def _staged(tensor: Tensor, device: torch.device) -> Tensor:
    """For a GPU, a pinned copy: torch reuses that memory, but only once it has been sent."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


class PendingResult:
    """A step's tokens and scores, on their way to the host."""

    def __init__(
        self,
        token_ids: Tensor,
        prompt_logprobs: Sequence[Tensor] = (),
        sample_logprobs: Sequence[Tensor] = (),
        stopwatch: Stopwatch | None = None,
        adapter_failures: Mapping[int, str] | None = None,
        guesses: Sequence[int] = (),
    ) -> None:
        """Logprobs come in the order of the fields of `Logprobs`."""
        self._stopwatch, self._adapter_failures = stopwatch, adapter_failures
        self._guesses = guesses
        self._parts = [
            [each.flatten().to("cpu", non_blocking=True, copy=True) for each in part]
            for part in ([token_ids], prompt_logprobs, sample_logprobs)
        ]
        self._arrival = torch.cuda.current_stream().record_event() if token_ids.is_cuda else None

    def is_ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def wait(self) -> StepResult:
        if self._arrival is not None:
            self._arrival.synchronize()
        [token_ids], rows, draws = ([each.tolist() for each in part] for part in self._parts)
        return StepResult(
            token_ids=token_ids,
            prompt_logprobs=_scores(rows),
            sample_logprobs=_scores(draws),
            adapter_failures=self._adapter_failures,
            draft_token_ids=self._guesses,
            profile=self._stopwatch.read() if self._stopwatch else None,
        )


def _scores(lists: list[list[Any]]) -> Logprobs | None:
    if not lists:
        return None
    return Logprobs(logprobs=lists[0], top_token_ids=lists[1], top_logprobs=lists[2])
