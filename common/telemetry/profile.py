"""Turns recorded spans into a summary, or into a timeline for Perfetto."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_args

from nanoserve.common.telemetry.spans import Span, Stage


@dataclass(frozen=True, repr=False)
class ProfileSummary:
    """Where the time and memory went. It prints as a table; admin.proto explains each field."""

    stage_seconds: Mapping[str, float]
    busy_seconds: float
    steps: int
    batch_sizes: Mapping[int, int]
    computed_tokens: int
    output_tokens: int
    tokens_per_second: float
    decode_bytes_per_second: float
    weight_bytes: int
    kv_pool_bytes: int
    kv_used_bytes: int
    kv_wasted_bytes: int
    peak_bytes: int

    def __repr__(self) -> str:
        lines = []
        for stage, seconds in self.stage_seconds.items():
            share = _per_second(seconds, self.busy_seconds)
            lines.append(f"{stage:<11}{seconds:>9.3f} s {share:>7.1%}")
        lines.append(f"{'busy':<11}{self.busy_seconds:>9.3f} s")
        if not self.steps:
            return "\n".join([*lines, "No step ran."])

        mean_batch_size = sum(size * count for size, count in self.batch_sizes.items()) / self.steps
        memory = {
            "weights": self.weight_bytes,
            "KV pool": self.kv_pool_bytes,
            "KV used": self.kv_used_bytes,
            "KV wasted": self.kv_wasted_bytes,
            "peak": self.peak_bytes,
        }
        mebibytes = ", ".join(f"{name} {size / 2**20:,.1f}" for name, size in memory.items())
        lines += [
            f"steps      {self.steps:,}, of {min(self.batch_sizes)} to {max(self.batch_sizes)}"
            f" sequences (mean {mean_batch_size:.1f})",
            f"tokens     {self.computed_tokens:,} computed, {self.output_tokens:,} out",
            f"speed      {self.tokens_per_second:,.1f} tokens/s;"
            f" decoding read {self.decode_bytes_per_second / 1e9:,.1f} GB/s",
            f"MiB        {mebibytes}",
        ]
        return "\n".join(lines)


def summarize(spans: Sequence[Span]) -> ProfileSummary:
    stage_seconds = dict.fromkeys(get_args(Stage), 0.0)
    steps = []
    decode_bytes = 0
    for span in spans:
        stage_seconds[span.name] = stage_seconds.get(span.name, 0) + span.seconds
        # Exactly one span of each step has attributes, and they describe the step.
        if span.attributes:
            steps.append(span.attributes)
            if span.name == "decode":
                decode_bytes += span.attributes["read_bytes"]

    fullest_step = max(steps, key=_kv_allocated_bytes, default={})
    batch_sizes = Counter(step["sequences"] for step in steps)
    output_tokens = sum(step["output_tokens"] for step in steps)
    busy_seconds = _busy_seconds(spans)
    return ProfileSummary(
        stage_seconds=stage_seconds,
        busy_seconds=busy_seconds,
        steps=len(steps),
        batch_sizes=dict(sorted(batch_sizes.items())),
        computed_tokens=sum(step["computed_tokens"] for step in steps),
        output_tokens=output_tokens,
        tokens_per_second=_per_second(output_tokens, busy_seconds),
        decode_bytes_per_second=_per_second(decode_bytes, stage_seconds["decode"]),
        weight_bytes=fullest_step.get("weight_bytes", 0),
        kv_pool_bytes=fullest_step.get("kv_pool_bytes", 0),
        kv_used_bytes=fullest_step.get("kv_used_bytes", 0),
        kv_wasted_bytes=fullest_step.get("kv_wasted_bytes", 0),
        peak_bytes=max((step["peak_bytes"] for step in steps), default=0),
    )


def timeline(spans: Sequence[Span]) -> str:
    """Returns JSON in the Trace Event Format, in which each track appears as a thread."""
    tracks = sorted({span.track for span in spans})
    thread_ids = {track: number for number, track in enumerate(tracks, 1)}
    # Events of the phase ("ph") M are metadata, and those of the phase X are whole spans.
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "nanoserve"}}
    ]
    for track, thread_id in thread_ids.items():
        events.append(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread_id, "args": {"name": track}}
        )

    origin = min((span.start for span in spans), default=0)
    last_end_us = dict.fromkeys(tracks, 0)
    for span in sorted(spans, key=attrgetter("start")):
        offset = span.start - origin
        # Perfetto drops a span that overlaps the previous one, even if only by rounding.
        start_us = max(round(offset * 1e6), last_end_us[span.track])
        end_us = max(round((offset + span.seconds) * 1e6), start_us)
        last_end_us[span.track] = end_us
        event = {
            "ph": "X",
            "name": span.name,
            "pid": 1,
            "tid": thread_ids[span.track],
            "ts": start_us,
            "dur": end_us - start_us,
            "args": dict(span.attributes or {}),
        }
        events.append(event)
    # Each event is encoded separately. One json.dumps of them all would hold the GIL for a second,
    # and so would stall a router's streams.
    return '{"traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n"


def _kv_allocated_bytes(step: Mapping[str, int]) -> int:
    return step["kv_used_bytes"] + step["kv_wasted_bytes"]


def _busy_seconds(spans: Iterable[Span]) -> float:
    """The time during which at least one span was open."""
    total = 0.0
    counted_until = -math.inf
    for start, seconds in sorted((span.start, span.seconds) for span in spans):
        overlap = max(counted_until - start, 0)
        total += max(seconds - overlap, 0)
        counted_until = max(counted_until, start + seconds)
    return total


def _per_second(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0
