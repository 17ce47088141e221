"""Checks each C++ build that runs here against the reference, and for batch invariance."""

import math
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.layer_types import AttentionHeads, NormParams
from nanoserve.kernels.quantized import Factor, QuantizedWeight, dequantize, round_to_int8
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.worker.models.rope_config import Rope
from tests.support.batches import (
    attend,
    attention_variants,
    int8_case,
    ints,
    lora_case,
    new_cache,
    random_qkv,
)

REFERENCE = ReferenceKernels()
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
every_cache_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8], ids=str
)


def test_the_kernels_were_built_if_there_is_a_compiler():
    assert "portable" in usable_instruction_sets() or not shutil.which("c++")


@every_dtype
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 31), (100, 257), (64, 2048)])
def test_linear(kernels, dtype, outputs, inputs):
    weight = torch.randn(outputs, inputs).to(dtype)
    bias = torch.randn(outputs)
    x = torch.randn(130, inputs).to(dtype).float()
    matrix = kernels.pack(weight, bias)
    whole = kernels.linear(x, matrix)
    exact = x.double() @ weight.double().T + bias
    # Each addition rounds a partial sum of about sqrt(inputs), and the errors add as a random walk.
    assert_close(whole.double(), exact, rtol=0, atol=8 * (inputs + 1) * 2**-24)
    for rows in range(1, 27):  # These reach every shape of tile.
        assert torch.equal(kernels.linear(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])


@pytest.mark.parametrize("shape", [(1, 1, 32), (33, 31, 32), (100, 257, 96), (64, 2048, 2048)])
def test_int8_linear_and_embed(kernels, shape):
    weight, bias, x, exact = int8_case(*shape, rows=130)
    ids = ints([10, 9, 9 + shape[0], 10 + shape[0]])
    for backend in REFERENCE, kernels:
        matrix = backend.pack(weight, bias)
        whole = backend.linear(x, matrix)
        assert_close(whole, exact, rtol=1e-5, atol=1e-4)
        first, last = dequantize(weight)[[0, -1]] * 2
        expected = torch.stack([first, 0 * first, last, 0 * last])
        assert torch.equal(backend.embed(ids, matrix, 10, 2), expected)
    for rows in range(1, 27):  # `matrix` and `whole` are those of the C++ kernels.
        assert torch.equal(kernels.linear(x[rows : 2 * rows], matrix), whole[rows : 2 * rows])


def random_weight(outputs, inputs, dtype):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return round_to_int8(weight) if dtype == torch.int8 else weight.to(dtype)


@every_cache_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("size", [1, 21, 48])
def test_a_fused_gate_has_the_bits_of_act_and_mul(kernels, dtype, activation, size):
    matrix = kernels.pack(random_weight(2 * size, 70, dtype), torch.randn(2 * size))
    x = 3 * torch.randn(29, 70)
    apart = kernels.act_and_mul(kernels.linear(x, matrix), activation)
    assert torch.equal(kernels.linear(x, matrix, activation), apart)


def test_linear_refuses_shapes_that_it_would_overrun(kernels):
    matrix = kernels.pack(torch.ones(5, 8))
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match="even number of outputs"):
        kernels.linear(x, matrix, "silu")
    for wrong in x[:, :7], x[0], x[None]:
        with pytest.raises(ValueError, match="do not fit"):
            kernels.linear(wrong, matrix)


@every_cache_dtype
def test_linear_is_the_same_on_any_number_of_threads(kernels, with_threads, dtype):
    """More threads cut the work into more bands, and then into single panels."""
    matrix = kernels.pack(random_weight(200, 300, dtype), torch.randn(200))
    x = torch.randn(50, 300)
    expected = with_threads(1).linear(x, matrix)
    for num_threads in 2, 9:
        threaded = with_threads(num_threads)
        for rows in 1, 2, 5, 13, 50:
            assert torch.equal(threaded.linear(x[:rows], matrix), expected[:rows])


def per_channel(codes, scales):
    return QuantizedWeight(codes, 8, (Factor.per_output(scales, codes.shape[1]),))


def test_int8_quantization_error_is_local_and_never_saturates(kernels):
    x = torch.randn(40, 96)
    x[0] = 1
    x[1] = 0
    x[2] = 1e-42
    x[3, 5] = 1e4
    x[4, 70] = math.nan
    x[5, 70] = math.inf
    for value in 127, -128:
        # The weight is the identity, so the product is `x` after quantization.
        weight = per_channel((value * torch.eye(96)).char(), torch.full((96, 1), 1 / value))
        dequantized = kernels.linear(x, kernels.pack(weight))
        assert dequantized[4:6].isnan().all()
        errors = (dequantized - x).view(40, 3, 32).abs().amax(2)
        # AVX2 limits the sum of two neighbours, which can double a group's scale.
        max_scales = 2 * x.view(40, 3, 32).abs().amax(2) / 127
        is_small = errors <= 0.501 * max_scales + 1e-30
        assert is_small[:4].all()
        assert is_small[6:].all()
    full = per_channel(torch.full((1, 96), 127, dtype=torch.int8), torch.ones(1, 1))
    assert kernels.linear(x[:1], kernels.pack(full)).item() == pytest.approx(96 * 127, rel=0.01)


