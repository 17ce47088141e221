"""Parses the header of a GGUF file: its metadata, and where its tensors lie.

The gguf package has a reader too, but it makes NumPy arrays for every token. That takes seconds
for a small vocabulary, in each of our processes, and it trusts the counts of a damaged file.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import gguf
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from nanoserve.common.config.files import FileState, file_state
from nanoserve.common.errors import NanoserveError, Reason, quote

_VERSIONS = 2, 3
# These are far above any real file. They keep a damaged count from costing much time or memory.
_MAX_HEADER_BYTES = 2**28
_MAX_ARRAY_LENGTH = 2**22
_MAX_ENTRIES = 2**16
_MAX_DIMENSIONS = 4

_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. Each of its rows is a whole number of its type's blocks."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    path: Path
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


Tensors = Mapping[str, StoredTensor]  # by the names in the file


@dataclass(frozen=True)
class GgufHeader:
    """What one file says about itself, or all the parts of a split file together."""

    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    file_states: dict[Path, FileState]  # from before the header was read


def read_header(path: Path) -> GgufHeader:
    """An error from here leaves out the file's name, which the caller puts in front of it."""
    state = file_state(path)
    with path.open("rb") as file:
        parser = _HeaderParser(file, state.size)
        parser.check_signature()
        num_tensors = parser.count(_MAX_ENTRIES)
        metadata = parser.metadata(parser.count(_MAX_ENTRIES))
        alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            _refuse_damaged(f"its alignment is {quote(alignment)}")
        entries = [parser.tensor_entry() for _ in range(num_tensors)]
        data_start = GGUFWriter.ggml_pad(file.tell(), alignment)

    # As llama.cpp does, we demand that the tensors follow each other without gaps. This exposes
    # most damage to a shape, a type or an offset.
    tensors = {}
    end = 0
    for name, tensor_type, shape, offset in entries:
        if name in tensors or offset != GGUFWriter.ggml_pad(end, alignment):
            _refuse_damaged(f"tensor {quote(name)} is out of place")
        tensors[name] = StoredTensor(name, tensor_type, shape, path, data_start + offset)
        end = offset + tensors[name].nbytes
    if tensors and data_start + end > state.size:
        sizes = f"it has {state.size:,} of {data_start + end:,} bytes"
        raise NanoserveError(Reason.BAD_CHECKPOINT, f"is truncated: {sizes}; download it again")
    return GgufHeader(metadata, tensors, {path: state})


class _HeaderParser:
    """Reads the values of a header in turn, and checks each length before it uses it."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file = file
        self._bytes_left = min(file_size, _MAX_HEADER_BYTES)

    def check_signature(self) -> None:
        if self._bytes_left < 4 or self._number("I") != gguf.GGUF_MAGIC:
            advice = "download it again, or for a safetensors model name its folder"
            raise NanoserveError(Reason.BAD_CHECKPOINT, f"is not a GGUF file; {advice}")
        version = self._number("I")
        if version not in _VERSIONS:
            is_big_endian = version >> 24 in _VERSIONS
            kind = "big-endian" if is_big_endian else f"of GGUF version {version}"
            message = f"is {kind}, which is not supported; convert the model again"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, message)

    def count(self, limit: int, code: str = "Q") -> int:
        count = self._number(code)
        if count > limit:
            _refuse_damaged(f"its header has a count of {count:,}")
        return count

    def metadata(self, num_keys: int) -> dict[str, Any]:
        metadata = {}
        for _ in range(num_keys):
            key = self._string()
            if key in metadata:
                _refuse_damaged(f"it has the key {quote(key)} twice")
            value_type = self._number("I")
            if value_type == GGUFValueType.ARRAY:
                item_type = self._number("I")
                metadata[key] = self._values(key, item_type, self.count(_MAX_ARRAY_LENGTH))
            else:
                metadata[key] = self._values(key, value_type, 1)[0]
        return metadata

    def tensor_entry(self) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        """Returns a tensor's name, type and shape, and its offset from the first tensor."""
        name = self._string()
        shape = tuple(reversed(self._numbers("Q", self.count(_MAX_DIMENSIONS, "I"))))
        type_id = self._number("I")
        if type_id not in gguf.GGML_QUANT_SIZES:
            problem = f"has tensor {quote(name)} in the unknown type {type_id}"
            advice = "upgrade the gguf package, or use another quantization, such as Q4_K_M"
            raise NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; {advice}")
        tensor_type = GGMLQuantizationType(type_id)
        block_size, _ = gguf.GGML_QUANT_SIZES[tensor_type]
        if not shape or 0 in shape or shape[-1] % block_size:
            _refuse_damaged(f"tensor {quote(name)} is {list(shape)} in {tensor_type.name}")
        return name, tensor_type, shape, self._number("Q")

    def _values(self, key: str, value_type: int, count: int) -> list[Any]:
        if value_type == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if value_type not in _STRUCT_CODES:
            _refuse_damaged(f"the key {quote(key)} has values of the type {value_type}")
        return list(self._numbers(_STRUCT_CODES[GGUFValueType(value_type)], count))

    def _string(self) -> str:
        length = int.from_bytes(self._take(8), "little")
        # A token may be a part of a character.
        return self._take(length).decode(errors="surrogateescape")

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        self._bytes_left -= size
        data = self._file.read(size) if self._bytes_left >= 0 else b""
        if len(data) < size:
            message = "is truncated or damaged: its header does not end; download it again"
            raise NanoserveError(Reason.BAD_CHECKPOINT, message)
        return data


def _refuse_damaged(problem: str) -> NoReturn:
    raise NanoserveError(Reason.BAD_CHECKPOINT, f"is damaged: {problem}; download it again")
