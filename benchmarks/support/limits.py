"""The machine's memory bandwidth and multiply rate, and the speed that they allow a workload."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from nanoserve.bench.workloads import MAX_IN_FLIGHT, Workload
from nanoserve.worker.models.config import ModelConfig

THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes/s
    multiply_rates: dict[int, float]  # multiply-adds/s, by the weights' bits

    def __str__(self) -> str:
        rates = [f"{rate / 1e9:.0f} in {bits} bits" for bits, rate in self.multiply_rates.items()]
        return f"{self.bandwidth / 1e9:.1f} GB/s; billion multiply-adds/s: {', '.join(rates)}"


class Probe:
    def __init__(self, avx2: bool = False) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._program = Path(self._folder.name, "limits")
        target = ["-mavx2", "-mfma", "-mf16c"] if avx2 else ["-march=native"]
        source = Path(__file__).with_suffix(".cpp")
        compiler = os.environ.get("CXX", "c++"), "-O3", "-std=c++17", "-pthread"
        subprocess.run([*compiler, *target, source, "-o", self._program], check=True)

    def measure(self) -> Limits:
        output = subprocess.check_output([self._program, str(THREADS)])
        bandwidth, wide, narrow = map(float, output.split())
        return Limits(bandwidth, {16: wide, 8: narrow})


class Work:
    """What a model must do. Attention counts at the 16-bit rate, as the KV cache has 16 bits."""

    def __init__(self, config: ModelConfig, bits: int, limits: Limits) -> None:
        self._head = config.vocab_size * config.hidden_size
        self._body = config.num_parameters - self._head * (1 if config.tied_embeddings else 2)
        per_head = 2 * config.num_layers * config.head_size  # keys and values
        self._per_key, self._key_bytes = (
            per_head * config.num_heads,
            2 * per_head * config.num_kv_heads,
        )
        self._bits, self._limits = bits, limits

    def multiplying(self, tokens: int, draws: int, keys: int) -> float:
        """Seconds, for tokens that together attend to `keys` keys."""
        rates, products = self._limits.multiply_rates, tokens * self._body + draws * self._head
        return products / rates[self._bits] + keys * self._per_key / rates[16]

    def reading(self, steps: float, keys: int) -> float:
        weight_bytes = (self._body + self._head) * self._bits / 8
        return (steps * weight_bytes + keys * self._key_bytes) / self._limits.bandwidth

    def prefill(self, workload: Workload) -> float:
        shared = _shared_tokens(workload)
        spans = [range(shared + 1, len(job.prompt) + 1) for job in workload.jobs]
        return self.multiplying(sum(map(len, spans)), len(spans), sum(map(sum, spans)))

    def decode(self, workload: Workload, beside: float = 0) -> float:
        """Whichever takes longer: multiplying, with `beside` seconds more of that, or reading."""
        jobs, shared = workload.jobs, _shared_tokens(workload)
        spans = [range(len(j.prompt) + 1, len(j.prompt) + j.output_tokens) for j in jobs]
        tokens, keys = sum(map(len, spans)), sum(map(sum, spans))
        steps = max(*map(len, spans), tokens / MAX_IN_FLIGHT)
        keys_read = keys - round((tokens - steps) * shared)  # shared ones once in a step
        return max(beside + self.multiplying(tokens, tokens, keys), self.reading(steps, keys_read))

    def speed(self, workload: Workload) -> float:
        """One request's prefill can hide the reads of another's decode, but not of its own."""
        prefill, is_alone = self.prefill(workload), len(workload.jobs) == 1
        seconds = prefill + self.decode(workload) if is_alone else self.decode(workload, prefill)
        return workload.output_tokens / seconds


def _shared_tokens(workload: Workload) -> int:
    return len(workload.seen_before.prompt) - 1 if workload.seen_before else 0
