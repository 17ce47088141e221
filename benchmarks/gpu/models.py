"""Times whole workloads with dummy weights, against the ceiling that the bandwidth sets."""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.timing import CONFIGS, Attempts, copy_bandwidth, verdict
from nanoserve import LLM, SamplingParams
from nanoserve.bench.workloads import SHAPES, Job
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config

TEMPERATURE = 0.6


@dataclass(frozen=True)
class Run:
    """Requests that arrive together, and the goals for them on an H100."""

    name: str
    jobs: list[Job]
    share_goal: float | None = None  # of the ceiling
    speed_goal: float | None = None  # tokens/s


def standard_runs() -> dict[Path, list[Run]]:
    """By the model's folder."""

    def clients(count: int) -> list[Job]:
        return [SHAPES["single"].draw(100 * count + i).jobs[0] for i in range(count)]

    return {
        CONFIGS / "qwen2.5-7b": [
            Run("7B shape, 1 client", clients(1), speed_goal=150),
            Run("7B shape, 16 clients", clients(16)),
        ],
        CONFIGS / "qwen3-0.6b": [
            Run("0.6B shape, gpu workload", SHAPES["gpu"].draw(0).jobs, share_goal=0.7)
        ],
    }


def ceiling(config: ModelConfig, jobs: list[Job], bandwidth: float) -> float:
    """Tokens/s if steps did nothing but read the 16-bit weights once, and every sequence's KV."""
    token_bytes = 4 * config.num_layers * config.num_kv_heads * config.head_size
    tokens_read = sum(len(j.prompt) * j.output_tokens + math.comb(j.output_tokens, 2) for j in jobs)
    only_looked_up = 0 if config.tied_embeddings else config.vocab_size * config.hidden_size
    weight_bytes = 2 * (config.num_parameters - only_looked_up)
    size = tokens_read * token_bytes + max(job.output_tokens for job in jobs) * weight_bytes
    return sum(job.output_tokens for job in jobs) * bandwidth / size


def report(model: Path, runs: list[Run], bandwidth: float, **settings: object) -> None:
    config = load_config(open_checkpoint(str(model)))
    most_clients = max(len(run.jobs) for run in runs)
    start = time.perf_counter()
    with LLM(model, load_format="dummy", max_num_seqs=most_clients, **settings) as llm:
        print(f"{model.name} started in {time.perf_counter() - start:.0f} s")
        # The first request pays for the host's lazy imports and first allocations.
        llm.generate([[1, 2]], SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)
        for run in runs:
            params = [
                SamplingParams(max_tokens=n, temperature=TEMPERATURE, ignore_eos=True)
                for n in (job.output_tokens for job in run.jobs)
            ]
            start = time.perf_counter()
            answers = llm.generate([job.prompt for job in run.jobs], params, use_tqdm=False)
            seconds = time.perf_counter() - start
            assert all(answer.finish_reason == "length" for answer in answers)
            speed = sum(len(answer.token_ids) for answer in answers) / seconds
            share = speed / ceiling(config, run.jobs, bandwidth)
            goals = verdict(share, run.share_goal, ".0%") + verdict(speed, run.speed_goal, ".0f")
            print(f"{run.name:30} {speed:8.0f} tokens/s, {share:.0%} of the ceiling{goals}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention-backend", default="triton")
    settings = {"device": "cuda", "max_seq_len": 4096, **vars(parser.parse_args())}
    bandwidth = copy_bandwidth(TritonKernels(torch.device("cuda"), torch.bfloat16))
    with Attempts() as attempts:
        for model, runs in standard_runs().items():
            with attempts.attempt(model.name):
                report(model, runs, bandwidth, **settings)


if __name__ == "__main__":
    main()
