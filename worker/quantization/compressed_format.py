"""How compressed-tensors stores a quantized matrix, and how config.json describes it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nanoserve.kernels.quantized import QuantizedWeight, round_to_int8
from nanoserve.kernels.rounding import INT4_GROUP_SIZE, MIN_CODE


@dataclass(frozen=True)
class StorageScheme:
    """One entry of `config_groups`: a way to store matrices."""

    bits: int
    group_size: int = 0  # It must divide the inputs. 0 means one scale for each output.
    is_packed: bool = True  # Whether several codes share an int32.


INT8 = StorageScheme(8, is_packed=False)
PACKED_INT8 = StorageScheme(8)
INT4 = StorageScheme(4, INT4_GROUP_SIZE)


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors that stand for one matrix in a checkpoint."""

    scheme: StorageScheme
    tensors: dict[str, Tensor]  # by what their names add to the matrix's name

    def split(self, count: int) -> list["StoredMatrix"]:
        """Cuts a packed matrix into `count` matrices, each with an equal share of the rows."""
        outputs, inputs = self.tensors["_shape"].tolist()
        size = outputs // count
        matrices = []
        for start in range(0, outputs, size):
            # safetensors refuses tensors that share memory, so each is a copy.
            tensors = {
                key: each[start : start + size].clone() for key, each in self.tensors.items()
            }
            tensors["_shape"] = torch.tensor([size, inputs])
            matrices.append(StoredMatrix(self.scheme, tensors))
        return matrices

    def as_stack(self, count: int) -> "StoredMatrix":
        """The matrices of `split`, with a first dimension for them in each tensor."""
        tensors = [matrix.tensors for matrix in self.split(count)]
        stacks = {key: torch.stack([each[key] for each in tensors]) for key in self.tensors}
        return StoredMatrix(self.scheme, stacks)


def store_int8(weight: Tensor, scheme: StorageScheme) -> StoredMatrix:
    """Rounds to nearest, and gives the scales the weight's dtype."""
    rounded = round_to_int8(weight)
    codes = rounded.codes
    tensors = {"_scale": rounded.scales[0].values.to(weight.dtype)}
    if not scheme.is_packed:
        return StoredMatrix(scheme, tensors | {"": codes})
    # The packed format has four codes in an int32, each offset by 128.
    words = functional.pad(codes ^ -128, (0, -codes.shape[1] % 4)).view(torch.int32)
    return StoredMatrix(scheme, tensors | {"_packed": words, "_shape": torch.tensor(codes.shape)})


def store_int4(weight: QuantizedWeight) -> StoredMatrix:
    """The packed format has eight codes in an int32, each offset by 8, with the first lowest."""
    unsigned = (weight.codes - MIN_CODE).view(torch.uint8)
    pairs = unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    tensors = {
        "_packed": pairs.view(torch.int32).cpu(),
        "_scale": weight.scales[0].values.cpu(),
        "_shape": torch.tensor(weight.codes.shape),
    }
    return StoredMatrix(INT4, tensors)


def describe(targets: Mapping[StorageScheme, list[str]], ignored: Iterable[str]) -> dict[str, Any]:
    """The `quantization_config`. `targets` maps each scheme to its modules.

    It describes only the weights, because the library would quantize activations more coarsely.
    """
    groups = [_describe_group(scheme, modules) for scheme, modules in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(ignored),
    }


def _describe_group(scheme: StorageScheme, modules: list[str]) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "num_bits": scheme.bits,
        "type": "int",
        "symmetric": True,
        "strategy": "channel",
    }
    if scheme.group_size:
        weights |= {"strategy": "group", "group_size": scheme.group_size}
    format_name = "pack-quantized" if scheme.is_packed else "int-quantized"
    return {"format": format_name, "targets": modules, "weights": weights}
