"""The in-memory form of quantized weights, and each C++ build's products with it."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.interface import linear_by_segments
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.quantized import Factor, concat_outputs, dequantize
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.support.batches import ints, lossless_activations
from tests.support.forms import FORMS, random_form

REFERENCE = ReferenceKernels()
every_form = pytest.mark.parametrize("form", FORMS)


def shuffled(weight):
    """The weight with its inputs in a random order, as GPTQ's act-order leaves them."""
    return replace(weight, input_order=torch.randperm(weight.columns).int())


def check_values(kernels, form, outputs, inputs):
    weight = random_form(form, outputs, inputs)
    values = dequantize(weight)
    bias = torch.randn(outputs)
    x = lossless_activations(26, inputs)
    exact = x.double() @ values.double().T + bias
    # Scales and offsets cancel, so the error is relative to the largest term of each output.
    largest_terms = x.abs().amax(1, keepdim=True) * values.abs().amax() + bias.abs()
    bound = largest_terms * (inputs + 1) * 2**-22
    matrix = kernels.pack(weight, bias)
    for rows in slice(None), slice(1):  # A single row has a microkernel of its own.
        assert ((kernels.linear(x[rows], matrix) - exact[rows]).abs() <= bound[rows]).all()
    # The kernels add the zero code's value to a stored offset, which rounds once more.
    offset_error = 2**-23 * values.abs().max() if weight.offsets else 0
    rows = kernels.embed(ints(range(outputs)), matrix, 0)
    assert_close(rows, values, rtol=2**-22, atol=offset_error)


@every_form
def test_linear_and_embed_keep_every_value(kernels, form):
    for outputs, inputs in (1, 1), (33, 45), (70, 600):
        for backend in REFERENCE, kernels:
            check_values(backend, form, outputs, inputs)


@every_form
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, with_threads, form):
    matrix = kernels.pack(random_form(form, 74, 290), torch.randn(74))
    x = torch.randn(250, 290)  # These are more rows than a task keeps the sums of.
    whole = with_threads(1).linear(x, matrix)
    for rows in range(1, 14):  # These reach every shape of tile.
        assert torch.equal(kernels.linear(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])
    assert torch.equal(kernels.linear(x, matrix, "silu"), kernels.act_and_mul(whole, "silu"))


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "FP8"])
def test_a_value_that_is_not_finite_spoils_only_its_own_row(kernels, form):
    x = torch.randn(5, 64)
    x[1, 3] = math.nan
    x[3, 60] = math.inf
    out = kernels.linear(x, kernels.pack(random_form(form, 20, 64)))
    assert out[0::2].isfinite().all()
    assert not out[1::2].isfinite().any()


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "AWQ", "NVFP4", "FP8 by 128"])
def test_a_weight_takes_little_more_memory_than_its_codes_and_factors(kernels, form):
    weight = random_form(form, 64, 2048)
    factor_bytes = sum(each.values.nbytes for each in weight.scales + weight.offsets)
    stored_bytes = weight.codes.numel() * weight.bits // 8 + factor_bytes
    assert stored_bytes <= kernels.pack(weight).nbytes < 1.04 * stored_bytes


@pytest.mark.parametrize("gate", [None, "silu"])
def test_segments_may_differ_in_type_and_in_order(kernels, gate):
    def fused(*weights):
        return FusedMatrix(
            tuple(kernels.pack(each, torch.randn(len(dequantize(each)))) for each in weights)
        )

    def weight(form, outputs):
        return random_form(form, outputs, 300)

    x = torch.randn(20, 300)
    for matrix in [
        fused(weight("Q4_K", 40), weight("Q6_K", 7), weight("Q4_K", 27)),
        fused(weight("Q8_0", 30), torch.randn(20, 300), shuffled(weight("FP8", 24))),
        fused(shuffled(weight("AWQ", 30)), shuffled(weight("AWQ", 20)), weight("AWQ", 24)),
    ]:
        apart = linear_by_segments(kernels, x, matrix, gate)
        assert torch.equal(kernels.linear(x, matrix, gate), apart)


@pytest.mark.parametrize("form", ["Q4_K", "Q8_0", "AWQ", "NVFP4", "FP8 by 128", "FP8"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_shard_may_begin_and_end_anywhere(kernels, form, is_shuffled):
    weight = random_form(form, 20, 700)
    if is_shuffled:
        weight = shuffled(weight)
    values = dequantize(weight)
    for start, stop in pairwise([0, 256, 352, 400, 411, 412, 700]):
        shard = weight.select_inputs(range(start, stop))
        assert torch.equal(dequantize(shard), values[:, start:stop])
        # One input in each row is quantized without loss, wherever the groups fall.
        product = kernels.linear(torch.eye(stop - start), kernels.pack(shard))
        assert_close(product.T, values[:, start:stop], rtol=0, atol=1e-5 * values.abs().max())


def test_groups_that_the_kernels_cannot_take_are_padded():
    weight = replace(random_form("Q4_0", 5, 60), scales=(Factor(torch.randn(5, 3), 24),))
    padded = weight.select_inputs(range(60))
    assert padded.group_size == 32
    assert torch.equal(dequantize(padded), dequantize(weight))


def test_only_neighbours_of_one_type_are_concatenated():
    weights = [random_form(form, 3, 300) for form in ("Q4_K", "Q4_K", "IQ4_XS", "Q4_K")]
    weights += [shuffled(weights[0]), shuffled(weights[0]), torch.ones(2, 300), torch.ones(1, 300)]
    segments = [dequantize(segment) for segment in concat_outputs(weights)]
    assert [len(segment) for segment in segments] == [6, 3, 3, 3, 3, 3]
    assert torch.equal(torch.cat(segments), torch.cat([dequantize(each) for each in weights]))
