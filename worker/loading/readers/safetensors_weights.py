"""Reads floating-point tensors from safetensors files."""

import copy
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanoserve.common.config.files import file_state
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.kernels.quantized import Weight
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.loading.readers.file_digests import digest_files
from nanoserve.worker.loading.weights import Weights

FLOAT_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# The towers that encode images and sound, and the projectors that lead to the language model.
OTHER_MODALITIES = (
    r"(^|\.)((vision|audio|image)_"
    r"(tower|model|encoder|embedder|backbone|adapter|projector|projection)"
    r"|multi_?modal_projector|mm_projector|embed_(vision|audio)|vision_embed_tokens)\."
    # These names could mean something else inside a layer.
    r"|^(model\.)?(language_model\.)?"
    r"(visual|projector|connector|aligner|perceiver|image_newline)(\.|$)"
)
# Scales for activations and the KV cache, which we compute at run time.
RUN_TIME_SCALES = r"(\.(input|output|q|k|v|kv)|[._]activation)_(scale|global_scale|zero_point)$"
# Tensors that a model may leave unread.
_HARMLESS = (
    # Buffers that older versions of transformers saved, and that follow from the config.
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$",
    r"\.(attn|attention)\.(bias|masked_bias)$",
    # Modules that play no part in generating text.
    r"(^|\.)v_head\.",
    OTHER_MODALITIES,
    RUN_TIME_SCALES,
    r"(\.weight|_proj)_shape$",  # that of a packed matrix
)
_HARMLESS_IF_ZERO = r"\.(bias|weight_zero_point)$"
# Closing a file unmaps the pages that were read, which keeps the peak memory low. But opening it
# again parses its header, which lists 75,000 tensors for some quantized MoE models. So a file stays
# open until this many bytes have been read for each tensor in it.
_BYTES_PER_HEADER_ENTRY = 4096


