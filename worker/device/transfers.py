"""Copies a step's inputs to the device, and its results back.

The copies are asynchronous. Only `PendingResult.wait` blocks.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nanoserve.protos.worker_pb2 import Logprobs, StepResult
from nanoserve.worker.device.usage import Stopwatch

# Triton compiles a kernel again for a pointer that is not a multiple of this.
_ALIGNMENT_BYTES = 16
_NUM_CACHED_SLICES = 256


class ArraySpec(NamedTuple):
    """The element type of an array in an InputBuffer, and the most elements that it can have."""

    dtype: torch.dtype
    capacity: int


class InputBuffer:
    """Holds named arrays at fixed offsets in one device buffer.

    One copy uploads them all, and a captured step always finds them at the same addresses.
    """

    def __init__(self, specs: Mapping[str, ArraySpec], device: torch.device) -> None:
        self._offsets: dict[str, int] = {}
        total_bytes = 0
        for name, spec in specs.items():
            self._offsets[name] = total_bytes
            array_bytes = spec.capacity * spec.dtype.itemsize
            total_bytes += math.ceil(array_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._host_bytes = torch.zeros(total_bytes, dtype=torch.uint8)
        self._device_bytes = self._host_bytes.to(device)  # On a CPU, this is the same tensor.

        self._host_arrays: dict[str, NDArray[Any]] = {}
        device_arrays: dict[str, Tensor] = {}
        for name, spec in specs.items():
            offset = self._offsets[name]
            self._host_arrays[name] = self._host_bytes[offset:].view(spec.dtype).numpy()
            device_arrays[name] = self._device_bytes[offset:].view(spec.dtype)

        # Slicing a tensor is slow, and the same sizes come again and again.
        @lru_cache(_NUM_CACHED_SLICES)
        def device_slice(name: str, length: int) -> Tensor:
            return device_arrays[name][:length]

        self._device_slice = device_slice

    def write(self, name: str, values: NDArray[Any]) -> None:
        """Sets the start of an array. The device has it after the next `upload`."""
        self._host_arrays[name][: len(values)] = values

    def tensor(self, name: str, length: int) -> Tensor:
        """Returns the start of an array on the device."""
        return self._device_slice(name, length)

    def upload(self) -> None:
        if self._device_bytes is not self._host_bytes:
            source = _pinned(self._host_bytes, self._device_bytes.device)
            self._device_bytes.copy_(source, non_blocking=True)


def to_device(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uploads values that only some steps need. The tensor is new, so no captured step reads it."""
    tensor = torch.from_numpy(np.array(values)).to(dtype)
    return _pinned(tensor, device).to(device, non_blocking=True)


def _pinned(tensor: Tensor, destination: torch.device) -> Tensor:
    """Copies a tensor that is bound for a GPU into pinned memory.

    torch reuses that memory only once the transfer is over, so the original may change at once.
    """
    if destination.type != "cuda":
        return tensor
    # `pin_memory` would first ask the driver whether the tensor is pinned, which is slow.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


class LogprobTensors(NamedTuple):
    """The logprobs of some tokens, and of the likeliest tokens at the same positions."""

    logprobs: Tensor  # [tokens, 1]
    top_token_ids: Tensor  # [tokens, top]
    top_logprobs: Tensor  # [tokens, top]


class StepOutput(NamedTuple):
    """The tensors that a step leaves on the device."""

    token_ids: Tensor  # int32 [samples]
    prompt_logprobs: LogprobTensors | None = None
    sample_logprobs: LogprobTensors | None = None
    pooled: Tensor | None = None  # [samples, pooled size], in place of tokens


class PendingResult:
    """The result of a step that a GPU may still be computing. Creating it queues the download."""

    def __init__(
        self,
        output: StepOutput,
        result: StepResult | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        """`result` has the fields that the host knows already. `wait` adds the others."""
        self._result = StepResult() if result is None else result
        self._stopwatch = stopwatch
        self._token_ids: Tensor | None = None
        if output.token_ids.is_cpu:
            self._result.token_ids[:] = output.token_ids.tolist()
        else:
            self._token_ids = _download(output.token_ids)
        self._prompt_logprobs = _download_logprobs(output.prompt_logprobs)
        self._sample_logprobs = _download_logprobs(output.sample_logprobs)
        self._pooled = None
        if output.pooled is not None:
            self._pooled = _download(output.pooled.float()).view(output.pooled.shape)
        self._downloaded: torch.cuda.Event | None = None
        if output.token_ids.is_cuda:
            self._downloaded = torch.cuda.current_stream().record_event()

    def is_ready(self) -> bool:
        return self._downloaded is None or self._downloaded.query()

    def wait(self) -> StepResult:
        if self._downloaded is not None:
            self._downloaded.synchronize()
        result = self._result
        if self._token_ids is not None:
            result.token_ids[:] = self._token_ids.tolist()
        if self._prompt_logprobs:
            result.prompt_logprobs.CopyFrom(_logprobs_message(self._prompt_logprobs))
        if self._sample_logprobs:
            result.sample_logprobs.CopyFrom(_logprobs_message(self._sample_logprobs))
        if self._pooled is not None:
            result.pooled = _pooled_bytes(self._pooled)
        if self._stopwatch:
            result.profile.CopyFrom(self._stopwatch.read())
        return result


def _download(tensor: Tensor) -> Tensor:
    """Starts a flat copy to the host. It copies on a CPU too, as the next step reuses buffers."""
    return tensor.flatten().to("cpu", non_blocking=True, copy=True)


def _download_logprobs(tensors: LogprobTensors | None) -> LogprobTensors | None:
    if tensors is None:
        return None
    return LogprobTensors(*map(_download, tensors))


def _pooled_bytes(downloaded: Tensor) -> bytes:
    rows = downloaded.numpy()
    rows[~np.isfinite(rows).all(axis=1)] = np.nan
    return rows.astype("<f4", copy=False).tobytes()


def _logprobs_message(downloaded: LogprobTensors) -> Logprobs:
    return Logprobs(
        logprobs=downloaded.logprobs.tolist(),
        top_token_ids=downloaded.top_token_ids.tolist(),
        top_logprobs=downloaded.top_logprobs.tolist(),
    )
