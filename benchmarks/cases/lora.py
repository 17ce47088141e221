"""`mixed` with eight rank-16 adapters on every projection, against the base model, in turns."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import peft
import transformers

from benchmarks.contenders import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES

_ADAPTERS = [f"adapter-{i}" for i in range(8)]


def _save_adapters(model: str, folder: Path) -> None:
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    for name in _ADAPTERS:
        for key, parameter in adapted.named_parameters():
            if "lora_" in key:
                parameter.data.normal_(0, 0.01)
        adapted.save_pretrained(folder / name)


def _speed(llm: LLM, models: list[str], round_number: int) -> float:
    jobs = (workload := SHAPES["mixed"].draw(round_number)).jobs
    params = [
        SamplingParams(temperature=0, max_tokens=j.output_tokens, ignore_eos=True) for j in jobs
    ]
    names = [models[i % len(models)] for i in range(len(jobs))]
    start = time.perf_counter()
    answers = llm.generate([job.prompt for job in jobs], params, use_tqdm=False, model=names)
    assert sum(len(each.token_ids) for each in answers) == workload.output_tokens
    return workload.output_tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, ratios = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        _save_adapters(arguments.model, Path(folder))
        base = LLM(arguments.model, max_num_seqs=MAX_IN_FLIGHT)
        adapted = LLM(arguments.model, max_num_seqs=MAX_IN_FLIGHT, lora_dir=folder)
        for number in range(arguments.rounds):
            speeds = _speed(base, [""], number), _speed(adapted, _ADAPTERS, number)
            ratios.append(speeds[1] / speeds[0])
            print(
                f"base {speeds[0]:.0f} tokens/s, adapters {speeds[1]:.0f}: {ratios[-1]:.1%}",
                flush=True,
            )
    print(f"median {statistics.median(ratios):.1%}")


if __name__ == "__main__":
    main()
