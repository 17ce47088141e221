"""What JSON schemas cost: the same prompts and answer lengths, with and without them, in turns."""

import argparse
import json
import statistics
import time
from dataclasses import replace

import jsonschema

from benchmarks.schemas import SCHEMAS
from nanoserve import LLM, Completion, SamplingParams

_ANSWERS = 220  # a few never end the recursive one


def timed(llm: LLM, params: list[SamplingParams], label: str) -> tuple[list[Completion], float]:
    # Every run has prompts of its own, so that none finds more in the cache than another.
    chats = [[{"role": "user", "content": f"{label}: an example, as JSON."}]] * len(params)
    start = time.perf_counter()
    answers = llm.chat(chats, params, use_tqdm=False)
    return answers, sum(len(each.token_ids) for each in answers) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    llm, ratios = LLM(arguments.model, max_num_seqs=32), []
    for number in range(arguments.rounds):
        schemas = [SCHEMAS[index % len(SCHEMAS)] for index in range(_ANSWERS)]
        base = SamplingParams(max_tokens=200)
        params = [
            replace(base, json_schema=s, seed=number * _ANSWERS + i) for i, s in enumerate(schemas)
        ]
        answers, bound = timed(llm, params, f"A{number}")
        lengths = [replace(base, max_tokens=len(a.token_ids), ignore_eos=True) for a in answers]
        _, free = timed(llm, lengths, f"B{number}")
        finished = [
            pair for pair in zip(answers, schemas, strict=True) if pair[0].finish_reason == "stop"
        ]
        for answer, schema in finished:
            jsonschema.validate(json.loads(answer.text), schema)
        ratios.append(bound / free)
        print(f"{len(finished)} of {_ANSWERS} finished, all valid; {bound:.0f}/{free:.0f} tokens/s")
    print(f"median {statistics.median(ratios):.1%} ({min(ratios):.1%} to {max(ratios):.1%})")


if __name__ == "__main__":
    main()
