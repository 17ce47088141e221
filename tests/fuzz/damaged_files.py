"""Damages one file of a checkpoint, by the structure of its format."""

import json
import math
import struct

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save

from tests.fuzz.mutations import (
    ODD_FLOATS,
    JsonMutator,
    damage_bytes,
    damage_text,
    similar_value,
)

_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
_DTYPES += [torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint16, torch.bool]
_DTYPES += [torch.float8_e5m2, torch.complex64]
_JINJA = [
    "{{",
    "}}",
    "{%",
    "%}",
    "{% endfor %}",
    "{{ 1 / 0 }}",
    "{{ m.x.y }}",
    "\0",
    "{#",
    "(" * 999,
]
_IN_NAMES = [".", "9", "-1", "9" * 5000, ".bias", "\n", "²"]
_MUTATE_HEADER = JsonMutator([])


def damage_file(rng, path, mutate_json, notes):
    notes.append(path.name)
    data = path.read_bytes()
    chance = rng.random()
    if chance < 0.03:
        data = None
        notes.append("is missing")
    elif chance < 0.1 or path.suffix not in (".json", ".safetensors", ".jinja"):
        data = damage_bytes(rng, data, within=rng.choice([16, 4000, None]))
        notes.append("has other bytes")
    elif path.suffix == ".json":
        data = json.dumps(mutate_json(rng, json.loads(data), notes)).encode()
    elif path.suffix == ".jinja":
        data = damage_text(rng, data.decode(), _JINJA).encode()
        notes.append(data)
    elif chance < 0.25:
        data = _damage_safetensors_header(rng, data, notes)
    else:
        tensors = dict(sorted(load_file(path).items()))
        _damage_tensor(rng, tensors, notes)
        data = save(tensors, {"format": "pt"})
    # A model may still have the old file mapped, so it is replaced and not overwritten.
    path.unlink()
    if data is not None:
        path.write_bytes(data)


def _damage_safetensors_header(rng, data, notes):
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.dumps(_MUTATE_HEADER(rng, json.loads(data[8:end]), notes)).encode()
    return struct.pack("<Q", len(header)) + header + data[end:]


def _damage_tensor(rng, tensors, notes):
    """Each kind of tensor is as likely as another, so scales and zero points get their turn."""
    ending = rng.choice(sorted({name.rpartition(".")[2] for name in tensors}))
    name = rng.choice([name for name in tensors if name.endswith(ending)])
    tensor = tensors.pop(name)
    action = rng.choice(
        ["drop", "rename", "copy", "dtype", "dtype", "shape", "shape", "value", "value"]
    )
    notes += [name, action]
    if action in ("rename", "copy"):
        if action == "copy":
            tensors[name] = tensor.clone()
        name = damage_text(rng, name, _IN_NAMES)
    elif action == "dtype":
        tensor = tensor.to(torch.float32).to(rng.choice(_DTYPES))
    elif action == "shape":
        tensor = _reshaped(rng, tensor)
    elif action == "value":
        tensor = _with_odd_value(rng, tensor, notes)
    if action != "drop":
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        notes += [name[:100], tensor.dtype, list(tensor.shape)]


def _reshaped(rng, tensor):
    tensor = torch.atleast_1d(tensor)
    flat = tensor.flatten()
    others = [
        flat,
        flat[0],
        flat[:1],
        flat[:2],
        tensor[None],
        tensor[..., None],
        tensor.transpose(0, -1),
    ]
    others += [tensor[:0], tensor[1:], tensor[..., 1:], tensor[..., :0], tensor[..., :1]]
    others += [tensor[: len(tensor) // 2], torch.cat([tensor] * 2), torch.cat([tensor] * 2, -1)]
    return rng.choice(others)


def _with_odd_value(rng, tensor, notes):
    if tensor.is_floating_point():
        value = torch.tensor(rng.choice(ODD_FLOATS), dtype=torch.float64)
    else:
        limits = torch.iinfo(tensor.dtype)
        value = torch.tensor(rng.choice([0, 1, -1, 3, limits.min, limits.max]))
    flat = tensor.clone().flatten()
    flat[rng.choice([slice(None), rng.randrange(len(flat))])] = value.to(tensor.dtype)
    notes.append(value.item())
    return flat.view(tensor.shape)


def damage_gguf_metadata(rng, metadata, further_keys, notes):
    """Changes one entry to a value that the format can hold. `further_keys` may be added."""
    known = further_keys | metadata
    key = rng.choice(list(rng.choice([metadata, metadata, further_keys])))
    old = known[key]
    chance = rng.random()
    if chance < 0.15:
        new = None if key in metadata else old
    elif chance < 0.4:
        new = rng.choice([True, 1, -1, 2.5, math.nan, "", "a", [1, 2], [0.5], ["a"], [True], [[1]]])
    elif isinstance(old, list) and chance < 0.85:
        new = old.copy()
        index = rng.choice([0, -1, rng.randrange(len(old))])
        new[index] = _storable(rng.choice([similar_value(rng, old[index]), rng.choice(old)]))
        notes += [index, ascii(new[index])[:100]]
    else:
        new = _storable(similar_value(rng, old))
    metadata[key] = new if new != [] else None
    notes += [key, ascii(new)[:100]]


def _storable(value):
    """The `gguf` package writes 32-bit numbers and UTF-8."""
    if isinstance(value, str):
        return value.replace("\ud800", "?")
    if isinstance(value, float) and math.isfinite(value):
        return min(value, 1e38)
    return min(value, 2**31 - 1) if type(value) is int else value


def damage_gguf_tensor(rng, tensors, notes):
    name = rng.choice(list(tensors))
    data, tensor_type = tensors.pop(name)
    action = rng.choice(["drop", "rename", "type", "type", "shape", "shape", "value", "value"])
    if action == "rename":
        name = damage_text(rng, name, _IN_NAMES)
    elif action == "type":
        shape = gguf.dequantize(data, tensor_type).shape
        fitting = [
            kind for kind, (size, _) in gguf.GGML_QUANT_SIZES.items() if shape[-1] % size == 0
        ]
        tensor_type = rng.choice(fitting)
        data = np.zeros(gguf.quant_shape_to_byte_shape(shape, tensor_type), np.uint8)
    elif action == "shape":
        others = [data[None], data.reshape(-1), np.concatenate([data] * 2, -1), data[:0]]
        data = rng.choice([*others, np.concatenate([data] * 2), data[1:], data[:1]])
    elif action == "value":
        data = data.copy()
        stored = data.reshape(-1).view(np.uint8)
        stored[: rng.choice([4, 64, len(stored)])] = rng.choice([0, 0x7B, 0x7F, 0x80, 0xFF])
    if action != "drop":
        tensors[name] = np.ascontiguousarray(data), tensor_type
    notes += [name, action, tensor_type.name, data.shape]
