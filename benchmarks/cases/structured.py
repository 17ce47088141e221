"""Compares answers under JSON schemas with free answers of the same lengths, in one `LLM`."""

import json
from argparse import ArgumentParser, Namespace
from itertools import cycle, islice

import jsonschema

from benchmarks.support.comparison import Side, compare
from benchmarks.support.models import SMALL_MODEL
from benchmarks.support.schemas import SCHEMAS, Schema
from nanoserve import LLM, RequestOutput, SamplingParams
from nanoserve.bench.workloads import MAX_IN_FLIGHT

# The limit is needed because a few answers under the recursive schema never end.
_MAX_TOKENS = 200


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--answers", type=int, default=220, help="in a round; default: %(default)s")
    parser.set_defaults(model=SMALL_MODEL, rounds=5)


def run(arguments: Namespace) -> None:
    llm = LLM(arguments.model, max_num_seqs=MAX_IN_FLIGHT, speculative_model="none")
    schemas = list(islice(cycle(SCHEMAS), arguments.answers))
    constrained_answers: list[list[RequestOutput]] = []  # by round

    def run_constrained(round_number: int) -> int:
        params = [
            SamplingParams(max_tokens=_MAX_TOKENS, json_schema=schema, seed=seed)
            for seed, schema in enumerate(schemas, round_number * len(schemas))
        ]
        answers = _chat(llm, params, label=f"A{round_number}")
        constrained_answers.append(answers)
        return sum(len(answer.token_ids) for answer in answers)

    def run_free(round_number: int) -> int:
        params = [
            SamplingParams(max_tokens=len(answer.token_ids), ignore_eos=True)
            for answer in constrained_answers[round_number]
        ]
        answers = _chat(llm, params, label=f"B{round_number}")
        return sum(len(answer.token_ids) for answer in answers)

    # The constrained side runs first, because its answers set the free side's lengths.
    sides = [Side("constrained", run_constrained, baseline="free"), Side("free", run_free)]
    compare("JSON schemas", sides, range(arguments.rounds))
    num_finished = sum(_validate_finished(answers, schemas) for answers in constrained_answers)
    print(f"{num_finished} of {arguments.rounds * len(schemas)} answers finished, all valid")


def _chat(llm: LLM, params: list[SamplingParams], label: str) -> list[RequestOutput]:
    """`label` begins the prompt, so that no run finds more in the prefix cache than another."""
    chat = [{"role": "user", "content": f"{label}: an example, as JSON."}]
    return llm.chat([chat] * len(params), params, use_tqdm=False)


def _validate_finished(answers: list[RequestOutput], schemas: list[Schema]) -> int:
    """Checks each answer that was not cut short against its schema, and returns their number."""
    num_finished = 0
    for answer, schema in zip(answers, schemas, strict=True):
        if answer.finish_reason == "stop":
            jsonschema.validate(json.loads(answer.text), schema)
            num_finished += 1
    return num_finished
