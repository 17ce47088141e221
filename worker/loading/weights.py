"""The interface through which a model reads its tensors. readers/ has the implementations."""

from collections.abc import Collection, Mapping
from typing import Protocol

import torch
from torch import Tensor

from nanoserve.kernels.quantized import Weight


class Weights(Protocol):
    """A checkpoint's tensors, under the names that transformers gives them."""

    # Whether `read_matrix` may return quantized weights.
    is_quantized: bool = False

    def __contains__(self, name: str) -> bool: ...

    def stored_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Every tensor that a model could ask for, or none if the reader cannot list them.

        A quantized matrix appears once, with the name and the shape that it has as floats.
        """
        return {}

    def stored_dtype(self) -> torch.dtype:
        """The type to run the model in, if neither the settings nor the config name one."""

    def estimate_bytes(self) -> int:
        """About how much memory the weights take once loaded. Call it after `expect_dtype`."""

    def expect_dtype(self, dtype: torch.dtype) -> None:
        """From now on, refuses a matrix with a value that this type cannot hold."""

    def read(self, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> Tensor:
        """Reads the indices `part` of dimension `dim`. The whole tensor must have `shape`."""

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        """Reads a shard of a matrix. Either `rows` or `columns` covers its whole dimension."""
        if len(columns) < shape[1]:
            return self.read(name, shape, columns, dim=1)
        return self.read(name, shape, rows, dim=0)

    def read_stacked_matrix(
        self,
        name: str,
        shape: tuple[int, int, int],
        index: int,
        rows: range,
        columns: range,
        transposed: bool = False,
    ) -> Weight:
        """Reads a shard of one expert's matrix. `shape` is [experts, outputs, inputs].

        `transposed` is for gpt-oss, whose float stacks are [experts, inputs, outputs]. Its gate and
        up projections alternate, so `rows` may then have a step. The result is [rows, columns].
        """
        num_experts, outputs, inputs = shape
        stored_shape = (num_experts, inputs, outputs) if transposed else shape
        stored = self.read(name, stored_shape, range(index, index + 1))[0]
        matrix = stored.T if transposed else stored
        return matrix[rows.start : rows.stop : rows.step, columns.start : columns.stop].contiguous()

    def check_all_used(self, layers_elsewhere: Collection[int], ignored: Collection[str]) -> None:
        """Raises if the model left a tensor unread, because it would then be another model.

        Other pipeline stages check `layers_elsewhere`. `ignored` has regular expressions for
        tensors that the model knows it does not need.
        """

    def digest(self) -> str:
        """Tells these weights from any others. Call it after the last read."""
