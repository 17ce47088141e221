"""What services must agree on before they work together."""

import hashlib
import json
from collections.abc import Mapping

from nanoserve.common.checkpoint import Checkpoint
from nanoserve.common.errors import quote
from nanoserve.protos.worker_pb2 import Capabilities, Plan

# Of the two inner protos. Each version must work with the one before it.
PROTOCOL_VERSION = 1

# In a step's result, in place of a token.
NOT_FINITE, GRAMMAR_FAILED, GRAMMAR_PENDING = -1, -2, -3


def model_terms(checkpoint: Checkpoint) -> dict[str, str]:
    parts = {
        # The file's content, because our reading of it may change from release to release.
        "model config": json.dumps(checkpoint.read_json("config.json"), sort_keys=True),
        "tokenizer": checkpoint.read_text("tokenizer.json") or "",
    }
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in parts.items()}


def fingerprint(engine: Capabilities) -> dict[str, object]:
    """Engines that agree on all this give a request the same tokens."""
    numerics = "dtype", "tensor_parallel_size", "kernels"
    return {**engine.terms, **{name: getattr(engine, name) for name in numerics}}


def disagreement(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    """The first of our terms that the other side has differently."""
    for name in sorted(ours):
        if theirs.get(name) != ours[name]:
            return f"{name} differs: {quote(theirs.get(name))} against {quote(ours[name])}"
    return None


def version_gap(theirs: Capabilities) -> str | None:
    if abs(theirs.protocol_version - PROTOCOL_VERSION) <= 1:
        return None
    return f"protocol version differs: {theirs.protocol_version} against {PROTOCOL_VERSION}"


def step_allowance(plan: Plan, step_timeout: float) -> float:
    """Seconds: one more `step_timeout` for every 256 tokens, and more for long contexts."""
    context = max(plan.start_positions, default=0) + len(plan.token_ids)
    return step_timeout * (1 + len(plan.token_ids) / 256 * (1 + context / 8192))
