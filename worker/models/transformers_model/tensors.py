"""Finds a model's tensors in a checkpoint, with the renamings and conversions of transformers.

Many checkpoints store their tensors under other names than the model's, or split or joined.
"""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from nanoserve.kernels.quantized import Weight, dequantize
from nanoserve.worker.distributed.shards import Shard
from nanoserve.worker.models.parts import Parts
from nanoserve.worker.models.transformers_model.skeleton import Skeleton

# The conversions that only stack separate experts, and perhaps join their gate and up projections.
_STACKINGS = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]


@dataclass
class _Conversion:
    """Stored tensors from which one of transformers' converters makes some of the model's."""

    converter: Any
    first_target: str
    # The stored names in order, by the converter's pattern that they match.
    sources: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class StoredTensors:
    """Reads tensors by the names that the model gives them."""

    def __init__(self, parts: Parts, skeleton: Skeleton) -> None:
        self._parts = parts
        self._model = skeleton.model
        self._shapes = {name: tuple(each.shape) for name, each in self._model.state_dict().items()}
        # Random weights list no tensors, and have any that is asked for.
        self._stored_shapes = parts.weights.stored_shapes() or self._shapes
        self._stored_names: dict[str, str] = {}  # of the tensors that need no conversion
        self._conversions: dict[str, _Conversion] = {}
        self._last_converted: dict[str, Tensor] = {}

        for stored_name, name, converter, pattern in self._match_names():
            if not skeleton.is_for_text(name):
                parts.ignore(f"^{re.escape(stored_name)}$")
            elif converter is None:
                self._stored_names[name] = stored_name
            else:
                conversion = self._conversions.setdefault(name, _Conversion(converter, name))
                conversion.sources[pattern].append(stored_name)
                first_pattern, *other_patterns = converter.target_patterns
                for other in other_patterns:
                    self._conversions[name.replace(first_pattern, other)] = conversion

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names or name in self._conversions

    def is_converted(self, name: str) -> bool:
        return name in self._conversions

    def stored_name(self, name: str) -> str:
        """For a tensor that the checkpoint lacks, this is the name under which it is missed."""
        return self._stored_names.get(name, name)

    def source_of(self, name: str) -> str:
        """The tensor to read for this one. Of tensors that are tied, any one may be stored."""
        ties = self._model.all_tied_weights_keys
        original = ties.get(name, name)
        candidates = [name, original, *(each for each in ties if ties[each] == original)]
        return next((each for each in candidates if each in self), name)

    def stored_module(self, module: str) -> str | None:
        """The checkpoint's name for a module, if it stores its weight and bias unconverted."""
        weight = self._stored_names.get(f"{module}.weight", "")
        stored = weight.removesuffix(".weight")
        has_bias = f"{module}.bias" in self._shapes
        if stored == weight or (
            has_bias and self._stored_names.get(f"{module}.bias") != f"{stored}.bias"
        ):
            return None
        return stored

    def read(self, name: str) -> Tensor:
        """Reads a whole tensor as floats. It may be a view of the mapped file."""
        if name not in self._conversions:
            # The reader reports a tensor that is missing, or has another shape.
            return self._read_stored(self.stored_name(name), self._shapes[name])
        if name not in self._last_converted:
            self._last_converted = self._convert(self._conversions[name])
        tensor = self._last_converted[name]
        if tensor.shape != self._shapes[name]:
            raise ValueError(f"{name} is {list(tensor.shape)}, not {list(self._shapes[name])}")
        return tensor

    def read_expert(self, name: str, index: int, outputs: Shard, inputs: Shard) -> Weight:
        """Reads a shard of one matrix of [experts, outputs, inputs], quantized if it is stored so.

        The shard must not have rows of both a gate and an up projection.
        """
        count = self._shapes[name][0]
        if name not in self._conversions:
            stored_name = self.stored_name(name)
            return self._parts.stacked_projection(stored_name, index, count, outputs, inputs)
        if separate := self._separate_experts(name):
            size = outputs.total // len(separate)
            projection, first_row = divmod(outputs.part.start, size)
            rows = Shard(range(first_row, first_row + len(outputs.part)), size)
            return self._parts.projection(separate[projection][index], rows, inputs)
        return select(self.read(name)[index], outputs, inputs)

    def allow_unread(self, name: str) -> None:
        """Lets the stored parts of a tensor stay unread, because other ranks hold some of them."""
        if conversion := self._conversions.get(name):
            stored_names = itertools.chain(*conversion.sources.values())
            self._parts.ignore(f"^({'|'.join(map(re.escape, stored_names))})$")

    def _match_names(self) -> Iterator[tuple[str, str, Any, Any]]:
        """Yields each stored name with the model's, its converter and the pattern that matched."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        for stored_name in sorted(self._stored_shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                stored_name, renamings, converters, prefix, self._shapes
            )
            is_own_name = stored_name in self._shapes
            if is_own_name and (name not in self._shapes or self._stored_shapes is self._shapes):
                yield stored_name, stored_name, None, None
            elif name in self._shapes:
                yield stored_name, name, converter_of[pattern] if pattern else None, pattern

    def _separate_experts(self, name: str) -> list[list[str]]:
        """The stored names by projection and expert, if the conversion only stacks matrices."""
        conversion = self._conversions[name]
        converter = conversion.converter
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        separate = [conversion.sources.get(pattern, []) for pattern in converter.source_patterns]
        is_complete = all(len(names) == self._shapes[name][0] for names in separate)
        return separate if steps in _STACKINGS and is_complete else []

    def _convert(self, conversion: _Conversion) -> dict[str, Tensor]:
        target = conversion.first_target
        converter = copy.deepcopy(conversion.converter)
        for pattern, stored_names in conversion.sources.items():
            for name in stored_names:
                tensor = self._read_stored(name, self._stored_shapes[name])
                converter.add_tensor(target, name, pattern, tensor)
        converted = converter.convert(target, model=self._model, config=self._model.config)
        return {
            name: each[0] if isinstance(each, list) else each for name, each in converted.items()
        }

    def _read_stored(self, name: str, shape: tuple[int, ...]) -> Tensor:
        weights = self._parts.weights
        if weights.is_quantized and len(shape) == 2:
            rows, columns = shape
            return dequantize(
                weights.read_matrix(name, (rows, columns), range(rows), range(columns))
            )
        if weights.is_quantized and len(shape) == 3:
            count, rows, columns = shape
            matrices = [
                weights.read_stacked_matrix(
                    name, (count, rows, columns), index, range(rows), range(columns)
                )
                for index in range(count)
            ]
            return torch.stack([dequantize(matrix) for matrix in matrices])
        return weights.read(name, shape, range(shape[0] if shape else 1))


def select(matrix: Tensor, outputs: Shard, inputs: Shard) -> Tensor:
    return matrix[outputs.part.start : outputs.part.stop, inputs.part.start : inputs.part.stop]
