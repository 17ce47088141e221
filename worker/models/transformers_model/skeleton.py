"""Builds one of transformers' models on the meta device, and finds the parts that we need.

Only transformers' own classes run. No key of config.json can make it load code from elsewhere.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.common.telemetry.logs import log_level
from nanoserve.worker.loading.config_fields import RawConfig, read, refuse, supported
from nanoserve.worker.loading.readers.safetensors_weights import OTHER_MODALITIES
from nanoserve.worker.loading.transformers_files import build_config
from nanoserve.worker.models.transformers_model.attention import ATTENTION_NAME, MaskRule

_MAX_LAYERS = 4096  # Config classes make lists of the layers before memory is checked.
_DEPTH_KEY = r"(layers?|layers_per_stack|depth|cycles)$"
# These keys, and all that start with "_", choose code to run, or outputs that we do not use.
_DROPPED_KEYS = {
    "attn_implementation",
    "auto_map",
    "backbone",
    "experts_implementation",
    "fusion_config",
    "num_labels",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "quantization_config",
    "return_dict",
    "torchscript",
}
# These fetch kernels while they are built or run, also as a part of another model.
TYPES_THAT_FETCH_CODE = "mra", "rwkv", "sam3_video", "yoso"
# With these values a model depends on its batch or its cache in ways that checks.py cannot see.
_REFUSED_OPTIONS = {"attn_temperature_tuning": True, "recurrent_kv_cache_mode": "last_loop"}


class Skeleton:
    """A model without weights.

    `body` is the part that turns token ids into final hidden states. The rest of `model` makes
    logits of those, and may hold towers for images and sound, which never get weights.
    """

    def __init__(self, raw: RawConfig, dtype: torch.dtype = torch.float32) -> None:
        self.architecture = str(raw["architectures"][0])
        model_class, config_class = _find_classes(self.architecture, raw)
        config = _build_config(model_class, config_class, raw)
        with refusing_failures(self.architecture):
            self.text_config = config.get_text_config(decoder=True)
            _check_design(self.text_config)
            if self.text_config is config and not model_class._can_set_attn_implementation():
                raise unsupported("it does not use transformers' attention interface")
            config._attn_implementation = "eager"  # Towers may know no other.
            self.text_config._attn_implementation = ATTENTION_NAME
            with torch.device("meta"):
                self.model = model_class._from_config(
                    config,
                    dtype=dtype,
                    experts_implementation="eager",
                )
            self.model.eval().requires_grad_(False)
            if self.model.config.is_encoder_decoder:
                raise unsupported("it is an encoder-decoder model")

            names = {module: name for name, module in self.model.named_modules()}
            self.embedding_name = names[self.model.get_input_embeddings()]
            self.head_name = names[self.model.get_output_embeddings()]
        submodels = [name for module, name in names.items() if isinstance(module, PreTrainedModel)]
        holders = [name for name in submodels if is_within(self.embedding_name, name)]
        self.body_name = max(holders, key=len)
        self.body = self.model.get_submodule(self.body_name)
        self._towers = [name for name in submodels if name not in holders]

    def is_for_text(self, name: str) -> bool:
        """Whether generating text may need this module or tensor."""
        if is_within(name, self.body_name):
            return True
        is_in_tower = any(is_within(name, tower) for tower in self._towers)
        return not is_in_tower and not re.search(OTHER_MODALITIES, f"{name}.")

    def body_modules(self) -> list[tuple[str, nn.Module]]:
        return list(self.body.named_modules(prefix=self.body_name))


def is_within(name: str, module_name: str) -> bool:
    return not module_name or f"{name}.".startswith(f"{module_name}.")


def unsupported(problem: str) -> NanoserveError:
    return NanoserveError(Reason.UNSUPPORTED_MODEL, problem)


@contextmanager
def refusing_failures(architecture: str) -> Iterator[None]:
    """Names the architecture in a refusal, and makes one of any error in transformers' code."""
    heading = f"the transformers back end cannot serve {architecture}"
    try:
        with log_level("transformers", logging.CRITICAL):
            yield
    except NanoserveError as error:
        if error.reason != Reason.UNSUPPORTED_MODEL:
            raise
        raise unsupported(f"{heading}: {error}") from error.__cause__
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"its code fails with {type(error).__name__}: {first_line(error)}"
        if isinstance(error, AttributeError) and isinstance(error.obj, MaskRule):
            cause = "it computes with its attention mask"
        raise unsupported(f"{heading}: {cause}") from error


def _find_classes(architecture: str, raw: RawConfig) -> tuple[Any, Any]:
    """Returns the model's class and its config's. Several model types may share a model class."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    with_towers = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model_type = read(raw, "model_type", str, "")
    is_known_type = model_type in transformers.CONFIG_MAPPING
    config_name = transformers.CONFIG_MAPPING[model_type].__name__ if is_known_type else ""
    # A checkpoint from before transformers had its model type names the class in its own code.
    name_in_own_code = config_name.removesuffix("Config") + "ForCausalLM"
    if model_type in causal and architecture.lower() == name_in_own_code.lower():
        architecture = causal[model_type]
    if architecture not in [*causal.values(), *with_towers.values()]:
        problem = f"it is not a causal model of transformers {transformers.__version__}"
        problem += ", and a checkpoint's own code is never run"
        raise unsupported(f"architecture {quote(architecture)} is not supported: {problem}")

    with refusing_failures(architecture):
        model_class = getattr(transformers, architecture)
        config_class = getattr(transformers, config_name or model_class.config_class.__name__)
        # A class for text alone may come with the config of the whole model.
        fitting = config_class, config_class.sub_configs.get("text_config")
        is_listed = architecture in (causal.get(model_type), with_towers.get(model_type))
        if (model_type and not config_name) or not (
            is_listed or model_class.config_class in fitting
        ):
            raise unsupported(f"model_type {quote(model_type)} is that of another model")
    return model_class, config_class


def _build_config(model_class: Any, config_class: Any, raw: RawConfig) -> Any:
    values = config_class._decode_special_floats(_without_dropped_keys(raw))
    config = build_config(config_class.__name__, values)
    is_for_text_alone = model_class.config_class is config_class.sub_configs.get("text_config")
    return config.text_config if is_for_text_alone else config


def _without_dropped_keys(raw: RawConfig) -> dict[str, Any]:
    kept = {}
    for key, value in raw.items():
        if re.search(_DEPTH_KEY, key) and isinstance(value, int) and value > _MAX_LAYERS:
            refuse(quote(key), f"{_MAX_LAYERS} at most", value)
        if key == "model_type" and value in TYPES_THAT_FETCH_CODE:
            raise unsupported(f"model_type {quote(value)} would fetch kernels from the hub")
        # transformers saves an infinity as {"__float__": "Infinity"}.
        is_private = key.startswith("_") and key != "__float__"
        if key not in _DROPPED_KEYS and not is_private:
            kept[key] = _without_dropped_keys(value) if isinstance(value, dict) else value
    return kept


def _check_design(text_config: Any) -> None:
    for layer_type in getattr(text_config, "layer_types", None) or ():
        supported("layer type", layer_type, "full_attention", "sliding_attention")
    for key, value in _REFUSED_OPTIONS.items():
        if getattr(text_config, key, None) == value:
            raise unsupported(f"{key} {quote(value)} is not supported")
