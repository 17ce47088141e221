"""The parts of the two inner protocols that their .proto files cannot state."""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator
from enum import StrEnum
from itertools import pairwise

from nanoserve.protos.worker_pb2 import Capabilities, Plan

# Services work only with others of the same version. Raise it when an inner proto changes.
PROTOCOL_VERSION = 11

# Codes that stand in place of a token id. Each has one meaning, wherever it appears.
# In a StepResult:
NOT_FINITE = -1  # the logits held a NaN or no finite value; the sampling kernels write this code
GRAMMAR_FAILED = -2  # the grammar or the bans allow no token
GRAMMAR_PENDING = -3  # the grammar's mask is late, so the sequence must be admitted again
# In a Plan:
PENDING_TOKEN = -4  # the token last sampled for this slot, which the scheduler has not seen yet
DRAFT_TOKEN = -5  # a token that the draft model is to propose
# In place of a state's id, for a sequence that starts from its first token.
ZERO_STATE = -1

MAX_DRAFTS_PER_SEQUENCE = 16  # in one step

_FLOAT_BYTES = 4

# The header of a Link call in which the router states its Access.
ACCESS_HEADER = "nanoserve-access"


class Access(StrEnum):
    """How a router admits its callers."""

    AUTHENTICATED = "authenticated"  # by a key or a certificate
    ANONYMOUS = "anonymous"  # by allow_anonymous
    UNSET = "unset"  # anyone on this host, because no setting says otherwise


def num_accepted(drafts: Iterable[int], sampled: Iterable[int]) -> int:
    """Counts the draft tokens before the first that differs from the token sampled in its place.

    `sampled` also has the token after the last draft. A draft does not count either if the sample
    after it had no mask yet, because the sequence can then go on without a pause.
    """
    count = 0
    for draft, (token_id, next_token_id) in zip(drafts, pairwise(sampled), strict=True):
        if draft != token_id or next_token_id == GRAMMAR_PENDING:
            break
        count += 1
    return count


def compiled_grammar_bytes(grammar_length: int) -> int:
    """Estimates the memory of a compiled grammar. Most take 10 to 120 bytes for each character."""
    return 64 * grammar_length + (128 << 10)


def num_samples(plan: Plan) -> int:
    """The number of tokens in the plan's result."""
    return sum(plan.should_sample) + sum(plan.draft_counts)


def pooled_rows(pooled: bytes, pooled_size: int) -> Iterator[bytes]:
    """Splits StepResult.pooled into a row for each sequence."""
    row_bytes = pooled_size * _FLOAT_BYTES
    for start in range(0, len(pooled), row_bytes):
        yield pooled[start : start + row_bytes]


def pooled_values(row: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(row) // _FLOAT_BYTES}f", row)


def is_finite_row(row: bytes) -> bool:
    """One value tells, because workers fill a row that is not finite with NaN."""
    [first_value] = pooled_values(row[:_FLOAT_BYTES])
    return math.isfinite(first_value)


def step_time_limit(plan: Plan, step_timeout: float) -> float:
    """The seconds after which a step counts as stuck.

    That is `step_timeout`, as much again for every 256 tokens, and more for long contexts.
    """
    num_tokens = len(plan.token_ids) + len(plan.draft_pass.token_ids)
    context = max(plan.start_positions, default=0) + num_tokens
    return step_timeout * (1 + num_tokens / 256 * (1 + context / 8192))


def text_assets_digest(serialized: bytes) -> str:
    return hashlib.sha256(serialized).hexdigest()


def num_ranks(capabilities: Capabilities) -> int:
    return capabilities.tensor_parallel_size * capabilities.pipeline_parallel_size


def numerics_key(capabilities: Capabilities) -> dict[str, object]:
    """What decides a replica's arithmetic. A stream moves only between replicas that agree."""
    return {
        **capabilities.fingerprint_parts,
        "tensor_parallel_size": capabilities.tensor_parallel_size,
        "implementation": capabilities.implementation,
        "kernels": capabilities.kernels,
    }


def version_mismatch(theirs: Capabilities) -> str | None:
    """Describes the difference, if the other side speaks another version of the protocols."""
    if theirs.protocol_version == PROTOCOL_VERSION:
        return None
    return f"protocol version differs: {theirs.protocol_version} against {PROTOCOL_VERSION}"
