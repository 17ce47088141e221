"""The weights of load_format=dummy."""

import re
import zlib
from collections.abc import Collection

import torch
from torch import Tensor

from nanoserve.kernels.quantized import Weight
from nanoserve.worker.loading.weights import Weights

_FACTORS = r"norm|Norm\.weight|scale$|scalar$"  # the vectors that multiply; others are added


class RandomWeights(Weights):
    """Seeded random tensors, scaled so that activations keep a realistic size."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        # Without an output layer of its own, a tied model stores one table, as real ones do.
        return not name.startswith("lm_head.")

    def stored_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def estimate_bytes(self) -> int:
        return 0

    def expect_dtype(self, dtype: torch.dtype) -> None:
        """Every type can hold these values."""

    def read(self, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> Tensor:
        size = (*shape[:dim], len(part), *shape[dim + 1 :])
        tensor = torch.empty(size, dtype=self.stored_dtype(), device=self._device)
        if len(shape) == 1 or tensor.is_meta:
            return tensor.fill_(1 if re.search(_FACTORS, name) else 0)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name}{part}".encode()))
        bound = (3 / shape[1]) ** 0.5  # gives each output a variance like that of an input
        return tensor.uniform_(-bound, bound, generator=generator)

    def read_stacked_matrix(
        self,
        name: str,
        shape: tuple[int, int, int],
        index: int,
        rows: range,
        columns: range,
        transposed: bool = False,
    ) -> Weight:
        return self.read_matrix(f"{name}.{index}", shape[1:], rows, columns)

    def check_all_used(self, layers_elsewhere: Collection[int], ignored: Collection[str]) -> None:
        """A tensor exists only once it is read, so none is left over."""

    def digest(self) -> str:
        return "dummy"
