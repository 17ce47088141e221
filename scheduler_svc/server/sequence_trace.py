"""A sequence's stay in this scheduler, as spans in its caller's trace."""

import time
from itertools import pairwise
from typing import TYPE_CHECKING

from nanoserve.scheduler_svc.sequence import Sequence

if TYPE_CHECKING:
    from nanoserve.common.telemetry.otlp import Tracer


def trace_sequence(tracer: "Tracer", replica: str, sequence: Sequence) -> None:
    """Once it has ended."""
    if not sequence.trace_context:
        return
    now = time.monotonic()
    whole = tracer.start("sequence", sequence.trace_context, sequence.milestones[0])
    stretches = pairwise([*sequence.milestones, now])
    for name, (start, end) in zip(("queue", "prefill", "decode"), stretches, strict=False):
        tracer.start(name, whole.headers, start).end(end, {})
    facts = {
        "replica": replica,
        "prompt_tokens": sequence.num_prompt_tokens,
        "cached_tokens": sequence.num_cached_tokens,
        "completion_tokens": len(sequence.token_ids) - sequence.num_prompt_tokens,
    }
    whole.end(now, facts)
