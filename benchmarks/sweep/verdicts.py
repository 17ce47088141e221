"""Runs a checkpoint in nanoserve, and judges its logprobs against the oracle's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch

from benchmarks.sweep.config_tables import NUM_SPECIAL_TOKENS
from benchmarks.sweep.oracle import NUM_NEW_TOKENS, Expected
from nanoserve import LLM, Completion, NanoserveError, SamplingParams
from nanoserve.common.api.sampling_params import MAX_TOP_LOGPROBS
from nanoserve.common.errors import Reason

# The token budget cuts the long prompts into chunks, which share steps with decoding sequences.
_ENGINE_SETTINGS = {
    "max_num_batched_tokens": 20,
    "max_num_seqs": 4,
    "max_seq_len": 64,
    "kvcache_block_size": 16,
    "num_kvcache_blocks": 64,
}
# An error is measured in standard deviations of the oracle's logits. In fp32 the largest error
# counts. With rounded weights the median does, because a token may then go to another expert.
_EXACT_TOLERANCE = 1e-3
# Random weights magnify rounding, so these are wide. An unrelated model's error is about 4.
_ROUNDED_TOLERANCES = {"float16": 0.05, "bfloat16": 0.3, "int8": 0.8, "int4": 2.0}
# With several ranks, a worker that crashes while it starts is reported with one of these.
_CRASH_REASONS = Reason.INTERNAL, Reason.UNAVAILABLE


class Outcome(StrEnum):
    """How the check of one architecture ended."""

    EQUAL = "equal"
    REFUSED = "refused"
    DIFFERS = "differs"
    CRASHED = "crashed"
    NO_CHECKPOINT = "no checkpoint"


@dataclass(frozen=True)
class Verdict:
    """An outcome, with its error or its message."""

    outcome: Outcome
    detail: str
    implementation: str = ""  # empty unless the model ran


def judge(folder: Path, expected: list[Expected], settings: dict[str, Any]) -> Verdict:
    """`settings` go to `LLM`. Any failure but a refusal at start-up is raised."""
    settings = _ENGINE_SETTINGS | {"dtype": "float32"} | settings
    try:
        llm = LLM(folder, **settings)
    except NanoserveError as error:
        if error.reason in _CRASH_REASONS:
            raise
        return Verdict(Outcome.REFUSED, str(error).replace(str(folder), folder.name))
    with llm:
        implementation = llm.model_info().implementation
        answers = _generate(llm, [each["prompt"] for each in expected])

    errors = {}
    for index, (answer, oracle) in enumerate(zip(answers, expected, strict=True)):
        for position, error_size in _errors(answer, oracle):
            errors[f"token {position} of sequence {index}"] = error_size
    sizes = torch.tensor(list(errors.values()))
    precision = settings.get("quantization") or settings["dtype"]
    if precision in _ROUNDED_TOLERANCES:
        is_equal = float(sizes.median()) <= _ROUNDED_TOLERANCES[precision]
        detail = f"median error {sizes.median():.1e}"
    else:
        wrong = [place for place, size in errors.items() if not size <= _EXACT_TOLERANCE]
        is_equal = not wrong
        detail = f"largest error {sizes.max():.1e}"
        if wrong:
            detail += f"; {len(wrong)} of {len(errors)} tokens differ, from {wrong[0]}"
    return Verdict(Outcome.EQUAL if is_equal else Outcome.DIFFERS, detail, implementation)


def _generate(llm: LLM, prompts: list[list[int]]) -> list[Completion]:
    """Runs the prompts as one batch, but for the last, which follows from the prefix cache."""
    params = SamplingParams(
        temperature=0,
        max_tokens=NUM_NEW_TOKENS,
        ignore_eos=True,
        logit_bias=dict.fromkeys(range(NUM_SPECIAL_TOKENS), -100),
        logprobs=MAX_TOP_LOGPROBS,
    )
    # A request for prompt logprobs cannot use the cache, so the last one does not ask for them.
    scoring = replace(params, prompt_logprobs=MAX_TOP_LOGPROBS)
    answers = llm.generate(prompts[:-1], scoring, use_tqdm=False)
    (cached,) = llm.generate(prompts[-1:], params, use_tqdm=False)
    if not (cached.usage and cached.usage.cached_tokens):
        raise RuntimeError("the last prompt did not hit the prefix cache")
    return [*answers, cached]


def _errors(answer: Completion, oracle: Expected) -> Iterator[tuple[int, float]]:
    """Yields each position, and the largest error among its token and its likeliest tokens."""
    prompt_length = len(oracle["prompt"])
    token_ids = oracle["prompt"] + oracle["answer"]
    entries = list(enumerate(answer.prompt_logprobs))[1:]
    entries += zip(range(prompt_length, len(token_ids)), answer.logprobs, strict=True)
    for position, entry in entries:
        row = oracle["logprobs"][position - 1]
        candidates = [entry, *entry.top]
        ours = torch.tensor([each.logprob for each in candidates])
        theirs = row[[each.token_id for each in candidates]]
        # Another token than the oracle's is as wrong as it is less likely, so a tie is no error.
        shortfall = row[token_ids[position]] - row[entry.token_id]
        error = torch.maximum((ours - theirs).abs().max(), shortfall)
        yield position, float(error / row[row > -1e4].std())
        if entry.token_id != token_ids[position]:
            return  # The two sequences have parted.
