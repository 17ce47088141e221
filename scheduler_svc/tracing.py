"""Puts the workers' part of each step into a profile.

Workers report durations, because their clocks are not ours. Whatever else passes between a plan's
turn and its result is transport.
"""

import time
from collections import deque

from nanoserve.common.telemetry.spans import Recorder, Stage
from nanoserve.protos.worker_pb2 import StepResult
from nanoserve.scheduler_svc.scheduler import Scheduler
from nanoserve.scheduler_svc.step import Step


class StepProfiler:
    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder
        self._submitted: deque[tuple[float, dict[str, int]]] = deque()
        self._workers_free_at = 0.0

    def before(self, step: Step) -> None:
        scheduler, limits = self._scheduler, self._scheduler.limits
        slots_held = scheduler.blocks.num_held * limits.block_size
        # A block with empty slots is never shared.
        empty = sum(
            len(s.block_table) * limits.block_size - s.num_scheduled for s in scheduler.running
        )
        token_bytes = limits.kv_bytes_per_token
        sizes = {
            "sequences": len(step.chunks),
            "computed_tokens": len(step.plan.token_ids),
            "read_bytes": limits.step_weight_bytes + token_bytes * sum(c.end for c in step.chunks),
            "weight_bytes": limits.weight_bytes,
            "kv_pool_bytes": token_bytes * limits.num_blocks * limits.block_size,
            "kv_used_bytes": token_bytes * (slots_held - empty),
            "kv_wasted_bytes": token_bytes * empty,
        }
        step.plan.is_profiled = True
        self._submitted.append((time.monotonic(), sizes))

    def after(self, step: Step, result: StepResult) -> None:
        """Before the commit."""
        (submitted, sizes), timing = self._submitted.popleft(), result.profile
        step.check_drafts(result)
        kept = [chunk for chunk in step.chunks if chunk.num_samples and chunk.is_current]
        sizes["output_tokens"] = sum(1 + chunk.num_accepted for chunk in kept)
        sizes["peak_bytes"] = timing.peak_bytes
        is_decoding = all(chunk.is_decoding for chunk in step.chunks)
        start = max(submitted, self._workers_free_at)
        transport = time.monotonic() - start - timing.model_seconds - timing.sample_seconds
        parts: list[tuple[Stage, float, dict[str, int] | None]] = [
            ("transport", max(transport, 0), None),
            ("decode" if is_decoding else "prefill", timing.model_seconds, sizes),
            ("sample", timing.sample_seconds, None),
        ]
        for stage, seconds, own_sizes in parts:
            self._recorder.start(stage, start, track="workers").end(start + seconds, own_sizes)
            start += seconds
        self._workers_free_at = start
