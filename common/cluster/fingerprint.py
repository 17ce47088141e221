"""What makes two models the same one. Work is continued or pooled only under one fingerprint.

A fingerprint is a digest of named parts. Workers compute those of the checkpoint and of their
settings (worker/loaded_model.py), and routers add those of their own settings.
"""

import hashlib
import json
from collections.abc import Mapping

_ADAPTER_MARK = "+"


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model_fingerprint(parts: Mapping[str, str]) -> str:
    return f"fp_{digest(dict(parts))}"


def with_adapter(fingerprint: str, adapter_digest: str) -> str:
    """The fingerprint of a model under an adapter; the model's own if the digest is empty."""
    return f"{fingerprint}{_ADAPTER_MARK}{adapter_digest[:16]}" if adapter_digest else fingerprint


def without_adapter(fingerprint: str) -> str:
    return fingerprint.partition(_ADAPTER_MARK)[0]