class SafetensorsWeights(Weights):
    """Reads only the slices that a rank needs, and checks each tensor's shape and values."""

    def __init__(self, files: ModelFiles, paths: Sequence[Path]) -> None:
        self._files = files
        # These three are by tensor name. A type is safetensors' name for it, such as BF16.
        self._paths: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._names_read: set[str] = set()
        self._expected_dtype = torch.float32
        self._stack_indices: dict[str, int] = {}  # by tensor name; see `_select_expert`
        self._open_files: dict[Path, Any] = {}
        self._bytes_until_closing: dict[Path, int] = {}
        with self._naming_file_errors("its weights"):
            self._file_states = {path: file_state(path) for path in paths}
        for path in paths:
            with self._naming_file_errors(path.name), safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118  (the file is not iterable)
                    stored = file.get_slice(name)
                    self._paths[name] = path
                    self._types[name] = stored.get_dtype()
                    self.shapes[name] = tuple(stored.get_shape())
        self._tensor_counts = Counter(self._paths.values())

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def stored_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return self.shapes

    def stored_dtype(self) -> torch.dtype:
        """The type of the first floating-point matrix."""
        for name, stored_type in self._types.items():
            if len(self.shapes[name]) == 2 and stored_type in FLOAT_TYPES:
                return FLOAT_TYPES[stored_type]
        return torch.bfloat16

    def estimate_bytes(self) -> int:
        harmless = re.compile("|".join(_HARMLESS))
        names = [name for name in self.shapes if not harmless.search(name)]
        return sum(math.prod(self.shapes[name]) * _bits(self._types[name]) for name in names) // 8

    def expect_dtype(self, dtype: torch.dtype) -> None:
        self._expected_dtype = dtype

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        part: range,
        dim: int = 0,
        types: Collection[str] = FLOAT_TYPES,
    ) -> Tensor:
        """The result may be a view of the mapped file, which stays mapped while it is in use."""
        if name not in self.shapes:
            raise self._files.fault(f"tensor {name} is missing")
        where = f"{self._paths[name].name}: {name}"
        if self._types[name] not in types:
            problem = f"{where} is {self._types[name]}; supported: {', '.join(types)}"
            raise self._files.fault(problem, Reason.UNSUPPORTED_MODEL)
        if self.shapes[name] != shape:
            problem = f"{where} is {list(self.shapes[name])}; config.json implies {list(shape)}"
            raise self._files.fault(problem)
        tensor = self._load(name)
        if shape:
            tensor = tensor[(slice(None),) * dim + (slice(part.start, part.stop),)]
        self._check_values(name, tensor)
        self._names_read.add(name)
        return tensor

    def read_stacked_matrix(
        self,
        name: str,
        shape: tuple[int, int, int],
        index: int,
        rows: range,
        columns: range,
        transposed: bool = False,
    ) -> Weight:
        codes_name = self._codes_name(name)
        if codes_name not in self.shapes:
            raise self._files.fault(f"tensor {name} is missing")
        if transposed:
            # No format says on which side of a transposed matrix its scales lie.
            if self._types[codes_name] not in FLOAT_TYPES:
                problem = f"{codes_name} is {self._types[codes_name]}"
                advice = "this family's stacked experts must be floats, or in mxfp4"
                raise self._files.fault(f"{problem}; {advice}", Reason.UNSUPPORTED_MODEL)
            return super().read_stacked_matrix(name, shape, index, rows, columns, transposed)
        stored_shape = self.shapes[codes_name]
        is_stack = len(stored_shape) == 3 and stored_shape[0] == shape[0]
        if not is_stack or (self._types[codes_name] in FLOAT_TYPES and stored_shape != shape):
            problem = f"is {list(stored_shape)}; config.json implies {list(shape)}"
            raise self._tensor_fault(codes_name, problem)
        expert = self._select_expert(name, shape[0], index)
        return expert.read_matrix(name, shape[1:], rows, columns)

    def check_all_used(self, layers_elsewhere: Collection[int], ignored: Collection[str]) -> None:
        unused = []
        for name in sorted(self.shapes.keys() - self._names_read):
            layer = re.search(r"(?:^|\.)layers\.(\d{1,9})\.", name)
            if layer and int(layer[1]) in layers_elsewhere:
                continue
            if any(re.search(pattern, name) for pattern in (*_HARMLESS, *ignored)):
                continue
            if re.search(_HARMLESS_IF_ZERO, name) and not self._load(name).float().any():
                continue
            unused.append(name)
        self._open_files.clear()
        if unused:
            others = f", nor {len(unused) - 1:,} more" if len(unused) > 1 else ""
            problem = f"is not used by the model that config.json describes{others}"
            raise self._tensor_fault(unused[0], problem)

    def digest(self) -> str:
        states = self._file_states
        with self._naming_file_errors("its weights"):
            digest = digest_files(list(states))
            changed = [path for path, state in states.items() if file_state(path) != state]
        if changed:
            raise self._files.fault(f"{changed[0].name} changed while it was being loaded")
        return digest

    def _codes_name(self, name: str) -> str:
        """The stored tensor that has a matrix's values, or its codes if it is quantized."""
        return name

    def _select_expert(self, name: str, num_experts: int, index: int) -> Self:
        """Returns a reader in which the stack `name` and its scales are those of one expert.

        It shares the open files and the record of what was read with this reader.
        """
        prefix = name.removesuffix("weight")
        related = {each: shape for each, shape in self.shapes.items() if each.startswith(prefix)}
        stacks = {each: shape[1:] for each, shape in related.items() if shape[:1] == (num_experts,)}
        expert = copy.copy(self)
        expert.shapes = related | stacks
        expert._stack_indices = dict.fromkeys(stacks, index)
        return expert

    def _load(self, name: str) -> Tensor:
        """Returns a view of the mapped file. Only the pages that are then used are read."""
        path = self._paths[name]
        with self._naming_file_errors(path.name):
            if path not in self._open_files:
                self._open_files[path] = safe_open(path, framework="pt")
                allowance = self._tensor_counts[path] * _BYTES_PER_HEADER_ENTRY
                self._bytes_until_closing[path] = allowance
            tensor: Tensor = self._open_files[path].get_tensor(name)
        if name in self._stack_indices:
            tensor = tensor[self._stack_indices[name]]
        self._bytes_until_closing[path] -= tensor.nbytes
        if self._bytes_until_closing[path] < 0:
            del self._open_files[path]
        return tensor

    def _check_values(self, name: str, tensor: Tensor) -> None:
        if tensor.numel() == 0:
            return
        if tensor.dtype == torch.float8_e4m3fn:
            # This type has no infinity, and its two NaNs are the bytes 0x7F and 0xFF.
            if tensor.view(torch.int8).max() == 0x7F or tensor.view(torch.uint8).max() == 0xFF:
                raise self._tensor_fault(name, "holds a value that is not finite")
            return
        if tensor.dtype not in FLOAT_TYPES.values():
            return
        extremes = torch.stack(tensor.aminmax())  # a NaN anywhere makes both NaN
        if not extremes.isfinite().all():
            raise self._tensor_fault(name, "holds a value that is not finite")
        # Vectors stay in float32, so only matrices can overflow.
        if tensor.ndim >= 2 and not extremes.to(self._expected_dtype).isfinite().all():
            dtype = str(self._expected_dtype).removeprefix("torch.")
            raise self._tensor_fault(name, f"holds a value too large for {dtype}; change dtype")

    def _tensor_fault(self, name: str, problem: str) -> NanoserveError:
        return self._files.fault(f"{self._paths[name].name}: {quote(name)} {problem}")

    @contextmanager
    def _naming_file_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            raise self._files.fault(f"cannot read {what}: {first_line(error)}") from error


def _bits(stored_type: str) -> int:
    """The width is the first number in a type's name, such as F8_E4M3. Only BOOL has none."""
    number = re.search(r"\d+", stored_type)
    return int(number[0]) if number else 8
