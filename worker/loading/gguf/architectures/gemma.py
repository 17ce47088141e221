"""Gemma 2 and Gemma 3."""

from dataclasses import replace

from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    refuse_ollama_file,
    shared_fields,
    window_layer_types,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.rope import DEFAULT_THETA
from nanoserve.worker.loading.gguf.tensor_names import TensorLocation, TensorLocator, subtract_one

_GEMMA2_27B_LAYERS = 46
_GEMMA3_27B_LAYERS = 62


def gemma2(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """The first files lack the window and the caps, which are then those of Google's models."""
    fields = _gemma(keys, tensors, _GEMMA2_27B_LAYERS)
    window = keys.read("attention.sliding_window", int, 4096)
    num_layers = fields["num_hidden_layers"]
    return fields | {
        "architectures": ["Gemma2ForCausalLM"],
        "sliding_window": window,
        "layer_types": window_layer_types(keys, num_layers, window, usual_period=2),
        "attn_logit_softcapping": keys.read("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.read("final_logit_softcapping", float, 30.0),
    }


def gemma3(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    # Without this key, the usual default would give wrong positions and no error.
    if keys.get("rope.freq_base") is None:
        refuse_ollama_file("gemma3.rope.freq_base is missing")
    fields = _gemma(keys, tensors, _GEMMA3_27B_LAYERS)
    window = keys.read_optional("attention.sliding_window", int)
    window_theta = keys.read("rope.freq_base_swa", float, DEFAULT_THETA)
    num_layers = fields["num_hidden_layers"]
    return fields | {
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": window,
        "layer_types": window_layer_types(keys, num_layers, window, usual_period=6),
        "final_logit_softcapping": keys.read_optional("final_logit_softcapping", float),
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": window_theta},
        },
    }


def _gemma(keys: ArchitectureKeys, tensors: Tensors, layers_of_27b: int) -> Fields:
    fields = shared_fields(keys, tensors)
    # The file lacks the scale of attention. llama.cpp knows the one exception by its depth.
    scalar = fields["head_dim"]
    if fields["num_hidden_layers"] == layers_of_27b:
        scalar = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {"hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": scalar}


class GemmaLocator(TensorLocator):
    """Gemma adds 1 to its norms' weights as it runs, and the converter does so beforehand."""

    def locate(self, name: str) -> TensorLocation:
        location = super().locate(name)
        return replace(location, restore=subtract_one) if name.endswith("norm.weight") else location
