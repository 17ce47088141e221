"""Checks the Triton kernels for quantized weights against the reference on the same values."""

import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.eight_bit import as_kernel_argument, narrow, widen
from nanoserve.kernels.gpu.quantized import linear
from nanoserve.kernels.gpu.quantized.matrix import BLOCK_COLUMNS
from nanoserve.kernels.matrices import FusedMatrix
from nanoserve.kernels.quantized import Factor, dequantize, round_to_int8
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.gpu.production import COMMON_FORMS
from tests.gpu.target import DEVICE, HALF, needs_full_size, needs_gpu, needs_real_kernels
from tests.support.batches import ints
from tests.support.forms import FORMS, FP8, random_form

REFERENCE = ReferenceKernels()
# Triton's interpreter computes with numpy, which warns about NaN.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


def random_weight(form, outputs, inputs):
    if form == "int8":
        return round_to_int8(torch.randn(outputs, inputs))
    return random_form(form, outputs, inputs)


def lossless_in_blocks(rows, inputs, code_dtype):
    """Returns activations that lose nothing if each block of them is quantized to `code_dtype`."""
    largest = 448 if code_dtype == FP8 else 127
    x = torch.randint(-largest, largest, (rows, inputs)).float()
    x = x.to(FP8).float() if code_dtype == FP8 else x
    x[:, ::BLOCK_COLUMNS] = largest
    scales = 2.0 ** torch.randint(-11, -8, (rows, triton.cdiv(inputs, BLOCK_COLUMNS)))
    return x * scales.repeat_interleave(BLOCK_COLUMNS, dim=1)[:, :inputs]


def assert_product(actual, x, values, bias=None):
    """Allows for rounding each weight and each result to the dtype of `actual`."""
    expected = REFERENCE.linear(x, REFERENCE.pack(values, bias))
    epsilon = max(torch.finfo(actual.dtype).eps, 1e-5)  # In float32, the sums' errors dominate.
    sizes_of_terms = (x.square() @ values.square().T).sqrt()
    tolerance = epsilon * (expected.abs() + 2 * sizes_of_terms) + 1e-6
    assert ((actual.cpu() - expected).abs() <= tolerance).all()


def check_linear(kernels, weight, rows):
    """The last of three or more rows is not finite, which must spoil no other."""
    x = lossless_in_blocks(rows, weight.inputs, weight.codes.dtype)
    bias = (torch.randn(weight.outputs) / 8).to(kernels.activation_dtype).float()
    num_finite = rows - 1 if rows >= 3 else rows
    x[num_finite:, -1] = math.inf
    actual = kernels.linear(x.to(DEVICE), kernels.pack(weight, bias))
    assert_product(actual[:num_finite], x[:num_finite], dequantize(weight), bias)
    assert not actual[num_finite:].isfinite().any()


@pytest.mark.parametrize("form", [*FORMS, "int8"])
def test_every_form_with_split_k(half, form):
    check_linear(half, random_weight(form, 48, 528), rows=3)


@pytest.mark.parametrize("form", [*FORMS, "int8"])
def test_embeddings_keep_every_value(half, form):
    weight = random_weight(form, 20, 272)
    ids = ints([30, 9, -1, *range(10, 30)])
    expected = REFERENCE.embed(ids, REFERENCE.pack(weight), 10, 0.5)
    actual = half.embed(ids.to(DEVICE), half.pack(weight), 10, 0.5)
    # A GPU rounds scale * code + offset once, and the reference twice.
    assert_close(actual.cpu(), expected, rtol=0, atol=2**-22 * expected.abs().max())


@pytest.mark.parametrize("form", [*COMMON_FORMS, "int8"])
@pytest.mark.parametrize("rows", [40, 260])
def test_larger_batches(half, form, rows):
    check_linear(half, random_weight(form, 48, 144), rows)


def test_a_large_weight_is_dequantized_in_chunks(half, monkeypatch):
    monkeypatch.setattr(linear, "_MAX_DEQUANTIZED_VALUES", 1)
    check_linear(half, random_form("Q4_K", 272, 32), rows=260)


@pytest.mark.parametrize(("form", "rows"), [("FP8", 3), ("FP8", 70), ("FP8 by 128", 70)])
def test_fp8_with_and_without_matrix_units_for_it(either_chip, form, rows):
    check_linear(either_chip, random_form(form, 48, 144), rows)


@pytest.mark.parametrize(
    ("form", "outputs", "inputs", "rows"),
    [("Q4_K", 1, 1, 1), ("Q4_K", 70, 45, 150), ("int8", 131, 45, 130)],
)
def test_sizes_that_fill_no_tile(kernels, form, outputs, inputs, rows):
    check_linear(kernels, random_weight(form, outputs, inputs), rows)


