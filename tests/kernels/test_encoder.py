"""Checks the C++ kernels of encoders and pooling against the reference, and in any batch."""

from itertools import pairwise
from typing import get_args

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from nanoserve.kernels.interface import (
    AttentionHeads,
    FusedMatrix,
    LayerNormParams,
    PointwiseActivation,
    PoolingMode,
)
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
