"""Compares `mixed` spread over eight LoRA adapters with `mixed` on the base model."""

import tempfile
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import peft
import transformers

from benchmarks.support.comparison import Side, compare
from benchmarks.support.targets import run_on_llm, workload_rounds
from nanoserve import LLM
from nanoserve.bench.workloads import MAX_IN_FLIGHT

_ADAPTERS = [f"adapter-{index}" for index in range(8)]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--lora-rank", type=int, default=16, help="default: %(default)s")


def run(arguments: Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _save_random_adapters(arguments.model, arguments.lora_rank, Path(folder))
        base = LLM(arguments.model, max_num_seqs=MAX_IN_FLIGHT, speculative_model="none")
        adapted = LLM(
            arguments.model, max_num_seqs=MAX_IN_FLIGHT, speculative_model="none", lora_dir=folder
        )
        sides = [
            Side("base", partial(run_on_llm, base)),
            Side("adapters", partial(run_on_llm, adapted, adapters=_ADAPTERS), baseline="base"),
        ]
        compare("mixed", sides, workload_rounds("mixed", arguments.rounds))


def _save_random_adapters(model: str, lora_rank: int, folder: Path) -> None:
    """Each adapter covers every projection."""
    config = peft.LoraConfig(r=lora_rank, target_modules="all-linear")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    for adapter in _ADAPTERS:
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, 0.01)
        adapted.save_pretrained(str(folder / adapter))
