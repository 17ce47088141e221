"""Checks the C++ kernels of encoders and pooling against the reference, and in any batch."""

from itertools import pairwise
from typing import get_args

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import KernelLibrary, usable_instruction_sets
from nanoserve.kernels.layer_types import (
    AttentionHeads,
    LayerNormParams,
    PointwiseActivation,
    PoolingMode,
)
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.kernels.test_cpu_kernels import random_weight
from tests.support.batches import ints, whole_sequences

REFERENCE = ReferenceKernels()
# These reach every number of query vectors, every shape of tile, and several segments of keys.
LENGTHS = 1, 2, 3, 12, 0, 21, 38, 47, 48, 49, 64, 65, 150


def activate(kernels, x, activation):
    identity = kernels.pack(torch.ones(1, 1))
    return kernels.linear(x[:, None], identity, activation=activation)[:, 0]


@pytest.mark.parametrize("activation", get_args(PointwiseActivation))
def test_an_activation_is_as_exact_as_float32(kernels, activation):
    x = torch.cat([torch.linspace(-9, 9, 3001), torch.tensor([-1e9, -100, 0, 100, 1e9, torch.nan])])
    exact = {
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "relu": functional.relu,
        "silu": functional.silu,
        "tanh": torch.tanh,
        "sigmoid": torch.sigmoid,
    }[activation](x.double())
    actual = activate(kernels, x, activation).double()
    assert_close(actual, exact, rtol=2e-7, atol=2e-7, equal_nan=True)
    expected = activate(REFERENCE, x, activation).double()
    assert_close(expected, exact, rtol=1e-6, atol=2e-6, equal_nan=True)


def test_an_activation_follows_the_bias_of_each_segment(kernels):
    weights = [random_weight(37, 70, dtype) for dtype in (torch.int8, torch.float32)]
    matrix = FusedMatrix(tuple(kernels.pack(weight, torch.randn(37)) for weight in weights))
    x = torch.randn(29, 70)
    plain = kernels.linear(x, matrix)
    expected = activate(kernels, plain.flatten(), "gelu").view_as(plain)
    assert torch.equal(kernels.linear(x, matrix, activation="gelu"), expected)


@pytest.fixture
def winograd(monkeypatch):
    """The build that has Winograd's product, made to use it even where it is the slower one."""
    if "avx512_bf16" not in usable_instruction_sets():
        pytest.skip("needs AVX-512 with bf16")
    torch.manual_seed(0)
    monkeypatch.setattr(KernelLibrary, "prefers_winograd", lambda _: True)
    return CpuKernels("avx512_bf16", 3)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (100, 257), (64, 1536)])
def test_winograd_s_product_is_the_same_in_any_batch(winograd, outputs, inputs):
    weight = torch.randn(outputs, inputs)
    bias = torch.randn(outputs)
    x = torch.randn(130, inputs)
    matrix = winograd.pack(weight, bias, is_compute_bound=True)
    assert matrix.fields["scales"] is not None
    whole = winograd.linear(x, matrix)
    exact = x.double() @ weight.double().T + bias
    assert_close(whole.double(), exact, rtol=0, atol=32 * (inputs + 1) * 2**-24)
    for rows in range(1, 27):  # These reach every shape of tile.
        assert torch.equal(winograd.linear(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])
    assert torch.equal(winograd.embed(ints([outputs - 1]), matrix, 0), weight[-1:])


# An ordinary product's error is about 5e-7 in all three. The last two have large sums of pairs.
@pytest.mark.parametrize(
    ("kind", "max_error"), [("normal", 1e-6), ("positive", 3e-6), ("outliers", 1e-5)]
)
def test_winograd_s_error_does_not_depend_on_magnitudes(winograd, kind, max_error):
    weight = torch.randn(48, 768) * torch.logspace(-8, 8, 48)[:, None]
    x = torch.randn(40, 768) * torch.logspace(-8, 8, 40)[:, None]
    if kind == "positive":
        x = x.abs()
    elif kind == "outliers":
        x[:, :2] *= 1000  # These two are multiplied by each other.
    product = winograd.linear(x, winograd.pack(weight, is_compute_bound=True))
    errors = product.double() - x.double() @ weight.double().T
    typical_sizes = x.norm(dim=1, keepdim=True) * weight.norm(dim=1) / 768**0.5
    assert (errors / typical_sizes).square().mean().sqrt() < max_error


