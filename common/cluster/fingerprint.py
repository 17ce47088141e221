"""What makes two models the same one. Work is continued or pooled only under one fingerprint.

A fingerprint is a digest of named terms. Routers and workers both compute the terms of the small
files, and compare them. Workers add those of the weights, and routers those of their settings.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.models.config import ModelConfig

# Raise this when a release changes the logits that the same files and settings give.
NUMERICS_VERSION = 1

_ADAPTER_MARK = "+"
# These keys only describe the program that saved the file.
_BOOKKEEPING_KEYS = "transformers_version", "_from_model_config"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_terms(checkpoint: Checkpoint, config: ModelConfig) -> dict[str, str]:
    """A digest for each kind of small file. It is taken of the text, not of its encoding."""
    raw_config = checkpoint.read_json("config.json")
    # Only the values that the decoder uses count. A plug-in may use any key.
    used_values = {name: value for name, value in asdict(config).items() if value}
    tokenizer_config = checkpoint.read_json("tokenizer_config.json")
    embedded_template = tokenizer_config.pop("chat_template", None)
    generation_config = checkpoint.generation_settings()
    for key in _BOOKKEEPING_KEYS:
        generation_config.pop(key, None)
    parts = {
        "model config": used_values if config.is_built_in else raw_config,
        "tokenizer": [
            checkpoint.read_text("tokenizer.json"),  # parsing it would take a second
            checkpoint.read_json("added_tokens.json"),
            tokenizer_config,
            checkpoint.read_json("special_tokens_map.json"),
        ],
        "chat template": checkpoint.read_text("chat_template.jinja") or embedded_template,
        "generation config": [generation_config, raw_config.get("eos_token_id")],
    }
    return {name: digest(part) for name, part in parts.items()}


def model_fingerprint(terms: Mapping[str, str]) -> str:
    return f"fp_{digest(dict(terms))}"


def with_adapter(fingerprint: str, adapter_digest: str) -> str:
    """The fingerprint of a model under an adapter; the model's own if the digest is empty."""
    return f"{fingerprint}{_ADAPTER_MARK}{adapter_digest[:16]}" if adapter_digest else fingerprint


def without_adapter(fingerprint: str) -> str:
    return fingerprint.partition(_ADAPTER_MARK)[0]
