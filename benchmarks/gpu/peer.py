"""Times transformers' own continuous batching, with its defaults, on the workloads of models.py."""

import json
import time
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.models import TEMPERATURE, Run, standard_runs
from benchmarks.gpu.timing import Attempts
from nanoserve.bench.workloads import Job

_SECONDS_FOR_A_RUN = 30
_NO_EOS = -1


def load(folder: Path, device: torch.device, dtype: torch.dtype) -> transformers.PreTrainedModel:
    """With random weights."""
    raw = json.loads((folder / "config.json").read_text())
    config = getattr(transformers, raw["architectures"][0]).config_class.from_dict(raw)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate(
    manager: transformers.ContinuousBatchingManager, jobs: list[Job], seconds: float
) -> int:
    """The number of tokens that came within that time."""
    deadline = time.perf_counter() + seconds
    wanted = sum(job.output_tokens for job in jobs)
    for job in jobs:
        manager.add_request(job.prompt, max_new_tokens=job.output_tokens, streaming=True)
    by_request: dict[str, int] = {}
    count = 0
    while count < wanted and time.perf_counter() < deadline:
        if output := manager.get_result(timeout=1):
            if output.error:
                raise RuntimeError(f"transformers failed a request: {output.error}")
            count += len(output.generated_tokens) - by_request.get(output.request_id, 0)
            by_request[output.request_id] = len(output.generated_tokens)
        elif not manager.is_running():
            raise RuntimeError("transformers' generation thread has stopped")
    return count


def report(
    model: transformers.PreTrainedModel,
    runs: list[Run],
    batching: transformers.ContinuousBatchingConfig | None = None,
) -> None:
    sampling = transformers.GenerationConfig(
        do_sample=True, temperature=TEMPERATURE, top_k=0, eos_token_id=_NO_EOS, pad_token_id=0
    )
    for run in runs:
        manager = model.init_continuous_batching(sampling, batching)
        graphs = manager.continuous_batching_config.use_cuda_graph
        print(f"with {model.config._attn_implementation}; graphs for (mixed, decode): {graphs}")
        manager.warmup()
        manager.start()
        try:
            generate(manager, [Job([1, 2], 2)], _SECONDS_FOR_A_RUN)
            start = time.perf_counter()
            count = generate(manager, run.jobs, _SECONDS_FOR_A_RUN)
            seconds = time.perf_counter() - start
        finally:
            manager.stop(hard_stop=True)
            manager.destroy()
        done = count / sum(job.output_tokens for job in run.jobs)
        cut = "" if done == 1 else f", over the first {done:.0%} of the tokens"
        print(f"{run.name:30} {count / seconds:8.0f} tokens/s{cut}")


def main() -> None:
    print(f"transformers {transformers.__version__}")
    with Attempts() as attempts:
        for folder, runs in standard_runs().items():
            with attempts.attempt(folder.name):
                report(load(folder, torch.device("cuda"), torch.bfloat16), runs)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
