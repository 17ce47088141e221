"""Times linear layers with quantized weights against the same layers in 16 bits."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu.timing import FailureCollector, seconds_per_call
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.matrices import Matrix
from nanoserve.kernels.quantized import Factor, QuantizedWeight, Weight

# The outputs and inputs of Qwen2.5-7B's layers. The first two need split-K to fill a GPU.
LAYERS = {"QKV": (4608, 3584), "down": (3584, 18944), "gate and up": (37888, 3584)}
ROW_COUNTS = 1, 16, 64, 256, 4096
# Calls take turns on copies of a weight that have this many values in all, to keep it out of L2.
_VALUES_IN_ROTATION = 400_000_000


def random_weights(
    kernels: TritonKernels, outputs: int, inputs: int
) -> Iterator[tuple[str, Weight]]:
    """Yields the weight in 16 bits, and then in the forms that most checkpoints have."""

    def integers(end: int, columns: int = inputs) -> Tensor:
        return torch.randint(end, (outputs, columns), dtype=torch.uint8, device=kernels.device)

    def factor(dtype: torch.dtype, group_size: int) -> Factor:
        values = integers(16, math.ceil(inputs / group_size))
        return Factor((values if dtype == torch.int8 else values / 1024).to(dtype), group_size)

    floats = torch.randn(outputs, inputs, dtype=kernels.activation_dtype, device=kernels.device)
    yield "16 bits", floats
    by_output = factor(torch.float32, inputs)
    yield "int8", QuantizedWeight(integers(256).view(torch.int8), 8, (by_output,))
    yield "FP8", QuantizedWeight(floats.to(torch.float8_e4m3fn), 8, (factor(torch.bfloat16, 128),))
    scales = factor(torch.float16, 128)
    yield "AWQ", QuantizedWeight(integers(16), 4, (scales,), (scales, factor(torch.int8, 128)))
    levels = factor(torch.float16, 256), factor(torch.int8, 32)
    yield "Q4_K", QuantizedWeight(integers(16), 4, levels, levels)


def _multiply_by_each(kernels: TritonKernels, x: Tensor, matrices: Sequence[Matrix]) -> None:
    for matrix in matrices:
        kernels.linear(x, matrix)


def report_layer(
    kernels: TritonKernels, outputs: int, inputs: int, row_counts: Sequence[int], copies: int
) -> None:
    """Prints a line for each form, with its times and how many times faster it is than 16 bits."""
    baselines: dict[int, float] = {}
    for name, weight in random_weights(kernels, outputs, inputs):
        matrices = [kernels.pack(weight) for _ in range(copies)]
        cells = []
        for rows in row_counts:
            x = torch.randn(rows, inputs, dtype=kernels.activation_dtype, device=kernels.device)
            call = partial(_multiply_by_each, kernels, x, matrices)
            seconds = seconds_per_call(kernels, call, repeats=1) / copies
            speedup = baselines.setdefault(rows, seconds) / seconds
            cells.append(f"{seconds * 1e6:7.0f} us {speedup:4.1f}x")
        print(f"  {name:10}", *cells)


def main() -> None:
    kernels = TritonKernels(torch.device("cuda"), torch.bfloat16)
    with FailureCollector() as failures:
        for name, (outputs, inputs) in LAYERS.items():
            print(f"{name:12}", *(f"{rows:11} rows" for rows in ROW_COUNTS))
            copies = math.ceil(_VALUES_IN_ROTATION / (outputs * inputs))
            with failures.attempt(name):
                report_layer(kernels, outputs, inputs, ROW_COUNTS, copies)


if __name__ == "__main__":
    main()