def test_winograd_s_product_of_zeros_and_of_rows_that_are_not_finite(winograd):
    weight = torch.randn(5, 70)
    weight[0] = 0
    x = torch.randn(4, 70)
    x[0] = 0
    x[1, 3] = torch.inf
    x[2, 69] = torch.nan
    product = winograd.linear(x, winograd.pack(weight, is_compute_bound=True))
    assert product[0].abs().max() < 1e-20
    assert product[3, 0].abs() < 1e-20
    assert not product[1:3].isfinite().any()
    assert_close(product[3], weight @ x[3], rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [1, 21, 384])
def test_add_layer_norm(kernels, size):
    norm = LayerNormParams(torch.randn(size), torch.randn(size), 1e-5)
    residual = torch.randn(9, size) + 100  # A variance from E[x^2] - mean^2 would be far off.
    for update in None, torch.randn(9, size):
        actual = residual.clone()
        expected = REFERENCE.add_layer_norm(update, residual.clone(), norm)
        assert torch.equal(kernels.add_layer_norm(update, actual, norm), actual)
        assert_close(actual, expected, rtol=0, atol=2e-4)


def test_add_embeddings(kernels):
    table = torch.randn(5, 21)
    x = torch.randn(5, 21)
    expected = x + torch.stack([table[4], 0 * x[0], table[0], 0 * x[0], table[4]])
    for backend in REFERENCE, kernels:
        actual = x.clone()
        backend.add_embeddings(actual, table, ints([4, 5, 0, -1, 4]))
        assert torch.equal(actual, expected)


@pytest.mark.parametrize(("size", "reach"), [(32, None), (64, 200), (13, 7), (1, 0)])
def test_encoder_attention(kernels, with_threads, size, reach):
    heads = AttentionHeads(2, 2, size)
    bias = None if reach is None else torch.randn(2, 2 * reach + 1)
    qkv = torch.randn(sum(LENGTHS), 6 * size)
    batch = whole_sequences(LENGTHS)
    whole = kernels.encoder_attention(qkv, heads, 0.3, bias, batch)
    assert_close(whole, REFERENCE.encoder_attention(qkv, heads, 0.3, bias, batch))
    one_thread = with_threads(1)
    for start, end in pairwise(batch.query_starts.tolist()):
        alone = whole_sequences([end - start])
        result = one_thread.encoder_attention(qkv[start:end], heads, 0.3, bias, alone)
        assert torch.equal(result, whole[start:end])


def test_scores_that_are_far_apart_neither_overflow_nor_vanish(kernels):
    arguments = torch.randn(150, 48), AttentionHeads(1, 1, 16), 100, None, whole_sequences([150])
    expected = REFERENCE.encoder_attention(*arguments)
    assert_close(kernels.encoder_attention(*arguments), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("column", [0, 16, 32], ids=["query", "key", "value"])
def test_a_nan_shows_in_its_own_sequence_and_in_no_other(kernels, column):
    qkv = torch.randn(80, 48)
    qkv[5, column] = torch.nan
    batch = whole_sequences([5, 70, 5])
    out = kernels.encoder_attention(qkv, AttentionHeads(1, 1, 16), 1, None, batch)
    assert out[5].isnan().any()
    assert out[:5].isfinite().all()
    assert out[75:].isfinite().all()


@pytest.mark.parametrize("mode", get_args(PoolingMode))
def test_pool(kernels, mode):
    hidden = torch.randn(60, 21)
    hidden[7, 3] = torch.nan
    starts, ends = ints([0, 1, 5, 5, 12]), ints([1, 5, 5, 10, 60])
    expected = REFERENCE.pool(hidden, starts, ends, mode)
    pooled = kernels.pool(hidden, starts, ends, mode)
    assert_close(pooled, expected, equal_nan=True)
    assert torch.equal(kernels.pool(hidden[12:], ints([0]), ints([48]), mode), pooled[-1:])


def test_l2_normalize(kernels):
    x = torch.randn(6, 21)
    x[1] = 0
    x[2, 20] = torch.nan
    assert_close(kernels.l2_normalize(x), REFERENCE.l2_normalize(x), equal_nan=True)
