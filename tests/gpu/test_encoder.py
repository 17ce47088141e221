"""Checks the Triton kernels of encoders and pooling against the reference."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.layer_types import (
    AttentionHeads,
    LayerNormParams,
    PointwiseActivation,
    PoolingMode,
)
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.gpu import production
from tests.gpu.target import DEVICE, HALF, needs_full_size
from tests.support.batches import ints, whole_sequences

REFERENCE = ReferenceKernels()
# Triton's interpreter computes with numpy, which warns about NaN.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


def assert_close_in(dtype, actual, expected):
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check_activation(kernels, dtype, size, activation):
    x = torch.tensor([[0.0], [1], [-3], [torch.nan]]).to(DEVICE, dtype)
    matrix = kernels.pack(torch.randn(size, 1).to(dtype))
    plain = kernels.linear(x, matrix).cpu().float()
    identity = REFERENCE.pack(torch.ones(1, 1))
    expected = REFERENCE.linear(plain.view(-1, 1), identity, activation=activation)
    assert_close_in(dtype, kernels.linear(x, matrix, activation=activation), expected.view(4, -1))


@pytest.mark.parametrize("activation", get_args(PointwiseActivation))
def test_linear_with_an_activation(kernels, dtype, activation):
    check_activation(kernels, dtype, 1100, activation)


def check_rows(kernels, dtype, size):
    """Checks the kernels that take one row at a time."""
    table = torch.randn(5, size)
    ids = ints([4, 5, 0, -1])
    expected = torch.randn(4, size) + 3
    residual = expected.to(DEVICE, copy=True)
    kernels.add_embeddings(residual, table.to(DEVICE), ids.to(DEVICE))
    REFERENCE.add_embeddings(expected, table, ids)
    assert torch.equal(residual.cpu(), expected)

    weight, bias = torch.randn(size), torch.randn(size)
    norm = LayerNormParams(weight.to(DEVICE), bias.to(DEVICE), 1e-3)
    for update in None, torch.randn(4, size).to(DEVICE, dtype):
        out = kernels.add_layer_norm(update, residual, norm)
        exact_update = None if update is None else update.cpu().float()
        REFERENCE.add_layer_norm(exact_update, expected, LayerNormParams(weight, bias, 1e-3))
        assert_close_in(torch.float32, residual, expected)
        assert torch.equal(out, residual.to(dtype))

    expected[1] = 0
    expected[2, -1] = torch.nan
    normalized = kernels.l2_normalize(expected.to(DEVICE))
    assert_close_in(torch.float32, normalized, REFERENCE.l2_normalize(expected))


def test_embeddings_layer_norm_and_l2_norm(kernels, dtype):
    check_rows(kernels, dtype, 72)


def check_attention(kernels, dtype, heads, reach, lengths):
    bias = None if reach is None else torch.randn(heads.query, 2 * reach + 1)
    # The last two tokens are padding, which belongs to no sequence.
    qkv = torch.randn(sum(lengths) + 2, 3 * heads.query * heads.size).to(dtype)
    qkv[-2:] = torch.nan
    expected = REFERENCE.encoder_attention(qkv.float(), heads, 0.2, bias, whole_sequences(lengths))
    bias = None if bias is None else bias.to(DEVICE)
    batch = whole_sequences(lengths, DEVICE)
    actual = kernels.encoder_attention(qkv.to(DEVICE), heads, 0.2, bias, batch)
    assert_close_in(dtype, actual[:-2], expected[:-2])


@pytest.mark.parametrize("reach", [None, 40])
def test_encoder_attention(kernels, dtype, reach):
    check_attention(kernels, dtype, AttentionHeads(2, 2, 24), reach, [1, 70, 32, 0])


def check_pool(kernels, dtype, size, mode):
    hidden = torch.randn(60, size).to(dtype)
    hidden[7, 3] = torch.nan
    starts, ends = ints([0, 1, 5, 5, 12]), ints([1, 5, 5, 10, 60])
    actual = kernels.pool(hidden.to(DEVICE), starts.to(DEVICE), ends.to(DEVICE), mode)
    assert_close_in(torch.float32, actual, REFERENCE.pool(hidden, starts, ends, mode))


@pytest.mark.parametrize("mode", get_args(PoolingMode))
def test_pool(kernels, dtype, mode):
    check_pool(kernels, dtype, 72, mode)


@needs_full_size
@pytest.mark.parametrize("name", production.ENCODERS)
def test_the_shapes_of_real_encoders(half, name):
    heads, reach = production.ENCODERS[name]
    size = heads.query * heads.size
    check_activation(half, HALF, 4 * size, "gelu")
    check_rows(half, HALF, size)
    check_attention(half, HALF, heads, reach, [1, 512, 65, 0, 200])
    for mode in get_args(PoolingMode):
        check_pool(half, HALF, size, mode)
