"""The one in-memory form of a quantized weight: value = scale * code + offset.

A reader turns its file format into this form without changing a value, and the kernels know
nothing but the form. Some examples:

    format  codes                   scales                             offsets
    int8    int8                    float by output                    -
    Q4_K    uint8, 4 bits           float by 256, times int8 by 32     the same two levels
    AWQ     uint8, 4 bits           float by 128                       the scale, times -zero point
    NVFP4   uint8, into a table     float by output, times FP8 by 16   -
    FP8     float8_e4m3fn           float by output, or by 128         -
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.int8 import ACTIVATION_GROUP_SIZE, quantize_int8

MIN_GROUP_SIZE = 16
UNUSED_COLUMN = -1  # In `input_order`, this marks a column that is multiplied by zero.
# Large weights are converted in chunks, because a float32 copy of a whole embedding table would
# raise the peak memory.
ROWS_PER_CHUNK = 2048
# The values of FP4 (E2M1), doubled so that they are integers. The highest bit is the sign.
DOUBLED_FP4 = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12


@dataclass(frozen=True)
class Factor:
    """One level of scales or of offsets: a number for each output and each group of columns."""

    # [outputs, groups], in float32, float16, bfloat16, float8_e4m3fn or int8
    values: Tensor
    group_size: int  # The last group may be shorter.

    @classmethod
    def per_output(cls, values: Tensor, columns: int) -> "Factor":
        """A factor with a single group. `values` is [outputs, 1]."""
        return cls(values, round_up(columns, ACTIVATION_GROUP_SIZE))

    @property
    def is_per_output(self) -> bool:
        return self.values.shape[1] == 1


@dataclass(frozen=True)
class QuantizedWeight:
    """A matrix whose values are product(scales) * code + product(offsets)."""

    # [outputs, columns], one code in each byte. Back ends pack them to `bits`. Codes in int8 are
    # two's complement numbers of that width, and those in uint8 are unsigned.
    codes: Tensor
    bits: int  # 4, 5, 6 or 8
    scales: tuple[Factor, ...]  # One or two levels.
    offsets: tuple[Factor, ...] = ()  # None, or one or two levels. FP8 has none.
    # If this is set, a code is an unsigned index into these 16 integers from -128 to 127.
    table: tuple[int, ...] | None = None
    # int32 [columns]: the input that each column multiplies. It has every input once, and may have
    # UNUSED_COLUMN. Without it, the columns are the inputs.
    input_order: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def inputs(self) -> int:
        if self.input_order is None:
            return self.columns
        return int(self.input_order.max()) + 1

    @property
    def group_size(self) -> int:
        """The number of neighbouring columns that share all their factors."""
        sizes = [each.group_size for each in self.scales + self.offsets if not each.is_per_output]
        return math.gcd(*sizes) or round_up(self.columns, ACTIVATION_GROUP_SIZE)

    def select_outputs(self, rows: Tensor | slice) -> "QuantizedWeight":
        return self._with(self.codes[rows], lambda each: replace(each, values=each.values[rows]))

    def select_inputs(self, part: range) -> "QuantizedWeight":
        """Returns a rank's shard of the inputs, in groups that the kernels can take.

        The kernels need every group size to be a multiple of MIN_GROUP_SIZE. So a reader calls this
        even for a whole matrix, unless its format guarantees that.
        """
        has_one_group = self.group_size >= self.columns
        is_aligned = math.gcd(self.group_size, part.start) % MIN_GROUP_SIZE == 0
        if self.input_order is not None or not (has_one_group or is_aligned):
            return self._gather_inputs(part)

        def cut(factor: Factor) -> Factor:
            if factor.is_per_output:
                return Factor.per_output(factor.values, len(part))
            # A shard may begin inside a group. Smaller groups with repeated values line up.
            size = math.gcd(factor.group_size, part.start)
            return Factor(factor.values[:, torch.tensor(part[::size]) // factor.group_size], size)

        return self._with(self.codes[:, part.start : part.stop], cut)

    def _gather_inputs(self, part: range) -> "QuantizedWeight":
        """Keeps the columns of the inputs in `part`, and pads what is left of each group."""
        order = torch.arange(self.columns) if self.input_order is None else self.input_order
        kept = ((order >= part.start) & (order < part.stop)).nonzero()[:, 0]
        if len(kept) == self.columns and self.group_size % MIN_GROUP_SIZE == 0:
            return self
        size = MIN_GROUP_SIZE if self.group_size <= MIN_GROUP_SIZE else ACTIVATION_GROUP_SIZE
        _, counts = (kept // self.group_size).unique_consecutive(return_counts=True)
        runs = [
            functional.pad(run, (0, -len(run) % size), value=UNUSED_COLUMN)
            for run in kept.split(counts.tolist())
        ]
        columns = torch.cat(runs)
        new_order = torch.where(columns == UNUSED_COLUMN, columns, order[columns] - part.start)
        # Padding comes at the end of a run, so each new group starts with a real column.
        first_columns = columns[::size]

        def gather(factor: Factor) -> Factor:
            return Factor(factor.values[:, first_columns // factor.group_size], size)

        return replace(self._with(self.codes[:, columns], gather), input_order=new_order.int())

    def _with(self, codes: Tensor, change: Callable[[Factor], Factor]) -> "QuantizedWeight":
        scales = tuple(map(change, self.scales))
        return replace(self, codes=codes, scales=scales, offsets=tuple(map(change, self.offsets)))

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Applies `change` to the codes, the factors and the order, for example to copy them."""
        changed = self._with(
            change(self.codes), lambda each: replace(each, values=change(each.values))
        )
        order = None if self.input_order is None else change(self.input_order)
        return replace(changed, input_order=order)

    def column_values(self) -> Tensor:
        """Returns the values as float32 [outputs, columns], in the order of the columns."""
        if self.table is None:
            values = self.codes.float()
        else:
            table = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)
            values = table[self.codes.int()]
        values *= self._product(self.scales)
        if self.offsets:
            values += self._product(self.offsets)
        return values

    def _product(self, factors: Sequence[Factor]) -> Tensor:
        columns = torch.arange(self.columns, device=self.codes.device)
        product, *others = (each.values.float()[:, columns // each.group_size] for each in factors)
        for other in others:
            product *= other
        return product


Weight = Tensor | QuantizedWeight


def dequantize(weight: Weight) -> Tensor:
    """Returns [outputs, inputs]: float32 for a quantized weight, and a float weight as it is."""
    if isinstance(weight, Tensor):
        return weight
    values = weight.column_values()
    if weight.input_order is None:
        return values
    # Unused columns sort first.
    return values[:, weight.input_order.argsort()[-weight.inputs :]]


def dequantized_chunks(table: Weight) -> Iterator[Tensor]:
    """Yields a few rows at a time, because a whole table in float32 can outweigh the model."""
    if isinstance(table, Tensor):
        yield from table.split(ROWS_PER_CHUNK)
        return
    for start in range(0, table.outputs, ROWS_PER_CHUNK):
        yield dequantize(table.select_outputs(slice(start, start + ROWS_PER_CHUNK)))


def round_to_int8(weight: Tensor) -> QuantizedWeight:
    """Quantizes `weight` by rounding to nearest, with one scale for each output.

    The scales are exact in the weight's dtype, because a checkpoint stores them in that dtype.
    """
    chunks = [quantize_int8(rows, weight.dtype) for rows in weight.split(ROWS_PER_CHUNK)]
    codes, scales = zip(*chunks, strict=True)
    scale = Factor.per_output(torch.cat(scales), weight.shape[1])
    return QuantizedWeight(torch.cat(codes), 8, (scale,))


def concat_outputs(weights: Sequence[Weight]) -> list[Weight]:
    """Concatenates each run of weights of one type along the outputs, and returns the segments."""
    return [_concat(list(run)) for _, run in groupby(weights, key=_type_of)]


def _type_of(weight: Weight) -> object:
    """A value that is equal for weights that can be stored as one matrix."""
    if isinstance(weight, Tensor):
        return weight.dtype
    scales = [(each.values.dtype, each.group_size) for each in weight.scales]
    offsets = [(each.values.dtype, each.group_size) for each in weight.offsets]
    order = None if weight.input_order is None else weight.input_order.tolist()
    return weight.codes.dtype, weight.bits, weight.table, scales, offsets, order


def _concat(weights: Sequence[Weight]) -> Weight:
    if len(weights) == 1:
        return weights[0]
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])

    def join(factors: Sequence[Factor]) -> Factor:
        return replace(factors[0], values=torch.cat([factor.values for factor in factors]))

    return replace(
        quantized[0],
        codes=torch.cat([weight.codes for weight in quantized]),
        scales=tuple(map(join, zip(*(weight.scales for weight in quantized), strict=True))),
        offsets=tuple(map(join, zip(*(weight.offsets for weight in quantized), strict=True))),
    )


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
