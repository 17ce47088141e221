"""Fingerprints, which tell whether two servers hold exactly the same model.

Replicas share traffic, and a stream or a batch is resumed, only if the fingerprints are equal.
A fingerprint is a digest of named parts. Workers compute the parts for the checkpoint and for their
settings, and routers add the parts for their own settings.
"""

import hashlib
import json
from collections.abc import Mapping

_ADAPTER_SEPARATOR = "+"


def digest(value: object) -> str:
    """A short hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model_fingerprint(parts: Mapping[str, str]) -> str:
    return f"fp_{digest(dict(parts))}"


def with_adapter(fingerprint: str, adapter_digest: str) -> str:
    """The fingerprint of a model with a LoRA adapter. An empty digest means no adapter."""
    if not adapter_digest:
        return fingerprint
    return f"{fingerprint}{_ADAPTER_SEPARATOR}{adapter_digest[:16]}"


def without_adapter(fingerprint: str) -> str:
    return fingerprint.partition(_ADAPTER_SEPARATOR)[0]
