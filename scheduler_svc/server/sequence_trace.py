"""A sequence's stay in this scheduler, as spans in its caller's trace."""

import time
from itertools import pairwise

from nanoserve.common.telemetry.spans import Recorder
from nanoserve.scheduler_svc.sequence import Sequence


def trace_sequence(recorder: Recorder, replica: str, sequence: Sequence) -> None:
    """Once it has ended."""
    if not sequence.trace_context:
        return
    now = time.monotonic()
    whole = recorder.start("sequence", sequence.milestones[0], parent=sequence.trace_context)
    stretches = pairwise([*sequence.milestones, now])
    for name, (start, end) in zip(("queue", "prefill", "decode"), stretches, strict=False):
        recorder.start(name, start, parent=whole.trace_context).end(end)
    facts = {
        "replica": replica,
        "prompt_tokens": sequence.num_prompt_tokens,
        "cached_tokens": sequence.num_cached_tokens,
        "completion_tokens": len(sequence.token_ids) - sequence.num_prompt_tokens,
    }
    whole.end(now, facts)
