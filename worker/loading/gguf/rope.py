"""Gives transformers' `rope_parameters` for the RoPE that a GGUF file describes."""

import math
from typing import Any

import gguf
import numpy as np

from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys

# The converter stores Llama 3's scaling as a divisor for each frequency, without its parameters.
_FREQUENCY_FACTORS = "rope_freqs.weight"
_LONG_FACTORS = "rope_factors_long.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
ROPE_TENSORS = _FREQUENCY_FACTORS, _LONG_FACTORS, _SHORT_FACTORS

DEFAULT_THETA = 10_000.0
_MAX_FACTORS = 4096


def read_rope_parameters(keys: ArchitectureKeys, tensors: Tensors) -> dict[str, Any]:
    """It uses every tensor of ROPE_TENSORS that the file has."""
    kind = keys.read("rope.scaling.type", str, "linear")
    old_factor = keys.read_optional("rope.scale_linear", float)
    factor = keys.read_optional("rope.scaling.factor", float) or old_factor or 1.0
    context_length = keys.read("context_length", int)
    original_length = keys.read_optional("rope.scaling.original_context_length", int)
    original_length = original_length or context_length

    parameters: dict[str, Any]
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise keys.refusal("rope.scaling.type")
    # Phi-3's files have the factors, but no type.
    if kind == "longrope" or _LONG_FACTORS in tensors or _SHORT_FACTORS in tensors:
        if factor != 1:
            raise keys.refusal("rope.scaling.factor")
        parameters = {
            "rope_type": "longrope",
            "original_max_position_embeddings": original_length,
            "attention_factor": keys.read("rope.scaling.attn_factor", float, 1.0),
            "long_factor": _read_factors(tensors, _LONG_FACTORS),
            "short_factor": _read_factors(tensors, _SHORT_FACTORS),
        }
    elif kind == "yarn":
        parameters = _yarn(keys, factor, original_length)
    elif kind == "linear" and factor != 1:
        parameters = {"rope_type": "linear", "factor": factor}
    else:
        parameters = {"rope_type": "default"}

    parameters["rope_theta"] = keys.read("rope.freq_base", float, DEFAULT_THETA)
    if _FREQUENCY_FACTORS in tensors:
        parameters["frequency_factors"] = _read_factors(tensors, _FREQUENCY_FACTORS)
    return parameters


def _yarn(keys: ArchitectureKeys, factor: float, original_length: int) -> dict[str, Any]:
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    # The converter writes either transformers' attention_factor here, which replaces the magnitude,
    # or vLLM's attn_factor, which both transformers and llama.cpp ignore. The first is above 1 and
    # the second is not, as in DeepSeek's distillation of Qwen3.
    stored_magnitude = keys.read("rope.scaling.yarn_attn_factor", float, magnitude)
    if stored_magnitude > 1:
        magnitude = stored_magnitude
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length,
        "attention_factor": magnitude * keys.read("rope.scaling.attn_factor", float, 1.0),
        "beta_fast": keys.read("rope.scaling.yarn_beta_fast", float, 32.0),
        "beta_slow": keys.read("rope.scaling.yarn_beta_slow", float, 1.0),
        "truncate": keys.read("rope.scaling.yarn_truncate", bool, True),
    }


def _read_factors(tensors: Tensors, name: str) -> list[float]:
    if name not in tensors:
        message = f"longrope needs the tensor {name}, which is missing; use the model's safetensors"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message)
    tensor = tensors[name]
    is_short_vector = len(tensor.shape) == 1 and tensor.shape[0] <= _MAX_FACTORS
    if tensor.type != gguf.GGMLQuantizationType.F32 or not is_short_vector:
        message = f"tensor {name} must be a vector in F32, with a number for each frequency"
        raise NanoserveError(Reason.BAD_CHECKPOINT, message)
    factors = np.fromfile(tensor.path, "<f4", tensor.shape[0], offset=tensor.offset)
    return [float(factor) for factor in factors]
