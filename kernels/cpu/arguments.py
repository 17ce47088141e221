"""Packs a kernel call's keyword arguments into the kernel's C++ struct, and checks their types.

The library describes each struct (see arguments.h), so no layout is repeated here.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# These are the values of DType in simd.h.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int8: 3,
    torch.uint8: 4,
    torch.float8_e4m3fn: 5,
}

# The dtype that each type of pointer needs. None is for a pointer to void.
_POINTER_DTYPES = {
    "tensor": None,
    "float32": torch.float32,
    "int32": torch.int32,
    "int64": torch.int64,
    "uint8": torch.uint8,
}
_FIELD_BYTES = 8

# A value for each field, by name.
Arguments = Mapping[str, Any]


class ArgumentBlock:
    """The layout of one C++ arguments struct.

    A field takes an int, a float, a dtype, a contiguous CPU tensor of its dtype or None, or a
    sequence of `Arguments` if it is a list of blocks. A table of blocks takes the tensor that
    `pack_table` returned.
    """

    def __init__(
        self, name: str, fields: Mapping[str, Any], address_of: Callable[[Tensor], int]
    ) -> None:
        """`fields` has each field's type, in the struct's order.

        A list's type is its block's, and a table's type is its block's in brackets.
        """
        self._name = name
        self._address_of = address_of
        self._types: dict[str, str | ArgumentBlock] = {}
        self._table_blocks: dict[str, ArgumentBlock] = {}
        for field, kind in fields.items():
            if isinstance(kind, str):
                self._types[field] = kind
            elif isinstance(kind, list):
                self._types[field] = "uint8"
                self._table_blocks[field] = ArgumentBlock(field, kind[0], address_of)
            else:
                self._types[field] = ArgumentBlock(field, kind, address_of)
        codes = "".join("d" if kind == "float" else "q" for kind in fields.values())
        self._struct = struct.Struct(codes)
        self.num_bytes = self._struct.size

    def pack(self, arguments: Arguments) -> bytes:
        """Returns the struct's bytes, and after them those of its lists' items."""
        if arguments.keys() != self._types.keys():
            wrong_names = sorted(arguments.keys() ^ self._types.keys())
            raise TypeError(f"{self._name} has missing or unknown arguments: {wrong_names}")
        words: list[int | float] = []
        items = b""
        for field, kind in self._types.items():
            value = arguments[field]
            if isinstance(kind, str):
                words.append(self._word(field, kind, value))
                continue
            # A List is two int32: the distance from the field to its items, and their number.
            distance = self.num_bytes + len(items) - len(words) * _FIELD_BYTES
            words.append(len(value) << 32 | distance)
            items += b"".join(map(kind.pack, value))
        return self._struct.pack(*words) + items

    def pack_table(self, field: str, items: Iterable[Arguments]) -> Tensor:
        """Returns the value for a table field. It does not keep the items' tensors alive."""
        packed = bytearray().join(map(self._table_blocks[field].pack, items))
        return torch.frombuffer(packed, dtype=torch.uint8)

    def _word(self, field: str, kind: str, value: object) -> int | float:
        if kind == "int":
            if isinstance(value, int):
                return value
        elif kind == "float":
            if isinstance(value, int | float):
                return value
        elif kind == "dtype":
            if isinstance(value, torch.dtype) and value in DTYPE_CODES:
                return DTYPE_CODES[value]
        elif value is None:
            return 0
        elif isinstance(value, Tensor):
            has_dtype = _POINTER_DTYPES[kind] in (value.dtype, None)
            if has_dtype and value.is_cpu and value.is_contiguous():
                return self._address_of(value)
        raise TypeError(f"{self._name}'s {field} is {kind}, and cannot be {_describe(value)}")


def check_shape(name: str, shape: Sequence[int], *expected: int) -> None:
    """A kernel trusts its sizes, so a tensor that comes from a model is checked first."""
    if tuple(shape) != expected:
        raise ValueError(f"the shape of {name} must be {list(expected)}, not {list(shape)}")


def span_of_blocks(blocks: Tensor) -> Tensor:
    """Returns a flat view from the first of `blocks` to the last, with the gaps between them."""
    first = blocks[0]
    if not first.is_contiguous():
        raise TypeError(f"a cache block cannot be {_describe(first)}")
    return blocks.as_strided([(len(blocks) - 1) * blocks.stride(0) + first.numel()], [1])


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    layout = "contiguous" if value.is_contiguous() else "strided"
    return f"a {layout} tensor of {value.dtype} on {value.device}"
