"""Reads the metadata that describes a model's architecture, and refuses what was not read."""

from collections.abc import Mapping
from typing import Any

from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.worker.loading.config_fields import read

# Keys that cannot change an answer, unless the config has a use for them.
_HARMLESS = (
    "vocab_size",  # The embedding's shape tells it.
    "attention.layer_norm_epsilon",  # Our families have only RMSNorms.
    "deepstack_mapping",  # the layers at which Granite adds an image's features
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
)
# Some files describe a vision encoder, although its tensors are in another file.
_HARMLESS_PREFIXES = "vision.", "mm."
# Keys of features that we lack, each with the values that turn the feature off.
_NEUTRAL_VALUES: Mapping[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": ("Meta AI original pth",),
}
# Most keys outside the architecture's own are labels. These change what the tensors mean.
_OTHER_PREFIXES = "adapter.", "prism."


class ArchitectureKeys:
    """The keys that start with the architecture's name, such as llama.block_count."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._metadata = metadata
        self._prefix = f"{architecture}."
        self._keys_read = set(_HARMLESS)

    def get(self, key: str) -> Any:
        """Returns the value unchecked, or None."""
        self._keys_read.add(key)
        return self._metadata.get(self._prefix + key)

    def read(self, key: str, kind: type, default: object = None) -> Any:
        """Returns a value of the given type. A number must be positive."""
        return read({self._prefix + key: self.get(key)}, self._prefix + key, kind, default)

    def read_optional(self, key: str, kind: type) -> Any:
        """Returns None for a number that is absent or zero, which mean the same to llama.cpp."""
        return self.read(key, kind) if self.get(key) else None

    def read_by_layer(self, key: str, num_layers: int, default: int | None = None) -> list[int]:
        """Returns a positive size for each layer. The file may have one for all."""
        sizes = self.get(key)
        if not isinstance(sizes, list):
            return [self.read(key, int, default)] * num_layers
        if len(sizes) != num_layers or not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(key)
        return sizes

    def allow(self, *keys: str) -> None:
        """Accepts any value for keys that cannot change this model's answers."""
        self._keys_read.update(keys)

    def was_read(self, key: str) -> bool:
        return key in self._keys_read

    def expect(self, key: str, value: object) -> None:
        """Refuses the model if the key is there with another value."""
        if self.get(key) not in (None, value):
            raise self.refusal(key)

    def check_all_read(self) -> None:
        for full_key, value in self._metadata.items():
            key = full_key.removeprefix(self._prefix)
            is_known = key in self._keys_read or value in _NEUTRAL_VALUES.get(key, ())
            is_known = is_known or key.startswith(_HARMLESS_PREFIXES)
            if full_key.startswith((self._prefix, *_OTHER_PREFIXES)) and not is_known:
                raise _unsupported(full_key, value)

    def refusal(self, key: str) -> NanoserveError:
        return _unsupported(self._prefix + key, self.get(key))


def _unsupported(key: str, value: object) -> NanoserveError:
    problem = f"{quote(key)} is {quote(value)}, which no built-in family supports"
    return NanoserveError(Reason.UNSUPPORTED_MODEL, f"{problem}; choose another model")
