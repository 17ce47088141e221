"""From recorded spans to a summary, and to a timeline."""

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
    """Prints as a table. The message of this name in admin.proto explains each field."""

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
        lines = [
            f"{stage:<11}{seconds:>9.3f} s {_ratio(seconds, self.busy_seconds):>7.1%}"
            for stage, seconds in self.stage_seconds.items()
        ]
        lines.append(f"{'busy':<11}{self.busy_seconds:>9.3f} s")
        if not self.steps:
            return "\n".join([*lines, "No step ran."])
        mean = sum(size * count for size, count in self.batch_sizes.items()) / self.steps
        memory = {
            "weights": self.weight_bytes,
            "KV pool": self.kv_pool_bytes,
            "KV used": self.kv_used_bytes,
            "KV wasted": self.kv_wasted_bytes,
            "peak": self.peak_bytes,
        }
        lines += [
            f"steps      {self.steps:,}, of {min(self.batch_sizes)} to {max(self.batch_sizes)}"
            f" sequences (mean {mean:.1f})",
            f"tokens     {self.computed_tokens:,} computed, {self.output_tokens:,} out",
            f"speed      {self.tokens_per_second:,.1f} tokens/s;"
            f" decoding read {self.decode_bytes_per_second / 1e9:,.1f} GB/s",
            "MiB        " + ", ".join(f"{name} {n / 2**20:,.1f}" for name, n in memory.items()),
        ]
        return "\n".join(lines)


def summarize(spans: Sequence[Span]) -> ProfileSummary:
    seconds = dict.fromkeys(get_args(Stage), 0.0)
    for span in spans:
        seconds[span.name] = seconds.get(span.name, 0) + span.seconds
    steps = [span.attributes for span in spans if span.attributes]
    fullest = max(steps, key=lambda s: s["kv_used_bytes"] + s["kv_wasted_bytes"], default={})
    read = sum(
        span.attributes["read_bytes"] for span in spans if span.attributes and span.name == "decode"
    )
    output_tokens, busy = sum(step["output_tokens"] for step in steps), _covered(spans)
    return ProfileSummary(
        stage_seconds=seconds,
        busy_seconds=busy,
        steps=len(steps),
        batch_sizes=dict(sorted(Counter(step["sequences"] for step in steps).items())),
        computed_tokens=sum(step["computed_tokens"] for step in steps),
        output_tokens=output_tokens,
        tokens_per_second=_ratio(output_tokens, busy),
        decode_bytes_per_second=_ratio(read, seconds["decode"]),
        weight_bytes=fullest.get("weight_bytes", 0),
        kv_pool_bytes=fullest.get("kv_pool_bytes", 0),
        kv_used_bytes=fullest.get("kv_used_bytes", 0),
        kv_wasted_bytes=fullest.get("kv_wasted_bytes", 0),
        peak_bytes=max((step["peak_bytes"] for step in steps), default=0),
    )


def timeline(spans: Sequence[Span]) -> str:
    """JSON in the Trace Event Format, with a thread for each track."""
    origin = min((span.start for span in spans), default=0)
    threads = {track: i + 1 for i, track in enumerate(sorted({span.track for span in spans}))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "nanoserve"}}
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": track}}
        for track, thread in threads.items()
    ]
    ends = dict.fromkeys(threads, 0)
    for track, stage, start, seconds, sizes in sorted(spans, key=attrgetter("start")):
        # Perfetto drops a span that overlaps the last, even if only by rounding.
        begin = max(round((start - origin) * 1e6), ends[track])
        ends[track] = max(round((start - origin + seconds) * 1e6), begin)
        where = {"pid": 1, "tid": threads[track], "ts": begin, "dur": ends[track] - begin}
        events.append({"ph": "X", "name": stage, **where, "args": dict(sizes or {})})
    # One call for them all would hold the interpreter's lock, and a router's streams, for a second.
    return '{"traceEvents": [\n' + ",\n".join(map(json.dumps, events)) + "\n]}\n"


def _covered(spans: Iterable[Span]) -> float:
    total, reached = 0.0, -math.inf
    for start, seconds in sorted((span.start, span.seconds) for span in spans):
        total += max(seconds - max(reached - start, 0), 0)
        reached = max(reached, start + seconds)
    return total


def _ratio(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0
