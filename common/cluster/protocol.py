"""What services must agree on before they work together."""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from operator import eq

from nanoserve.common.errors import quote
from nanoserve.protos.worker_pb2 import Capabilities, Plan

# Of the two inner protos. Services work only with others of the same version.
PROTOCOL_VERSION = 2

# In a step's result, in place of a token.
NOT_FINITE, GRAMMAR_FAILED, GRAMMAR_PENDING = -1, -2, -3
# In a plan, in place of a token: the one drawn last for the sequence, and the draft model's guess.
LAST_DRAWN, DRAFT = -1, -2


def num_accepted(drafts: Iterable[int], drawn: Iterable[int]) -> int:
    """A draft stands if it, and every draft before it, is what was drawn in its place."""
    return sum(takewhile(bool, map(eq, drafts, drawn)))


def num_draws(plan: Plan) -> int:
    return sum(plan.samples) + sum(plan.draft_counts)


def num_ranks(engine: Capabilities) -> int:
    return engine.tensor_parallel_size * (engine.pipeline_parallel_size or 1)


def engine_kind(engine: Capabilities) -> dict[str, object]:
    """Engines that agree on all this give a request the very same tokens."""
    hardware = {"tensor_parallel_size": engine.tensor_parallel_size, "kernels": engine.kernels}
    return {**engine.terms, **hardware}


def disagreement(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    """The first of our terms that the other side has differently."""
    for name in sorted(ours):
        if theirs.get(name) != ours[name]:
            return f"{name} differs: {quote(theirs.get(name))} against {quote(ours[name])}"
    return None


def version_gap(theirs: Capabilities) -> str | None:
    if theirs.protocol_version == PROTOCOL_VERSION:
        return None
    return f"protocol version differs: {theirs.protocol_version} against {PROTOCOL_VERSION}"


def step_allowance(plan: Plan, step_timeout: float) -> float:
    """Seconds: one more `step_timeout` for every 256 tokens, and more for long contexts."""
    tokens = len(plan.token_ids) + len(plan.draft_pass.token_ids)
    context = max(plan.start_positions, default=0) + tokens
    return step_timeout * (1 + tokens / 256 * (1 + context / 8192))
