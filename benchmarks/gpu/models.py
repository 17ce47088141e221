"""Times whole workloads with dummy weights, against the ceiling that memory bandwidth sets."""

import argparse
import math
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.timing import FailureCollector, copy_bandwidth, verdict
from benchmarks.support.models import CONFIGS, kv_bytes_per_token, model_config
from nanoserve import LLM, ModelConfig, SamplingParams
from nanoserve.bench.workloads import SHAPES, Job
from nanoserve.kernels.gpu.backend import TritonKernels

TEMPERATURE = 0.6


@dataclass(frozen=True)
class GpuRun:
    """Requests that arrive together, and the goals for them on an H100."""

    name: str
    jobs: list[Job]
    share_goal: float | None = None  # as a share of the ceiling
    speed_goal: float | None = None  # in tokens/s


def standard_runs() -> dict[Path, list[GpuRun]]:
    """Returns the runs for each model, by the folder of the model's config."""

    def single_requests(count: int) -> list[Job]:
        return [SHAPES["single"].make_workload(100 * count + i).jobs[0] for i in range(count)]

    return {
        CONFIGS / "qwen2.5-7b": [
            GpuRun("7B shape, 1 client", single_requests(1), speed_goal=150),
            GpuRun("7B shape, 16 clients", single_requests(16)),
        ],
        CONFIGS / "qwen3-0.6b": [
            GpuRun("0.6B shape, gpu workload", SHAPES["gpu"].make_workload(0).jobs, share_goal=0.7)
        ],
    }


def ceiling(config: ModelConfig, jobs: list[Job], bandwidth: float) -> float:
    """Returns the tokens/s if each step only read the 16-bit weights and every sequence's KV."""
    kv_tokens_read = 0
    for job in jobs:
        # Each output token reads the whole prompt and all the output tokens before it.
        kv_tokens_read += len(job.prompt) * job.output_tokens + math.comb(job.output_tokens, 2)
    # An embedding table that is not also the LM head is only indexed, never read whole.
    unread_weights = 0 if config.tied_embeddings else config.vocab_size * config.hidden_size
    weight_bytes = 2 * (config.num_parameters - unread_weights)
    num_steps = max(job.output_tokens for job in jobs)
    bytes_read = kv_tokens_read * kv_bytes_per_token(config) + num_steps * weight_bytes
    return sum(job.output_tokens for job in jobs) * bandwidth / bytes_read


def report(model: Path, runs: list[GpuRun], bandwidth: float, **settings: object) -> None:
    config = model_config(model)
    max_num_seqs = max(len(run.jobs) for run in runs)
    start = time.perf_counter()
    with LLM(model, load_format="dummy", max_num_seqs=max_num_seqs, **settings) as llm:
        print(f"{model.name} started in {time.perf_counter() - start:.0f} s")
        # The first request pays for the host's lazy imports and first allocations.
        llm.generate([[1, 2]], SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)
        for run in runs:
            speed = _tokens_per_second(llm, run.jobs)
            share = speed / ceiling(config, run.jobs, bandwidth)
            goals = verdict(share, run.share_goal, ".0%") + verdict(speed, run.speed_goal, ".0f")
            print(f"{run.name:30} {speed:8.0f} tokens/s, {share:.0%} of the ceiling{goals}")


def _tokens_per_second(llm: LLM, jobs: list[Job]) -> float:
    params = [
        SamplingParams(max_tokens=job.output_tokens, temperature=TEMPERATURE, ignore_eos=True)
        for job in jobs
    ]
    start = time.perf_counter()
    answers = llm.generate([job.prompt for job in jobs], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert all(answer.finish_reason == "length" for answer in answers)
    return sum(len(answer.token_ids) for answer in answers) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention-backend", default="triton")
    backend = parser.parse_args().attention_backend
    settings = {"device": "cuda", "max_seq_len": 4096, "attention_backend": backend}
    bandwidth = copy_bandwidth(TritonKernels(torch.device("cuda"), torch.bfloat16))
    with FailureCollector() as failures:
        for model, runs in standard_runs().items():
            with failures.attempt(model.name):
                report(model, runs, bandwidth, **settings)


if __name__ == "__main__":
    main()
