"""Checks the sampling kernel of the reference and of each C++ build."""

import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.support.batches import SAMPLING_OPTIONS, sample


@pytest.fixture(params=[*usable_instruction_sets(), "reference"])
def kernels(request):
    torch.manual_seed(0)
    return ReferenceKernels() if request.param == "reference" else CpuKernels(request.param, 2)


def probabilities(logits, temperature=1.0, top_k=1000, top_p=1.0, min_p=0.0):
    """Returns the distribution that transformers samples from."""
    processed = logits[None] / temperature
    for warper in TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p):
        processed = warper(None, processed)
    return processed[0].softmax(0)


@pytest.mark.parametrize("options", SAMPLING_OPTIONS, ids=str)
@pytest.mark.parametrize("constant", ["seeds", "positions"])
def test_samples_follow_the_distribution_that_transformers_defines(kernels, options, constant):
    num_samples = 2000 if kernels.name == "reference" else 40_000
    logits = torch.randn(21)
    # One of the seed and the position is the same in every row, and the other varies.
    fixed = {constant: np.full(num_samples, 3)}
    token_ids = sample(kernels, logits.repeat(num_samples, 1), **fixed, **options)
    counts = torch.tensor(token_ids).bincount(minlength=21)
    expected = probabilities(logits, **options) * num_samples
    kept = expected > 0
    assert counts[~kept].sum() == 0
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    degrees_of_freedom = kept.sum() - 1
    assert chi_square < degrees_of_freedom + 5 * math.sqrt(2 * degrees_of_freedom)


@pytest.mark.parametrize("options", [*SAMPLING_OPTIONS, {"temperature": 0.0}], ids=str)
def test_every_back_end_samples_the_same_tokens(kernels, options):
    logits = torch.randn(40, 5003) * 3
    assert sample(kernels, logits, **options) == sample(ReferenceKernels(), logits, **options)


@pytest.mark.parametrize("top_k", [0, 2, 50, 700, 4000])
@pytest.mark.parametrize("top_p", [0.02, 0.9, 1.0])
def test_top_k_and_top_p_agree_with_a_sort_on_awkward_rows(kernels, top_k, top_p):
    size = 5003
    rows = [
        torch.randn(size) * 0.01,  # Top-p rejects many winners in a flat row.
        torch.randn(size).round(),  # There are many ties.
        torch.zeros(size),
        torch.linspace(5, -5, size),  # The best tokens are neighbours.
        torch.randn(size).where(torch.rand(size) < 0.003, -math.inf),  # A grammar allows few.
        torch.randn(size) + 9 * (torch.arange(size) % 400 == 3),  # The best share a few lanes.
    ]
    logits = torch.stack(rows).repeat(3, 1)
    options = {"top_k": top_k, "top_p": top_p}
    assert sample(kernels, logits, **options) == sample(ReferenceKernels(), logits, **options)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e-20}, {"top_k": 1, "temperature": 100.0}, {"top_p": 0.0}, {"min_p": 1.0}],
    ids=str,
)
def test_extreme_options_sample_the_most_likely_token(kernels, options):
    logits = torch.randn(50, 100) - 10
    assert sample(kernels, logits, **options) == logits.argmax(1).tolist()


def test_filters_that_keep_everything_change_nothing(kernels):
    logits = torch.randn(50, 100)
    assert sample(kernels, logits, top_k=2**31 - 1, top_p=1 - 2**-24) == sample(kernels, logits)


def test_greedy_takes_the_first_of_equal_logits(kernels):
    logits = torch.zeros(1, 100)
    logits[0, [37, 66, 99]] = 1
    assert sample(kernels, logits, temperature=0.0) == [37]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_fails_alone(kernels, temperature):
    logits = torch.full((4, 50), -math.inf)
    logits[:3, 7] = 0
    logits[0, 49] = math.nan
    logits[2, 3] = math.inf
    assert sample(kernels, logits, temperature=temperature, top_k=5, top_p=0.9) == [-1, 7, -1, -1]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_ids_past_the_vocabulary_are_never_sampled(kernels, temperature):
    logits = torch.randn(50, 64)
    logits[:, 35:] = 100
    assert set(sample(kernels, logits, vocab_size=35, temperature=temperature)) <= set(range(35))
