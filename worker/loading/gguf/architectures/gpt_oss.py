"""OpenAI's gpt-oss."""

from typing import ClassVar

from nanoserve.worker.loading.gguf.architectures.shared import (
    Fields,
    expert_counts,
    shared_fields,
    window_layer_types,
)
from nanoserve.worker.loading.gguf.header import Tensors
from nanoserve.worker.loading.gguf.metadata import ArchitectureKeys
from nanoserve.worker.loading.gguf.tensor_names import TensorLocator


def gpt_oss(keys: ArchitectureKeys, tensors: Tensors) -> Fields:
    """A file does not record the constants of the activation, so they are OpenAI's."""
    fields = shared_fields(keys, tensors) | expert_counts(keys)
    keys.expect("expert_feed_forward_length", fields["intermediate_size"])
    rope = fields["rope_parameters"]
    if rope["rope_type"] == "yarn":
        # Most files are older than this key, and the model differs from YaRN's usual default.
        rope["truncate"] = keys.read("rope.scaling.yarn_truncate", bool, False)
    window = keys.read("attention.sliding_window", int)
    num_layers = fields["num_hidden_layers"]
    return fields | {
        "architectures": ["GptOssForCausalLM"],
        "sliding_window": window,
        "layer_types": window_layer_types(keys, num_layers, window, usual_period=2),
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    }


class GptOssLocator(TensorLocator):
    """The outputs of the gate and up projections alternate in transformers, but not in a file."""

    _RENAMED: ClassVar = {
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.experts.gate_proj_bias": "ffn_gate_exps.bias",
        "mlp.experts.up_proj_bias": "ffn_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }

    def gate_and_up_outputs(self, outputs: int) -> tuple[range, range]:
        return range(0, outputs, 2), range(1, outputs, 2)
