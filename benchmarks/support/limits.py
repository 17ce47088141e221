"""Measures the machine's memory bandwidth and multiply rate, and the speed that they allow."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.models import kv_bytes_per_token, state_bytes
from nanoserve import ModelConfig
from nanoserve.bench.workloads import MAX_IN_FLIGHT, Workload

NUM_CORES = len(os.sched_getaffinity(0))
LIMIT_NAME = "the limit"  # what reports call the speed of `Roofline`, beside the engines' speeds


@dataclass(frozen=True)
class MachineLimits:
    """What all the cores together can do in a second."""

    bandwidth: float  # bytes read from memory
    multiply_rates: dict[int, float]  # multiply-adds, by the number of bits in a weight

    def __str__(self) -> str:
        rates = [f"{rate / 1e9:.0f} in {bits} bits" for bits, rate in self.multiply_rates.items()]
        return f"{self.bandwidth / 1e9:.1f} GB/s; billion multiply-adds/s: {', '.join(rates)}"


class LimitsProbe:
    """Compiles limits.cpp once, and runs it for each measurement."""

    def __init__(self, avx2: bool = False) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._program = f"{self._folder.name}/limits"
        compiler = [os.environ.get("CXX", "c++"), "-O3", "-std=c++17", "-pthread"]
        target = ["-mavx2", "-mfma", "-mf16c"] if avx2 else ["-march=native"]
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([*compiler, *target, str(source), "-o", self._program], check=True)

    def measure(self, num_threads: int = NUM_CORES) -> MachineLimits:
        output = subprocess.check_output([self._program, str(num_threads)])
        bandwidth, float_rate, int8_rate = map(float, output.split())
        return MachineLimits(bandwidth, {16: float_rate, 8: int8_rate})


class Roofline:
    """The time that a workload would take if the model's products and reads were the only cost.

    Attention always counts at the 16-bit multiply rate, because the KV cache has 16 bits. Routers
    are taken to spread tokens evenly, so a model that favours some experts can read fewer bytes.
    """

    def __init__(self, config: ModelConfig, bits: float, limits: MachineLimits) -> None:
        self._bits = bits
        self._limits = limits
        self._head_weights = config.vocab_size * config.hidden_size
        embedding_weights = 0 if config.tied_embeddings else self._head_weights
        self._body_weights = config.num_parameters - self._head_weights - embedding_weights
        self._routed_weights = 0
        self._routed_share = 1.0  # the part of those weights that one token is multiplied by
        last_mlp_width = config.intermediate_size
        if experts := config.experts:
            expert_weights = 3 * config.hidden_size * experts.intermediate_size
            self._routed_weights = len(experts.layers) * experts.count * expert_weights
            self._routed_share = experts.per_token / experts.count
            if config.num_layers - 1 in experts.layers:
                last_mlp_width = experts.per_token * experts.intermediate_size + experts.shared_size
        self._last_mlp_weights = 3 * config.hidden_size * last_mlp_width
        self._products_per_key = config.products_per_key
        self._bytes_per_key = kv_bytes_per_token(config)
        self._state_bytes = state_bytes(config)  # each decoded token reads this much

    def tokens_per_second(self, workload: Workload) -> float:
        prefill_seconds = self.prefill_seconds(workload)
        # One request's prefill can hide the memory reads of another's decode, but not of its own.
        if len(workload.jobs) == 1:
            seconds = prefill_seconds + self.decode_seconds(workload)
        else:
            seconds = self.decode_seconds(workload, prefill_seconds)
        return workload.output_tokens / seconds

    def prefill_seconds(self, workload: Workload) -> float:
        num_cached = _num_cached_tokens(workload)
        # For each request, the number of keys that each of its computed tokens attends to.
        contexts = [range(num_cached + 1, len(job.prompt) + 1) for job in workload.jobs]
        num_tokens = sum(len(context) for context in contexts)
        num_keys = sum(sum(context) for context in contexts)
        return self._multiply_seconds(num_tokens, len(workload.jobs), num_keys)

    def decode_seconds(self, workload: Workload, prefill_seconds: float = 0) -> float:
        """Returns the time of the products or of the reads, whichever is longer.

        `prefill_seconds` is the time of further products, which can overlap with the reads.
        """
        contexts = [
            range(len(job.prompt) + 1, len(job.prompt) + job.output_tokens) for job in workload.jobs
        ]
        num_tokens = sum(len(context) for context in contexts)
        num_keys = sum(sum(context) for context in contexts)
        multiply_seconds = self._multiply_seconds(num_tokens, num_tokens, num_keys)

        longest_answer = max(len(context) for context in contexts)
        num_steps = max(longest_answer, num_tokens / MAX_IN_FLIGHT)
        # The keys of a shared prefix need to be read once in a step, not once for each token.
        num_keys_read = num_keys - round((num_tokens - num_steps) * _num_cached_tokens(workload))
        read_seconds = self._read_seconds(num_steps, num_tokens, num_keys_read)
        return max(prefill_seconds + multiply_seconds, read_seconds)

    def _body_weights_used(self, num_tokens: float) -> float:
        """Counts the weights that a step of so many tokens needs. It may leave experts unused."""
        unused_share: float = (1 - self._routed_share) ** num_tokens
        return self._body_weights - unused_share * self._routed_weights

    def _multiply_seconds(self, num_tokens: int, num_samples: int, num_keys: int) -> float:
        rates = self._limits.multiply_rates
        # Only the tokens that are sampled need the last MLP and the LM head.
        weight_products = num_tokens * (self._body_weights_used(1) - self._last_mlp_weights)
        weight_products += num_samples * (self._last_mlp_weights + self._head_weights)
        attention_products = num_keys * self._products_per_key
        # Narrower codes are multiplied as int8.
        weight_rate = rates[16 if self._bits == 16 else 8]
        return weight_products / weight_rate + attention_products / rates[16]

    def _read_seconds(self, num_steps: float, num_tokens: int, num_keys: int) -> float:
        body_weights = self._body_weights_used(num_tokens / max(num_steps, 1))
        weight_bytes = (body_weights + self._head_weights) * self._bits / 8
        cache_bytes = num_keys * self._bytes_per_key + num_tokens * self._state_bytes
        return (num_steps * weight_bytes + cache_bytes) / self._limits.bandwidth


def _num_cached_tokens(workload: Workload) -> int:
    """Returns the length of the prefix that the prompts share, which is cached beforehand."""
    return len(workload.prefix_warm_up.prompt) - 1 if workload.prefix_warm_up else 0