def test_the_largest_int8_sums_in_groups_and_splits(half):
    weight = random_form("Q8_0", 16, 512)  # It has a row of -128 and a row of 127.
    weight = replace(weight, scales=(Factor(torch.rand(16, 2) / 64, 256),))
    x = torch.full((65, 512), 127 / 128)
    assert_product(half.linear(x.to(DEVICE), half.pack(weight)), x, dequantize(weight))


@needs_real_kernels
@pytest.mark.parametrize(("form", "max_error"), [("int8", 0.01), ("FP8", 0.04)])
def test_only_a_large_batch_has_8_bit_activations(either_chip, form, max_error):
    weight = random_weight(form, 48, 128)
    matrix = either_chip.pack(weight)
    x = torch.randn(65, 128).to(HALF)
    exact = x.float() @ dequantize(weight).T

    def error(rows):
        actual = either_chip.linear(x[:rows].to(DEVICE), matrix).cpu()
        return (actual - exact[:rows]).norm() / exact[:rows].norm()

    assert error(64) < torch.finfo(HALF).eps / 2
    is_widened = matrix.data.dtype == torch.uint8
    assert (error(65) < 2 * error(64)) == is_widened
    assert error(65) < max_error


@pytest.mark.parametrize("form", ["Q5_1", "Q6_K"])
def test_the_layout_for_each_matrix_instruction(either_chip, form):
    check_linear(either_chip, random_form(form, 48, 144), rows=3)


def test_a_shard_of_reordered_inputs(half):
    weight = replace(random_form("AWQ", 48, 512), input_order=torch.randperm(512).int())
    shard = weight.select_inputs(range(256, 512))
    assert shard.columns > shard.inputs  # Some columns are unused.
    check_linear(half, shard, rows=3)


@pytest.mark.parametrize("rows", [2, 260])
def test_segments_may_differ_in_type(half, rows):
    floats = torch.randn(7, 528).to(HALF)
    segments = [random_form("Q4_K", 16, 528), floats, random_form("Q6_K", 9, 528)]
    x = lossless_in_blocks(rows, 528, torch.int8)
    actual = half.linear(x.to(DEVICE), FusedMatrix(tuple(map(half.pack, segments))))
    assert_product(actual, x, torch.cat([dequantize(segment).float() for segment in segments]))


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_takes_about_the_memory_of_its_codes_and_factors(half, form):
    """Factors of large groups become float32, which costs a few percent."""
    weight = random_form(form, 32, 768)
    factor_bytes = sum(each.values.nbytes for each in weight.scales + weight.offsets)
    stored_bytes = weight.codes.numel() * weight.bits // 8 + factor_bytes
    assert stored_bytes <= half.pack(weight).nbytes <= 1.06 * stored_bytes


@triton.jit
def round_trip(x, codes, out, SIZE: tl.constexpr):
    indices = tl.arange(0, SIZE)
    narrowed = narrow(tl.load(x + indices), codes.dtype.element_ty)
    tl.store(codes + indices, narrowed)
    tl.store(out + indices, widen(narrowed))


@needs_real_kernels
def test_fp8_rounds_as_in_torch_and_saturates():
    numbers = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    too_large = torch.tensor([449, 464, 465, 1e30, math.inf, math.nan, 500])
    x = torch.cat([numbers, ties, ties * 1.0001, ties * 0.9999, too_large])
    x = torch.cat([x, -x]).to(DEVICE)
    codes = torch.empty_like(x, dtype=FP8)
    out = torch.empty_like(x)
    round_trip[(1,)](x, as_kernel_argument(Chip.of(DEVICE), codes), out, len(x))
    expected = x.cpu().nan_to_num().clamp(-448, 448).to(FP8).float()
    assert torch.equal(codes.cpu().float(), expected)
    assert torch.equal(out.cpu(), expected)


@needs_full_size
@pytest.mark.parametrize("form", [*COMMON_FORMS, "int8"])
def test_at_the_size_of_a_real_layer(half, form):
    weight = random_weight(form, 1024, 3584)
    for rows in 1, 64, 200, 1100:
        check_linear(half, weight, rows)


@needs_gpu
@pytest.mark.parametrize(("form", "rows"), [("AWQ", 3), ("int8", 70)])
def test_a_graph_with_split_k_gives_the_same_bits_every_time(half, form, rows):
    matrix = half.pack(random_weight(form, 1024, 3584))
    x = torch.zeros(rows, 3584, dtype=HALF, device=DEVICE)
    replay = half.capture(lambda: half.linear(x, matrix))
    for _ in range(20):
        x.normal_()
        assert torch.equal(replay(), half.linear(x, matrix))
