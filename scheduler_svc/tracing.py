"""The spans that the scheduler records: each step for profiles, and each sequence for traces."""

import time
from collections import deque
from itertools import pairwise

from nanoserve.common.cluster.cache_groups import blocks_per_kv_block, blocks_per_state
from nanoserve.common.telemetry.spans import Recorder, Stage
from nanoserve.protos.worker_pb2 import Capabilities, StepResult
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.step import Step


class StepProfiler:
    """Records the workers' part of each step in the profile.

    Workers report durations, because their clocks are not ours. The rest of the time between a
    step's start and the arrival of its result counts as transport.
    """

    def __init__(
        self, recorder: Recorder, limits: Capabilities, running: RunningSet, blocks: BlockManager
    ) -> None:
        self._recorder = recorder
        self._limits = limits
        self._running = running
        self._blocks = blocks
        # For each profiled step in flight: when it was submitted, and its sizes.
        self._in_flight: deque[tuple[float, dict[str, int]]] = deque()
        self._last_span_end = 0.0

    def on_planned(self, step: Step) -> None:
        """Asks the workers to time the step, and notes the state of the cache."""
        step.plan.is_profiled = True
        sizes = self._sizes(step)
        self._in_flight.append((time.monotonic(), sizes))

    def on_committed(
        self, step: Step, result: StepResult, received_at: float, num_output_tokens: int
    ) -> None:
        submitted_at, sizes = self._in_flight.popleft()
        profile = result.profile
        sizes["output_tokens"] = num_output_tokens
        sizes["peak_bytes"] = profile.peak_bytes
        is_decode = all(chunk.is_decode for chunk in step.chunks)

        # A step that was submitted early starts only when the one before it has ended.
        self._last_span_end = max(submitted_at, self._last_span_end)
        worker_seconds = profile.model_seconds + profile.sample_seconds
        transport_seconds = max(received_at - self._last_span_end - worker_seconds, 0)
        self._append_span("transport", transport_seconds)
        self._append_span("decode" if is_decode else "prefill", profile.model_seconds, sizes)
        self._append_span("sample", profile.sample_seconds)

    def _append_span(
        self, stage: Stage, seconds: float, sizes: dict[str, int] | None = None
    ) -> None:
        span = self._recorder.start(stage, self._last_span_end, track="workers")
        self._last_span_end += seconds
        span.end(self._last_span_end, sizes)

    def _sizes(self, step: Step) -> dict[str, int]:
        limits = self._limits
        token_bytes = limits.kv_bytes_per_token
        # A block that is not full is never shared, so this counts no empty position twice.
        empty_tokens = sum(seq.capacity - seq.num_scheduled for seq in self._running)
        empty_bytes = token_bytes * empty_tokens
        return {
            "sequences": len(step.chunks),
            "computed_tokens": len(step.plan.token_ids),
            "read_bytes": limits.step_weight_bytes + self._cache_bytes_read(step),
            "weight_bytes": limits.weight_bytes,
            "kv_pool_bytes": limits.block_bytes * limits.num_blocks,
            "kv_used_bytes": limits.block_bytes * self._blocks.num_used_blocks - empty_bytes,
            "kv_wasted_bytes": empty_bytes,
        }

    def _cache_bytes_read(self, step: Step) -> int:
        limits = self._limits
        num_bytes = len(step.chunks) * blocks_per_state(limits) * limits.block_bytes
        for group in self._blocks.attention_groups:
            num_tokens = sum(chunk.end for chunk in step.chunks)
            if group.window:
                num_tokens -= sum(max(chunk.start - group.window, 0) for chunk in step.chunks)
            share_of_layers = group.entry_size / blocks_per_kv_block(limits)
            num_bytes += round(num_tokens * share_of_layers * limits.kv_bytes_per_token)
        return num_bytes


def trace_sequence(recorder: Recorder, replica: str, sequence: Sequence) -> None:
    """Adds a sequence that has just ended to its caller's trace, with a span for each phase."""
    trace_context = sequence.options.trace_context
    if not trace_context:
        return
    now = time.monotonic()
    report = sequence.report
    whole = recorder.start("sequence", report.submitted_at, parent=trace_context)

    # A sequence that ended early never reached its later phases.
    times = report.submitted_at, report.first_admitted_at, report.first_token_at, now
    phases = pairwise(each for each in times if each is not None)
    for name, (start, end) in zip(("queue", "prefill", "decode"), phases, strict=False):
        recorder.start(name, start, parent=whole.trace_context).end(end)

    num_prompt_tokens = sequence.options.num_prompt_tokens
    attributes = {
        "replica": replica,
        "prompt_tokens": num_prompt_tokens,
        "cached_tokens": report.num_cached_tokens,
        "completion_tokens": len(sequence.token_ids) - num_prompt_tokens,
    }
    whole.end(now, attributes)
