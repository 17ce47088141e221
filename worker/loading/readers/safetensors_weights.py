"""Reads parts of a checkpoint's tensors, or makes them up."""

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.kernels.int8 import Weight
from nanoserve.worker.loading.model_files import Checkpoint, file_state
from nanoserve.worker.loading.readers.file_digests import digest_files

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights(Protocol):
    """Where a model's tensors come from."""

    def __contains__(self, name: str) -> bool: ...

    def digest(self) -> str:
        """Tells these weights from any others. Call it after the last read."""

    def stored_dtype(self) -> torch.dtype: ...

    def read(self, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> Tensor:
        """`part` of dimension `dim` of the tensor, which must have the given shape."""

    def read_matrix(self, name: str, shape: tuple[int, int], rows: range, columns: range) -> Weight:
        """Of its rows and columns, one at most is a part."""
        dim = int(len(columns) < shape[1])
        return self.read(name, shape, (rows, columns)[dim], dim)


class DummyWeights(Weights):
    """Random, and scaled so that activations keep a realistic size. For measuring speed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __contains__(self, name: str) -> bool:
        return not name.startswith("lm_head.")  # so a tied model stores one table

    def digest(self) -> str:
        return "dummy"

    def stored_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def read(self, name: str, shape: tuple[int, ...], part: range, dim: int = 0) -> Tensor:
        size = (*shape[:dim], len(part), *shape[dim + 1 :])
        tensor = torch.empty(size, dtype=self.stored_dtype(), device=self._device)
        if len(shape) == 1 or tensor.is_meta:
            return tensor.fill_("norm" in name)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{name}{part}".encode()))
        bound = (3 / shape[1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=generator)


class StoredWeights(Weights):
    """The tensors of a checkpoint's safetensors files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.kinds: dict[str, str] = {}  # such as BF16
        self.names_read: set[str] = set()
        self.loaded_as = torch.float32  # values that this type cannot hold are refused
        with self._naming_file_errors("its weights"):
            self._states = {path: file_state(path) for path in checkpoint.weight_files()}
        for path in self._states:
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118  (it is no mapping)
                    stored = file.get_slice(name)
                    self.files[name], self.kinds[name] = path, stored.get_dtype()
                    self.shapes[name] = tuple(stored.get_shape())

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def digest(self) -> str:
        with self._naming_file_errors("its weights"):
            digest = digest_files(list(self._states))
            changed = [path for path, state in self._states.items() if file_state(path) != state]
        if changed:
            raise self._checkpoint.fault(f"{changed[0].name} changed while it was being loaded")
        return digest

    def is_zero(self, name: str) -> bool:
        with self._open(self.files[name]) as file:
            return not file.get_tensor(name).any()

    def tensor_fault(self, name: str, problem: str) -> NanoserveError:
        return self._checkpoint.fault(f"{self.files[name].name}: {quote(name)} {problem}")

    def stored_dtype(self) -> torch.dtype:
        """That of the first matrix of floats."""
        kinds = (kind for name, kind in self.kinds.items() if len(self.shapes[name]) == 2)
        return next((_DTYPES[kind] for kind in kinds if kind in _DTYPES), torch.bfloat16)

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: range,
        dim: int = 0,
        kinds: Collection[str] = _DTYPES,
    ) -> Tensor:
        """The file stays mapped only while the result is in use."""
        if name not in self.files:
            raise self._checkpoint.fault(f"tensor {name} is missing")
        where = f"{self.files[name].name}: {name}"
        if self.kinds[name] not in kinds:
            problem = f"{where} is {self.kinds[name]}; supported: {', '.join(kinds)}"
            raise self._checkpoint.fault(problem, Reason.UNSUPPORTED_MODEL)
        if self.shapes[name] != shape:
            found, implied = list(self.shapes[name]), list(shape)
            raise self._checkpoint.fault(f"{where} is {found}; config.json implies {implied}")
        with self._open(self.files[name]) as file:
            index = *[slice(None)] * dim, slice(part.start, part.stop)
            tensor: Tensor = file.get_slice(name)[index] if shape else file.get_tensor(name)
        self._check_values(name, tensor)
        self.names_read.add(name)
        return tensor

    def _check_values(self, name: str, tensor: Tensor) -> None:
        if not (tensor.is_floating_point() and tensor.numel()):
            return
        extremes = torch.stack(tensor.aminmax())  # a NaN anywhere makes both NaN
        if not extremes.isfinite().all():
            raise self.tensor_fault(name, "holds a value that is not finite")
        if tensor.ndim == 2 and not extremes.to(self.loaded_as).isfinite().all():
            dtype = str(self.loaded_as).removeprefix("torch.")
            raise self.tensor_fault(name, f"holds a value too large for {dtype}; change dtype")

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        with self._naming_file_errors(path.name), safe_open(path, framework="pt") as file:
            yield file

    @contextmanager
    def _naming_file_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise self._checkpoint.fault(f"cannot read {what}: {first_line(error)}") from error
