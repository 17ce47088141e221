import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.support.batches import OPTIONS, sample


@pytest.fixture(params=[*usable_instruction_sets(), "reference"])
def kernels(request):
    torch.manual_seed(0)
    return ReferenceKernels() if request.param == "reference" else CpuKernels(request.param, 2)


def probabilities(logits, temperature=1.0, top_k=1000, top_p=1.0, min_p=0.0):
    scores = logits[None] / temperature
    for warper in TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        scores = warper(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("constant", ["seeds", "positions"])
def test_draws_follow_the_distribution_that_transformers_defines(kernels, options, constant):
    draws = 2000 if kernels.name == "reference" else 40_000
    logits = torch.randn(21)
    drawn = sample(kernels, logits.repeat(draws, 1), **{constant: np.full(draws, 3)}, **options)
    counts = torch.tensor(drawn).bincount(minlength=21)
    expected = probabilities(logits, **options) * draws
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("options", [*OPTIONS, {"temperature": 0.0}], ids=str)
def test_every_back_end_draws_the_same_tokens(kernels, options):
    logits = torch.randn(40, 5003) * 3
    assert sample(kernels, logits, **options) == sample(ReferenceKernels(), logits, **options)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-20}, {"top_k": 1, "temperature": 100.0}, {"top_p": 0.0}, {"min_p": 1.0}],
    ids=str,
)
def test_extreme_options_come_to_the_likeliest_token(kernels, options):
    logits = torch.randn(50, 100) - 10
    assert sample(kernels, logits, **options) == logits.argmax(1).tolist()


def test_filters_that_keep_everything_change_nothing(kernels):
    logits = torch.randn(50, 100)
    assert sample(kernels, logits, top_k=2**31 - 1, top_p=1 - 2**-24) == sample(kernels, logits)


def test_greedy_takes_the_first_of_equals(kernels):
    logits = torch.zeros(1, 100)
    logits[0, [37, 66, 99]] = 1
    assert sample(kernels, logits, temperature=0.0) == [37]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_fails_alone(kernels, temperature):
    logits = torch.full((4, 50), -math.inf)
    logits[:3, 7] = 0
    logits[0, 49], logits[2, 3] = math.nan, math.inf
    assert sample(kernels, logits, temperature=temperature, top_k=5, top_p=0.9) == [-1, 7, -1, -1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_ids_past_the_vocabulary_are_never_drawn(kernels, temperature):
    logits = torch.randn(50, 64)
    logits[:, 35:] = 100
    assert set(sample(kernels, logits, vocab_size=35, temperature=temperature)) <= set(range(35))
