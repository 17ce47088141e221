"""Times transformers' own continuous batching, with its defaults, on the workloads of models.py."""

import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.gpu.models import TEMPERATURE, GpuRun, standard_runs
from benchmarks.gpu.timing import FailureCollector
from nanoserve.bench.workloads import Job

_SECONDS_FOR_A_RUN = 30
_NO_EOS = -1


def load(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """Builds transformers' model for a config, with random weights."""
    raw = json.loads((folder / "config.json").read_text())
    config = getattr(transformers, raw["architectures"][0]).config_class.from_dict(raw)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    return model.eval()


def generate(
    manager: transformers.ContinuousBatchingManager, jobs: list[Job], seconds: float
) -> int:
    """Runs the jobs for at most `seconds`, and returns the number of tokens that they made."""
    deadline = time.perf_counter() + seconds
    num_wanted = sum(job.output_tokens for job in jobs)
    for job in jobs:
        manager.add_request(job.prompt, max_new_tokens=job.output_tokens, streaming=True)
    lengths: dict[str, int] = {}  # of each request's answer so far
    num_tokens = 0
    while num_tokens < num_wanted and time.perf_counter() < deadline:
        output = manager.get_result(timeout=1)
        if output:
            if output.error:
                raise RuntimeError(f"transformers failed a request: {output.error}")
            # Each result holds the request's whole answer so far.
            num_tokens += len(output.generated_tokens) - lengths.get(output.request_id, 0)
            lengths[output.request_id] = len(output.generated_tokens)
        elif not manager.is_running():
            raise RuntimeError("transformers' generation thread has stopped")
    return num_tokens


def report(
    model: Any,
    runs: list[GpuRun],
    batching: transformers.ContinuousBatchingConfig | None = None,
) -> None:
    sampling = transformers.GenerationConfig(  # type: ignore[no-untyped-call]
        do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=_NO_EOS, pad_token_id=0
    )
    for run in runs:
        manager = model.init_continuous_batching(sampling, batching)
        graphs = manager.continuous_batching_config.use_cuda_graph
        print(f"with {model.config._attn_implementation}; graphs for (mixed, decode): {graphs}")
        manager.warmup()
        manager.start()
        try:
            generate(manager, [Job([1, 2], 2)], _SECONDS_FOR_A_RUN)  # warm-up
            start = time.perf_counter()
            num_tokens = generate(manager, run.jobs, _SECONDS_FOR_A_RUN)
            seconds = time.perf_counter() - start
        finally:
            manager.stop(hard_stop=True)
            manager.destroy()
        share_done = num_tokens / sum(job.output_tokens for job in run.jobs)
        note = "" if share_done == 1 else f", over the first {share_done:.0%} of the tokens"
        print(f"{run.name:30} {num_tokens / seconds:8.0f} tokens/s{note}")


def main() -> None:
    print(f"transformers {transformers.__version__}")
    with FailureCollector() as failures:
        for folder, runs in standard_runs().items():
            with failures.attempt(folder.name):
                report(load(folder, torch.device("cuda"), torch.bfloat16), runs)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
