"""The sweep's prompts, and what transformers computes for them."""

import random
from pathlib import Path
from typing import Any, TypedDict

import torch

from benchmarks.sweep.checkpoints import Architecture
from benchmarks.sweep.config_tables import NUM_SPECIAL_TOKENS, VOCAB_SIZE

NUM_NEW_TOKENS = 5
# The last prompt starts with this many tokens of the first, which fill two blocks and a part.
_NUM_SHARED_TOKENS = 35


class Expected(TypedDict):
    """transformers' greedy answer to one prompt."""

    prompt: list[int]
    answer: list[int]
    logprobs: torch.Tensor  # [prompt + answer - 1, vocabulary]; row i predicts token i + 1


def run_oracle(architecture: Architecture, folder: Path) -> list[Expected]:
    """Loads the checkpoint from its files, so that the oracle sees what nanoserve sees."""
    model, report = architecture.auto_class.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"its own checkpoint lacks {min(report['missing_keys'])}")
    return [_answer(model, prompt) for prompt in _prompts()]


def _prompts() -> list[list[int]]:
    generator = random.Random(0)
    ordinary_ids = range(NUM_SPECIAL_TOKENS, VOCAB_SIZE)
    first, *others, tail = (generator.choices(ordinary_ids, k=size) for size in (45, 3, 29, 6))
    return [first, *others, first[:_NUM_SHARED_TOKENS] + tail]


@torch.inference_mode()
def _answer(model: Any, prompt: list[int]) -> Expected:
    """Every token comes from a pass over the whole sequence, so no cache is involved."""
    answer: list[int] = []
    rows = []
    for _ in range(NUM_NEW_TOKENS):
        logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0]
        rows.append(logits[-1:] if answer else logits[-len(prompt) :])
        # Special tokens are never chosen, because models treat padding and images differently.
        answer.append(NUM_SPECIAL_TOKENS + int(logits[-1, NUM_SPECIAL_TOKENS:VOCAB_SIZE].argmax()))
    logprobs = torch.cat(rows).float().log_softmax(dim=-1)
    if logprobs.isnan().any():
        raise ValueError("its logits are not finite")
    return Expected(prompt=prompt, answer=answer, logprobs=logprobs)