@every_dtype
def test_embed_reads_the_packed_matrix_exactly(kernels, dtype):
    table = torch.randn(70, 45).to(dtype)
    table[0, :5] = torch.tensor([math.inf, -math.inf, math.nan, 2**-24, -65504])
    ids = ints([10, 79, 9, 80, -1, 43])
    expected = REFERENCE.embed(ids, REFERENCE.pack(table), 10)
    assert_close(
        kernels.embed(ids, kernels.pack(table), 10), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("size", [1, 17, 960])
@pytest.mark.parametrize(
    ("has_update", "scales"), [(False, (1, 0.7)), (True, ()), (True, (0.22, 0.7))]
)
def test_add_rms_norm(kernels, size, has_update, scales):
    update = torch.randn(9, size) if has_update else None
    residual = torch.randn(9, size)
    norm = NormParams(torch.randn(size), 1e-2)
    expected_residual = residual.clone()
    expected = REFERENCE.add_rms_norm(update, expected_residual, norm, *scales)
    assert_close(kernels.add_rms_norm(update, residual, norm, *scales), expected)
    assert torch.equal(residual, expected_residual)


def test_take_rows(kernels):
    x = torch.randn(20, 37)
    rows = ints([19, 0, 3, 3, 11])
    for backend in kernels, REFERENCE:
        assert torch.equal(backend.take_rows(x, rows), x[rows])


def test_take_columns(kernels):
    x = torch.randn(9, 200)
    columns = ints([*range(160, 200), *torch.randperm(200)[:37], 5, 5, *range(70)])
    for backend in kernels, REFERENCE:
        assert torch.equal(backend.take_columns(x, columns), x[:, columns])


@pytest.mark.parametrize("activation", ["sigmoid", "gelu_tanh"])
def test_apply_gate(kernels, activation):
    x, gate = 5 * torch.randn(2, 9, 101)
    gate[0, :6] = torch.tensor([-1e4, -90, 0, 90, 1e4, math.nan])
    expected = REFERENCE.apply_gate(x, gate, activation)
    assert_close(kernels.apply_gate(x, gate, activation), expected, equal_nan=True)


@pytest.mark.parametrize("width", [3, 5001])
def test_soft_cap(kernels, width):
    logits = 40 * torch.randn(3, width)
    logits[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    expected = logits.clone()
    REFERENCE.soft_cap(expected[:2], 30)
    kernels.soft_cap(logits[:2], 30)  # The last row shows any write past the end.
    assert_close(logits, expected, equal_nan=True)


@pytest.mark.parametrize("width", [1, 8, 13, 16, 1001])
def test_apply_token_bitmask(kernels, width):
    logits = torch.randn(7, width)
    keep = torch.rand(5, width) < 0.5
    rows = torch.tensor([6, 0, 3, 4, 1])
    bitmask = torch.from_numpy(np.packbits(keep, axis=1, bitorder="little"))
    expected = logits.clone()
    expected[rows] = logits[rows].where(keep, -torch.inf)
    for backend in kernels, REFERENCE:
        masked = logits.clone()
        backend.apply_token_bitmask(masked, rows, bitmask)
        assert torch.equal(masked, expected)


@every_dtype
def test_add_lora(kernels, dtype):
    x, weight, slots, expected = lora_case(101, 75, dtype)
    actual = expected.clone()
    kernels.add_lora(x, weight, slots, actual, 5)
    REFERENCE.add_lora(x, weight, slots, expected, 5)
    assert_close(actual, expected)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_act_and_mul(kernels, activation):
    gate_up = torch.randn(9, 2 * 101) * 5
    gate_up[0, :5] = torch.tensor([-1e4, -90, 0, 90, 1e4])
    assert_close(
        kernels.act_and_mul(gate_up, activation), REFERENCE.act_and_mul(gate_up, activation)
    )


@every_cache_dtype
@pytest.mark.parametrize(
    ("heads", "window"),
    [
        (AttentionHeads(6, 2, 64), 0),
        (AttentionHeads(2, 2, 6), 0),
        (AttentionHeads(7, 1, 80), 0),
        (AttentionHeads(2, 1, 256), 0),
        (AttentionHeads(1, 1, 512), 0),
        (AttentionHeads(2, 1, 16), 40),
    ],
    ids=str,
)
@pytest.mark.parametrize("qk_norm", [False, True])
def test_attention(kernels, dtype, heads, window, qk_norm):
    qkv = random_qkv(heads, 530, 1, 33)
    norms = tuple(NormParams(torch.rand(heads.size) + 0.5, 1e-3) for _ in "qk") if qk_norm else None
    steps = [[(0, 0, 300), (2, 0, 32)], [(2, 32, 33), (0, 300, 530), (1, 0, 1)]]
    actual = attend(kernels, qkv, heads, dtype, steps, norms=norms, window=window)
    expected = attend(REFERENCE, qkv, heads, dtype, steps, norms=norms, window=window)
    # Both back ends store the same cache, but only the C++ may also downcast queries and softmax
    # weights. In int8, they may round a number that lies half way in different directions.
    error = 4 * torch.finfo(dtype).eps if dtype.is_floating_point else 0.02
    assert_close(actual, expected, rtol=0, atol=max(error, 1e-5))
    assert (actual - expected).abs().mean() < max(error, 1e-5) / 10


def random_norm(heads, epsilon=1e-3):
    return NormParams((torch.rand(heads.size) + 0.5) / 2, epsilon)


@pytest.mark.parametrize("head_size", [256, 512])
def test_attention_with_a_value_norm_partial_rope_and_no_scale(kernels, head_size):
    heads = AttentionHeads(4, 1, head_size)
    arguments = random_qkv(heads, 150), heads, torch.float32, [[(0, 0, 149)], [(0, 149, 150)]]
    options = {
        "norms": (random_norm(heads), random_norm(heads)),
        "value_norm": random_norm(heads, epsilon=0.5),
        "rope": Rope("default", 1e4, {}, rotary_fraction=0.25),
        "scale": 1.0,
    }
    expected = attend(REFERENCE, *arguments, **options)
    assert_close(attend(kernels, *arguments, **options), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
def test_queries_alone_read_another_layer_s_cache(kernels, dtype):
    heads = AttentionHeads(4, 2, 24)
    qkv = random_qkv(heads, 48, 5)
    queries = [sequence[:, : heads.query * heads.size] for sequence in qkv]
    arguments = heads, dtype, [[(0, 0, 47), (1, 0, 5)], [(0, 47, 48)]]
    norms = random_norm(heads), random_norm(heads)
    for backend in kernels, REFERENCE:
        cache = new_cache(backend, 6, 16, heads, dtype)
        expected = attend(backend, qkv, *arguments, norms=norms, cache=cache)
        written = cache.clone()
        assert_close(attend(backend, queries, *arguments, norms=norms, cache=cache), expected)
        assert torch.equal(cache, written)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("window", [5, 128, 300])
def test_blocks_behind_the_window_are_never_read(kernels, dtype, window):
    heads = AttentionHeads(2, 1, 16)
    qkv = random_qkv(heads, 500)
    options = {"window": window, "sinks": torch.randn(2)}
    whole = attend(kernels, qkv, heads, dtype, [[(0, 0, 500)]], **options)
    for block_size, ends in (16, [0, 77, 400, *range(470, 501)]), (64, [0, 330, 447, 448, 500]):
        steps = [[(0, start, end)] for start, end in pairwise(ends)]
        # These bytes are NaN in every dtype, and in the scales of int8.
        freed = attend(kernels, qkv, heads, dtype, steps, block_size, freed_byte=0xFF, **options)
        assert torch.equal(freed, whole)


VARIANT_HEADS = AttentionHeads(6, 2, 16)
VARIANTS = attention_variants(VARIANT_HEADS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention_follows_its_description(kernels, with_threads, variant):
    qkv = random_qkv(VARIANT_HEADS, 270, 1, 33)
    # The second step's few rows split their keys. In both, each sequence ends with its step.
    steps = [[(0, 0, 267), (2, 0, 32)], [(2, 32, 33), (0, 267, 270), (1, 0, 1)]]

    def run(backend, **options):
        return attend(backend, qkv, VARIANT_HEADS, torch.float32, steps, **options)

    actual = run(kernels, **VARIANTS[variant])
    assert_close(actual, run(REFERENCE, **VARIANTS[variant]), rtol=0, atol=1e-5)
    assert torch.equal(run(with_threads(1), **VARIANTS[variant]), actual)
    assert (actual - run(REFERENCE)).abs().max() > 0.01


@every_cache_dtype
@pytest.mark.parametrize("variant", ["plain", "window", "everything, causal"])
def test_attention_is_the_same_in_any_chunks_blocks_and_threads(with_threads, dtype, variant):
    heads = AttentionHeads(3, 1, 64)
    options = {"plain": {}, "window": {"window": 100}, **attention_variants(heads)}[variant]
    length = 600
    qkv = random_qkv(heads, length)
    whole = attend(with_threads(3), qkv, heads, dtype, [[(0, 0, length)]], **options)
    # One thread never splits the keys, and several do so for a short chunk.
    cases = (1, 16, 2), (5, 16, 1), (7, 32, 3), (255, 64, 1), (100, 128, 9), (257, 256, 1)
    for chunk, block_size, num_threads in cases:
        steps = [[(0, start, min(start + chunk, length))] for start in range(0, length, chunk)]
        threaded = with_threads(num_threads)
        assert torch.equal(attend(threaded, qkv, heads, dtype, steps, block_size, **options), whole)


@every_cache_dtype
@pytest.mark.parametrize(
    ("heads", "window"),
    [(AttentionHeads(1, 1, 16), 0), (AttentionHeads(6, 2, 16), 0), (AttentionHeads(2, 1, 16), 99)],
    ids=str,
)
@pytest.mark.parametrize("block_size", [16, 512])
def test_sequences_that_share_blocks_attend_as_they_do_alone(
    kernels, dtype, heads, window, block_size
):
    # For each sequence, these are its tokens in shared blocks, its own cached tokens, and its new
    # tokens in the step that is compared.
    sizes = [(0, 1030, 1), (1024, 1, 1), (1024, 0, 2), (512, 600, 1), (768, 9, 1), (752, 300, 1)]
    sizes += [(256, 0, 1), (240, 15, 2), (0, 700, 1), (1024, 5, 1), (1024, 3, 40), (512, 0, 1)]
    qkv = random_qkv(heads, *map(sum, sizes))
    shared = [num_shared for num_shared, _, _ in sizes]
    prefill_steps = []
    chunks = []
    for sequence, (num_shared, num_own, num_new) in enumerate(sizes):
        first_uncached = num_shared // block_size * block_size
        first_new = num_shared + num_own
        if first_uncached < first_new:
            prefill_steps.append([(sequence, first_uncached, first_new)])
        chunks.append((sequence, first_new, first_new + num_new))

    def run(steps):
        all_steps = [*prefill_steps, *steps]
        return attend(
            kernels, qkv, heads, dtype, all_steps, block_size, shared=shared, window=window
        )

    together = run([chunks])
    alone = run([[chunk] for chunk in chunks])
    assert torch.equal(together, alone)


@every_cache_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_harms_neither_earlier_tokens_nor_a_reused_block(kernels, dtype, poison):
    heads = AttentionHeads(2, 1, 16)
    [clean] = random_qkv(heads, 16)
    expected = attend(kernels, [clean], heads, dtype, [[(0, 0, 16)]])
    bad = clean.clone()
    bad[5:, -1] = poison
    cache = new_cache(kernels, 1, 16, heads, dtype)
    poisoned = attend(kernels, [bad], heads, dtype, [[(0, 0, 16)]], cache=cache)
    assert torch.equal(poisoned[:5], expected[:5])
    assert poisoned[5:].isnan().all()
    assert torch.equal(
        attend(kernels, [clean], heads, dtype, [[(0, 0, 3)]], cache=cache), expected[:3]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cache_rounds_as_torch_does(kernels, dtype):
    heads = AttentionHeads(1, 1, 256)
    [qkv] = random_qkv(heads, 1)
    values = qkv[0, -256:]
    values *= torch.logspace(-9, 4, 256)
    values[:4] = 1 + torch.arange(1, 8, 2) * torch.finfo(dtype).eps / 2  # These are ties.
    # One token attends to itself alone, so the result is its cached value.
    assert torch.equal(
        attend(kernels, [qkv], heads, dtype, [[(0, 0, 1)]])[0], values.to(dtype).float()
    )


def test_a_recorded_step_reads_the_current_inputs(kernels):
    x = torch.randn(3, 40)
    residual = torch.zeros(3, 40)
    matrix = kernels.pack(torch.randn(40, 40))
    norm = NormParams(torch.ones(40), 1e-6)

    def step():
        return kernels.add_rms_norm(kernels.linear(x, matrix), residual, norm)

    replay = kernels.capture(step)
    x.normal_()
    residual.zero_()
    result = replay()
    assert torch.equal(residual, kernels.linear(x, matrix))
    assert torch.equal(result, kernels.add_rms_norm(None, residual, norm))


def test_a_step_that_runs_once_gives_the_eager_result(kernels):
    matrix = kernels.pack(random_weight(40, 40, torch.float32))
    norm = NormParams(torch.ones(40), 1e-6)
    first = torch.randn(3, 40)

    def step():
        x = first
        for _ in range(60):  # The calls do not fit in one native call.
            x = kernels.add_rms_norm(None, kernels.linear(x, matrix), norm)
        return x

    assert torch.equal(kernels.run_once(step), step())
