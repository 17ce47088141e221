"""Checks each Triton kernel, and the flash-attn back end, against the reference."""

import math
import random
from dataclasses import replace
from itertools import chain
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.gpu.attention_work import KeyRange, SplitPlan, build_work_list
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.flash import FlashAttnKernels
from nanoserve.kernels.int8 import QUANTIZED_CACHE_DTYPES
from nanoserve.kernels.layer_types import AttentionHeads, NormParams
from nanoserve.kernels.quantized import round_up
from nanoserve.kernels.reference.backend import ReferenceKernels
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config
from tests.gpu import flash_attn_double, production
from tests.gpu.target import (
    DEVICE,
    FULL_SIZE,
    HALF,
    IS_REHEARSAL,
    needs_full_size,
    needs_gpu,
    needs_real_kernels,
)
from tests.gpu.variants import CHIPS
from tests.support.batches import (
    SAMPLING_OPTIONS,
    attend,
    attention_params,
    attention_variants,
    ceil_div,
    ints,
    lora_case,
    make_batch,
    new_cache,
    pad_batch,
    random_qkv,
    sample,
    shuffled_tables,
    to_device,
)

REFERENCE = ReferenceKernels()
HEADS = AttentionHeads(6, 2, 64)
VARIANTS = attention_variants(HEADS)
# Triton's interpreter computes with numpy, which warns about NaN.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


@pytest.fixture
def large_chip():
    """Kernels for a GPU that is large enough for split-KV, which the interpreter's seldom is."""
    if FULL_SIZE:
        return TritonKernels(DEVICE, HALF)
    with patch.object(Chip, "of", return_value=Chip(16, CHIPS["sm_90"].shared_bytes)):
        return TritonKernels(DEVICE, HALF)


def check_embed(kernels, dtype, size):
    table = torch.randn(70, size).to(dtype)
    ids = ints([10, 79, 9, 80, -1, 43])
    actual = kernels.embed(ids.to(DEVICE), kernels.pack(table), 10)
    assert torch.equal(actual.cpu(), REFERENCE.embed(ids, REFERENCE.pack(table), 10))


def test_embed(kernels, dtype):
    check_embed(kernels, dtype, 1100)


@pytest.mark.parametrize("cache_dtype", QUANTIZED_CACHE_DTYPES, ids=str)
def test_attention_over_a_quantized_cache(cache_dtype):
    check_quantized_cache(AttentionHeads(4, 2, 24), cache_dtype)


def check_quantized_cache(heads, cache_dtype, norms=None):
    kernels = TritonKernels(DEVICE, HALF)
    qkv = [each.to(HALF) for each in random_qkv(heads, 20, 4)]
    qkv[1][2:, -1] = math.inf
    steps = [[(0, 0, 19), (1, 0, 4)], [(0, 19, 20)]]
    actual = attend(kernels, qkv, heads, cache_dtype, steps, norms=norms)
    expected = attend(
        REFERENCE, [each.float() for each in qkv], heads, cache_dtype, steps, norms=norms
    )
    # A tie may round either way, so the tolerance is one quantization step of a large value.
    step = 0.04 if cache_dtype == torch.int8 else 0.3
    assert_close(actual, expected, rtol=0, atol=step, equal_nan=True)
    assert (actual - expected)[:22].abs().mean() < torch.finfo(HALF).eps


@pytest.mark.parametrize("size", [1e-4, 6e4])
def test_an_fp8_cache_holds_values_far_outside_the_range_of_fp8(either_chip, size):
    heads = AttentionHeads(4, 2, 24)
    qkv = random_qkv(heads, 1)[0]
    values = qkv[:, -2 * heads.size :]
    values *= size / values.abs().max()
    # A sequence's only token attends to itself alone, so the result is its value.
    out = attend(either_chip, [qkv.to(HALF)], heads, torch.float8_e4m3fn, [[(0, 0, 1)]])
    expected = values.view(2, -1).repeat_interleave(2, dim=0).view(1, -1)
    assert_close(out, expected, rtol=2**-4 + 2**-7, atol=size / 1000)


def test_every_option_over_a_shared_prefix_in_an_int8_cache():
    qkv = [each.to(HALF) for each in random_qkv(HEADS, 20, 19)]
    steps = [[(0, start, start + 5)] for start in range(0, 20, 5)] + [[(1, 16, 19)]]
    options = {"shared": (0, 16), **VARIANTS["everything, causal"]}
    actual = attend(TritonKernels(DEVICE, HALF), qkv, HEADS, torch.int8, steps, **options)
    exact_qkv = [each.float() for each in qkv]
    expected = attend(REFERENCE, exact_qkv, HEADS, torch.int8, steps, **options)
    assert_close(actual, expected, rtol=0, atol=0.04)


@pytest.mark.parametrize("size", [72, 3584])
@pytest.mark.parametrize("has_update", [False, True])
def test_add_rms_norm(kernels, dtype, size, has_update):
    check_add_rms_norm(kernels, dtype, size, has_update)


def check_add_rms_norm(kernels, dtype, size, has_update):
    update = torch.randn(5, size).to(DEVICE, dtype) if has_update else None
    expected_residual = torch.randn(5, size)
    norm = NormParams(torch.randn(size), 1e-2)
    residual = expected_residual.to(DEVICE, copy=True)
    expected = REFERENCE.add_rms_norm(update.cpu() if has_update else None, expected_residual, norm)
    actual = kernels.add_rms_norm(update, residual, to_device(norm, DEVICE))
    assert_close(actual.cpu(), expected.to(dtype))
    assert torch.equal(residual.cpu(), expected_residual)


def test_add_rms_norm_scales_the_update_and_the_sum(kernels, dtype):
    update = torch.randn(5, 72).to(dtype)
    expected_residual = torch.randn(5, 72)
    norm = NormParams(torch.randn(72), 1e-2)
    residual = expected_residual.to(DEVICE, copy=True)
    expected = REFERENCE.add_rms_norm(update.float(), expected_residual, norm, 0.22, 1.5)
    actual = kernels.add_rms_norm(update.to(DEVICE), residual, to_device(norm, DEVICE), 0.22, 1.5)
    assert_close(actual.cpu(), expected.to(dtype))
    assert_close(residual.cpu(), expected_residual)


@pytest.mark.parametrize("size", [1101, 1104])
def test_take_columns(kernels, dtype, size):
    columns = torch.randint(1500, (size,), dtype=torch.int32)
    for x in torch.randn(3, 1500), torch.randn(3, 1500).to(dtype):
        actual = kernels.take_columns(x.to(DEVICE), columns.to(DEVICE))
        assert torch.equal(actual.cpu(), x[:, columns].to(dtype))


@pytest.mark.parametrize("size", [1101, 1104])
@pytest.mark.parametrize("activation", ["sigmoid", "gelu_tanh"])
def test_apply_gate(kernels, dtype, activation, size):
    x, gate = (torch.randn(2, 2, size) * 3).to(dtype)
    gate[0, :5] = torch.tensor([-1e3, -90, 0, 90, 1e3])
    expected = REFERENCE.apply_gate(x.float(), gate.float(), activation).to(dtype)
    assert_close(kernels.apply_gate(x.to(DEVICE), gate.to(DEVICE), activation).cpu(), expected)


def test_soft_cap(kernels, dtype):
    check_soft_cap(kernels, dtype, 1101)


def check_soft_cap(kernels, dtype, width):
    logits = (torch.randn(3, width) * 40).to(dtype)
    logits[0, :6] = torch.tensor([-math.inf, -6e4, 0, 6e4, math.inf, math.nan])
    expected = logits.to(torch.float32, copy=True)
    REFERENCE.soft_cap(expected, 30)
    actual = logits.to(DEVICE)
    kernels.soft_cap(actual, 30)
    assert_close(actual.cpu(), expected.to(dtype), equal_nan=True)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_act_and_mul(kernels, dtype, activation):
    check_act_and_mul(kernels, dtype, activation, 1101)


def check_act_and_mul(kernels, dtype, activation, size):
    gate_up = (torch.randn(3, 2 * size) * 5).to(dtype)
    gate_up[0, :5] = torch.tensor([-1e3, -90, 0, 90, 1e3])
    expected = REFERENCE.act_and_mul(gate_up.float(), activation).to(dtype)
    assert_close(kernels.act_and_mul(gate_up.to(DEVICE), activation).cpu(), expected)


ADAPTER_SLOTS = {
    "decoding": [2, -1, 0, 1, *[2] * 5, 0],
    "prompts": [*[0] * 40, *[-1] * 56, *[2] * (5000 if FULL_SIZE else 35), 1, 0],
}


@pytest.mark.parametrize(("inputs", "outputs"), [(72, 101), (300, 270), (1100, 40)])
@pytest.mark.parametrize("step", ADAPTER_SLOTS)
def test_add_lora(kernels, dtype, inputs, outputs, step):
    check_lora(kernels, dtype, inputs, outputs, ADAPTER_SLOTS[step])


def test_16_bit_adapters_add_to_float32_embeddings(half):
    check_lora(half, HALF, 16, 64, ADAPTER_SLOTS["prompts"][:99], 0, 0, out_dtype=torch.float32)


def check_lora(
    kernels, dtype, inputs, outputs, slots, first_column=5, spare_columns=9, out_dtype=None
):
    out_dtype = out_dtype or dtype
    x, weight, slots, _ = lora_case(inputs, outputs, dtype, slots)
    x = x.to(dtype)
    x[slots < 0] = math.nan  # Padding tokens have no adapter, and may hold NaN.
    actual = torch.randn(len(x), outputs + spare_columns).to(DEVICE, out_dtype)
    expected = actual.cpu().float().clone()
    REFERENCE.add_lora(x.float(), weight, slots, expected, first_column)
    kernels.add_lora(
        x.to(DEVICE), to_device(weight, DEVICE), slots.to(DEVICE), actual, first_column
    )
    assert_close(actual.cpu(), expected.to(out_dtype), rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_apply_token_bitmask(kernels):
    check_token_bitmask(kernels, 1101)


def check_token_bitmask(kernels, width):
    logits = torch.randn(4, width)
    rows = torch.tensor([3, 1])
    bitmask = torch.randint(256, (2, ceil_div(width, 8)), dtype=torch.uint8)
    masked = logits.clone().to(DEVICE)
    kernels.apply_token_bitmask(masked, rows.to(DEVICE), bitmask.to(DEVICE))
    REFERENCE.apply_token_bitmask(logits, rows, bitmask)
    assert torch.equal(masked.cpu(), logits)


def random_norms(heads):
    return tuple(NormParams(torch.rand(heads.size) + 0.5, 1e-3) for _ in "qk")


def check_attention(kernels, dtype, heads, block_size=16, qk_norm=False, rope=None, window=0):
    rng = random.Random(f"{heads} {window}")
    long = rng.randint(130, 150)
    short = rng.randint(5, 20)
    cut = rng.randint(30, 90)  # The long prompt's first chunk ends here.
    qkv = [each.to(dtype) for each in random_qkv(heads, long, short, 2, *[1] * 8)]
    steps = [
        [(0, 0, cut), (2, 0, 1), (1, 0, short - 2)],
        [(1, short - 2, short - 1), (0, cut, long - 2)],
        [(0, long - 2, long - 1)],
        [(2, 1, 2), (0, long - 1, long), (1, short - 1, short), *((r, 0, 1) for r in range(3, 11))],
    ]
    options = {"norms": random_norms(heads) if qk_norm else None, "rope": rope, "window": window}
    actual = attend(kernels, qkv, heads, dtype, steps, block_size, **options)
    expected = attend(REFERENCE, [each.float() for each in qkv], heads, dtype, steps, **options)
    # Results reach 4. Unlike the reference, the GPU downcasts queries, weights and results.
    assert_close(actual, expected, rtol=0, atol=max(6 * torch.finfo(dtype).eps, 1e-5))


@pytest.mark.parametrize(
    ("heads", "block_size", "qk_norm", "window"),
    [
        (AttentionHeads(6, 2, 64), 16, False, 0),
        (AttentionHeads(7, 1, 128), 256, True, 0),
        (AttentionHeads(2, 2, 80), 32, True, 0),
        (AttentionHeads(2, 1, 256), 64, False, 0),
        (AttentionHeads(4, 2, 64), 16, False, 37),
        (AttentionHeads(20, 1, 12), 128, True, 1),
    ],
    ids=str,
)
def test_rope_cache_write_and_attention(kernels, dtype, heads, block_size, qk_norm, window):
    check_attention(kernels, dtype, heads, block_size, qk_norm, window=window)


def test_rope_cache_write_and_attention_with_heads_of_512():
    heads = production.WIDE_HEADS
    qkv = [each.to(HALF) for each in random_qkv(heads, 21, 2)]
    steps = [[(0, 0, 20), (1, 0, 2)], [(0, 20, 21)]]
    options = production.WIDE_LAYER_OPTIONS
    actual = attend(TritonKernels(DEVICE, HALF), qkv, heads, HALF, steps, **options)
    expected = attend(REFERENCE, [each.float() for each in qkv], heads, HALF, steps, **options)
    assert_close(actual, expected, rtol=0, atol=6 * torch.finfo(HALF).eps)


@pytest.mark.slow
@pytest.mark.parametrize("name", production.HYBRID_ATTENTION)
def test_the_attention_layers_of_hybrid_models(half, name):
    layer = production.HYBRID_ATTENTION[name]
    length = 1500 if FULL_SIZE else 12
    qkv = [each.to(HALF) for each in random_qkv(layer.heads, length, 1)]
    steps = [[(0, 0, length - 1)], [(0, length - 1, length), (1, 0, 1)]]
    options = layer.options()
    actual = attend(half, qkv, layer.heads, HALF, steps, **options)
    exact_qkv = [each.float() for each in qkv]
    expected = attend(REFERENCE, exact_qkv, layer.heads, HALF, steps, **options)
    assert_close(actual, expected, rtol=0, atol=8 * torch.finfo(HALF).eps)


def test_a_value_norm_and_a_window_whose_old_blocks_are_freed(half):
    heads = AttentionHeads(2, 1, 24)
    layer = production.HybridAttention(heads, has_value_norm=True, rotary_fraction=0.25, window=9)
    qkv = [each.to(HALF) for each in random_qkv(heads, 45)]
    steps = [[(0, 0, 26)], [(0, 26, 44)], [(0, 44, 45)]]
    options = layer.options()
    actual = attend(half, qkv, heads, HALF, steps, freed_byte=0, **options)
    expected = attend(REFERENCE, [each.float() for each in qkv], heads, HALF, steps, **options)
    assert_close(actual, expected, rtol=0, atol=6 * torch.finfo(HALF).eps)


@pytest.mark.parametrize("cache_dtype", [HALF, torch.int8], ids=str)
def test_a_layer_with_only_queries_reads_the_cache_and_leaves_it_alone(half, cache_dtype):
    heads = AttentionHeads(4, 2, 16)
    cache = new_cache(half, 1, 16, heads, cache_dtype)
    batch = to_device(make_batch([(0, 0, 10)], ints([0])[None], 16), DEVICE)
    norms = tuple(to_device(norm, DEVICE) for norm in random_norms(heads))
    rope_table = torch.randn(10, 8, device=DEVICE)

    def run(qkv):
        half.rope_and_cache(qkv, heads, norms, rope_table, cache, batch)
        return half.attention(qkv, heads, attention_params(heads), cache, batch)

    qkv = random_qkv(heads, 10)[0].to(DEVICE, HALF)
    queries = qkv[:, : heads.query * heads.size].contiguous()
    expected = run(qkv)
    written = cache.clone()
    assert torch.equal(run(queries), expected)
    assert torch.equal(cache, written)


def step_cases():
    """Returns named steps. A step lists the first and the end position of each sequence."""
    far = 6000 if FULL_SIZE else 1100
    many = 250 if FULL_SIZE else 20
    return {
        "a-long-chunk": [(70, 2100 if FULL_SIZE else 500)],
        "a-short-chunk-after-a-long-prefix": [(far, far + 40)],
        "one-long-context-in-a-batch": [(far, far + 1), *((n, n + 1) for n in range(many))],
        "a-large-even-batch": [(250, 251)] * (1100 if FULL_SIZE else 100),
        "drafts-and-prompts": [(far, far + 3), (0, 1), (30, 38), (far, far + 9), (5, 200), (9, 10)],
    }


def random_cache(kernels, num_blocks, block_size, heads):
    """The reference has the same layout, so it can read a copy of this cache."""
    return new_cache(kernels, num_blocks, block_size, heads, HALF).normal_()


def check_step(kernels, heads, token_ranges, **options):
    """Checks attention over a cache of random values, in a padded batch. Returns that batch."""
    params = attention_params(heads, **options)
    block_size = kernels.min_block_size
    tables = shuffled_tables([end for _, end in token_ranges], block_size)
    used = torch.cat(
        [
            row[: ceil_div(end, block_size)]
            for row, (_, end) in zip(tables, token_ranges, strict=True)
        ]
    )
    # The used blocks are renumbered without gaps, so that only they need memory.
    tables = torch.searchsorted(used.sort().values, tables).int()
    cache = random_cache(kernels, len(used), block_size, heads)
    batch = make_batch(
        [(row, start, end) for row, (start, end) in enumerate(token_ranges)], tables, block_size
    )
    count = len(batch.positions)
    qkv = random_qkv(heads, count + 3)[0].to(HALF)
    expected = REFERENCE.attention(qkv[:count].float(), heads, params, cache.cpu(), batch)

    batch = to_device(pad_batch(batch, sequences=3, tokens=3), DEVICE)
    params = to_device(params, DEVICE)
    actual = kernels.attention(qkv.to(DEVICE), heads, params, cache, batch)
    # A mean of many values is small, so the tolerance is relative to each token's own results.
    sizes = expected.abs().amax(1, keepdim=True)
    assert_close(
        actual[:count].cpu() / sizes, expected / sizes, rtol=0, atol=2 * torch.finfo(HALF).eps
    )
    return batch


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("case", step_cases())
def test_attention_in_long_and_padded_steps(large_chip, case, window):
    check_step(large_chip, AttentionHeads(2, 1, 16), step_cases()[case], window=window)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_attention_option_in_prefill_and_decode(large_chip, variant):
    check_step(large_chip, HEADS, [(70, 150), (120, 121), (3, 6)], **VARIANTS[variant])


@pytest.mark.parametrize("variant", ["sinks", "everything, whole"])
def test_attention_options_with_split_keys(large_chip, variant):
    batch = check_step(large_chip, HEADS, [(500, 530), (300, 302), (7, 8)], **VARIANTS[variant])
    if not IS_REHEARSAL:
        num_merges = [int(work.counts[1]) for work in batch.attention_metadata.values()]
        assert num_merges == [1, 1]  # Both the long query and a short one were split.


def test_a_window_on_both_sides_that_is_wider_than_a_tile(large_chip):
    """The middle of such a window is not masked."""
    check_step(large_chip, AttentionHeads(2, 1, 16), [(100, 430)], causal=False, window=150)


def test_a_group_of_wide_heads_may_be_larger_than_a_tile(large_chip):
    check_step(large_chip, AttentionHeads(40, 1, 320), [(30, 31), (2, 3)])


def test_layers_with_different_ranges_of_keys_share_a_batch():
    kernels = TritonKernels(DEVICE, HALF)
    cache = random_cache(kernels, 10, 16, HEADS)
    qkv = random_qkv(HEADS, 50)[0].to(HALF)
    batch = make_batch([(0, 110, 160)], shuffled_tables([160], 16), 16)
    device_batch = to_device(batch, DEVICE)
    # Each range has keys that the ranges before it lack.
    for options in VARIANTS["window on both sides"], {}, VARIANTS["whole"]:
        params = attention_params(HEADS, **options)
        expected = REFERENCE.attention(qkv.float(), HEADS, params, cache.cpu(), batch)
        actual = kernels.attention(qkv.to(DEVICE), HEADS, params, cache, device_batch)
        assert_close(actual.cpu().float(), expected, rtol=0, atol=2 * torch.finfo(HALF).eps)


def check_two_block_tables(kernels):
    """The layers of a step share their metadata, and each has its own table."""
    block_size = kernels.min_block_size
    cache = random_cache(kernels, 2, block_size, HEADS)
    params = attention_params(HEADS)
    queries = torch.randn(1, HEADS.query * HEADS.size).to(HALF)
    first = to_device(make_batch([(0, 9, 10)], ints([0])[None], block_size), DEVICE)
    second = replace(first, block_tables=first.block_tables + 1, table_index=1)
    for batch in first, second, first:
        on_cpu = to_device(batch, "cpu")
        expected = REFERENCE.attention(queries.float(), HEADS, params, cache.cpu(), on_cpu)
        actual = kernels.attention(queries.to(DEVICE), HEADS, params, cache, batch)
        assert_close(actual.cpu().float(), expected, rtol=0, atol=4 * torch.finfo(HALF).eps)


def test_layers_with_different_block_tables_share_a_batch(half):
    check_two_block_tables(half)


def test_flash_attn_with_different_block_tables(flash_attn):
    check_two_block_tables(FlashAttnKernels(DEVICE, HALF))


@needs_real_kernels
def test_keys_are_split_by_length_and_not_by_the_number_of_sequences(large_chip):
    def key_counts(case):
        """Returns, for each tile in the order of the tokens, the number of keys in each task."""
        batch = check_step(large_chip, AttentionHeads(2, 1, 16), step_cases()[case])
        by_tile = {}
        for work in batch.attention_metadata.values():
            for first_row, *_, first_key, end_key, _ in work.tasks[: work.counts[0]].tolist():
                by_tile.setdefault(first_row, []).append(end_key - first_key)
        return [by_tile[first_row] for first_row in sorted(by_tile)]

    long, *others = key_counts("one-long-context-in-a-batch")
    assert len(long) > 4
    assert max(long) <= round_up(max(map(sum, others)), 128)  # A split is whole blocks of keys.
    [continuation] = key_counts("a-short-chunk-after-a-long-prefix")
    assert len(continuation) > 2
    assert {len(splits) for splits in key_counts("a-large-even-batch")} == {1}


@needs_real_kernels
@pytest.mark.parametrize("seed", range(16))
def test_a_work_list_covers_each_row_and_key_once_within_its_bounds(seed):
    rng = random.Random(seed)
    group_size = rng.choice([1, 2, 7])
    window = rng.choice([0, 0, 200])
    causal = seed < 12
    token_ranges = []
    for _ in range(rng.choice([1, 5, 300])):  # 300 tiles are more than the kernel takes at once.
        start = int(rng.random() ** 6 * 5000)
        token_ranges.append((start, start + rng.choice([1, 1, 1, 2, 9, rng.randint(1, 150)])))
    chunks = [(row, start, end) for row, (start, end) in enumerate(token_ranges)]
    batch = pad_batch(make_batch(chunks, torch.zeros(len(token_ranges), 21).int(), 256), 2, 5)
    positions = batch.positions.tolist()
    seq_lens = [end for start, end in token_ranges for _ in range(start, end)]  # for each token

    key_ranges = {}  # It maps a tile's (first row, end row) to the keys of each of its tasks.
    for is_short, rows in (True, 16), (False, 128):
        plan = SplitPlan(is_short, 16, rows, 64, rng.choice([1, 16, 99]), 128)
        work = build_work_list(to_device(batch, DEVICE), group_size, KeyRange(causal, window), plan)
        num_tasks, num_merges = work.counts.tolist()
        assert num_tasks <= len(work.tasks)
        assert num_merges <= len(work.merges)
        partials = {}
        for first_row, end_row, *_, first_key, end_key, partial in work.tasks[:num_tasks].tolist():
            key_ranges.setdefault((first_row, end_row), []).append(range(first_key, end_key))
            if partial >= 0:
                partials.setdefault((first_row, end_row), []).append(partial)
        merges = work.merges[:num_merges].tolist()
        assert partials == {
            (first_row, end_row): list(range(first_partial, first_partial + num_splits))
            for first_row, end_row, first_partial, num_splits in merges
        }
        used = sorted(chain(*partials.values()))
        assert used == list(range(min(len(used), work.max_partials)))

    num_rows = (len(positions) - 5) * group_size
    assert sorted(row for tile in key_ranges for row in range(*tile)) == list(range(num_rows))
    for (first_row, end_row), ranges in key_ranges.items():
        first = positions[first_row // group_size]
        last = positions[(end_row - 1) // group_size]
        lowest = max(first + 1 - window, 0) // 64 * 64 if window else 0
        seq_len = seq_lens[first_row // group_size]
        end_key = last + 1 if causal else min(last + (window or seq_len), seq_len)
        assert list(chain(*ranges)) == list(range(lowest, end_key))


@pytest.mark.parametrize("window", [0, 37])
@pytest.mark.slow
def test_flash_attn(flash_attn, window):
    kernels = FlashAttnKernels(DEVICE, HALF)
    check_attention(kernels, HALF, HEADS, kernels.min_block_size, window=window)


@pytest.mark.parametrize("variant", VARIANTS)
def test_flash_attn_with_each_attention_option(flash_attn, variant):
    kernels = FlashAttnKernels(DEVICE, HALF)
    batch = check_step(kernels, HEADS, [(110, 111), (3, 4)], **VARIANTS[variant])
    used_flash_attn = ("block_tables", 0) in batch.attention_metadata
    if used_flash_attn:  # Other tests cover the Triton kernel's prefill.
        check_step(kernels, HEADS, [(70, 150), (3, 6)], **VARIANTS[variant])


@pytest.mark.parametrize(
    ("version", "major", "head_size", "variants_left_to_triton"),
    [
        ("2", 9, 256, {"sinks", "position bias", "everything, causal", "everything, whole"}),
        ("4", 8, 64, {"sinks", "position bias", "everything, causal", "everything, whole"}),
        ("4", 9, 256, {"position bias", "everything, causal", "everything, whole"}),
        ("4", 10, 128, {"position bias", "everything, causal", "everything, whole"}),
        ("4", 10, 256, set(VARIANTS)),
        ("4", 9, 512, set(VARIANTS)),
        ("2", 9, 512, set(VARIANTS)),
        ("2", 9, 12, set(VARIANTS)),
    ],
)
def test_flash_attn_leaves_to_triton_only_what_it_cannot_compute(
    monkeypatch, version, major, head_size, variants_left_to_triton
):
    flash_attn_double.install(version, monkeypatch)
    monkeypatch.setattr(Chip, "of", lambda _: Chip(4, 64 << 10, capability=(major, 0)))
    kernels = FlashAttnKernels(torch.device("cpu"), HALF)
    heads = AttentionHeads(2, 1, head_size)
    cache = new_cache(kernels, 1, 256, heads, HALF)
    qkv = random_qkv(heads, 1)[0].to(HALF)
    batch = make_batch([(0, 0, 1)], ints([0])[None], 256)
    for variant, options in attention_variants(heads).items():
        with patch.object(TritonKernels, "attention") as triton_attention:
            kernels.attention(qkv, heads, attention_params(heads, **options), cache, batch)
        assert triton_attention.called == (variant in variants_left_to_triton), variant


def test_a_bad_value_does_not_harm_earlier_tokens(kernels, dtype):
    heads = AttentionHeads(2, 1, 16)
    qkv = random_qkv(heads, 16)[0].to(dtype)
    expected = attend(kernels, [qkv], heads, dtype, [[(0, 0, 16)]])
    qkv[5:, -1] = math.inf
    poisoned = attend(kernels, [qkv], heads, dtype, [[(0, 0, 15)], [(0, 15, 16)]])
    assert torch.equal(poisoned[:5], expected[:5])
    assert poisoned[5:].isnan().all()


def test_the_cache_is_addressed_past_two_billion_elements():
    heads = AttentionHeads(1, 1, 128)
    kernels = TritonKernels(DEVICE, HALF)
    block = 2**20 + 5
    # On a CPU, the cache's 8 GiB take no memory as long as torch does not fill them with NaN.
    torch.use_deterministic_algorithms(False)
    cache = torch.empty(block + 1, 16 * 2 * 128, dtype=HALF, device=DEVICE)
    batch = to_device(make_batch([(0, 0, 1)], ints([block])[None], 16), DEVICE)
    qkv = random_qkv(heads, 1)[0].to(DEVICE, HALF)
    kernels.rope_and_cache(qkv, heads, None, torch.ones(1, 128, device=DEVICE), cache, batch)
    assert torch.equal(cache[block, 128:256], qkv[0, -128:])
    out = kernels.attention(qkv, heads, attention_params(heads), cache, batch)
    assert torch.equal(out, qkv[:, -128:])


@pytest.mark.parametrize(
    "options",
    [
        *SAMPLING_OPTIONS,
        {"temperature": 0.0},
        {"temperature": 1e-20},
        {"top_p": 0.0},
        {"vocab_size": 4000},
    ],
    ids=str,
)
def test_sampling_gives_the_same_tokens_as_the_reference(kernels, dtype, options):
    logits = (torch.randn(6, 9001) * 3 - torch.arange(6)[:, None] * 4).to(dtype)
    assert sample(kernels, logits, **options) == sample(REFERENCE, logits, **options)


def awkward_logits():
    peaked = torch.randn(9001) * 4
    clustered = peaked.sort().values  # The most likely tokens are in the same groups.
    tied = peaked.round()
    zeros = torch.where(peaked > 0, 0.0, -0.0)
    masked = torch.where(torch.arange(9001) % 3000 == 2999, peaked, -math.inf)
    return torch.stack([torch.randn(9001) / 10, clustered, tied, zeros, masked])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"top_k": 20, "top_p": 0.8}, {"top_k": 500}, {"top_p": 0.3}, {"min_p": 0.9}],
    ids=str,
)
def test_sampling_from_flat_tied_and_masked_logits(options):
    logits = awkward_logits().repeat(40 if FULL_SIZE else 1, 1)
    kernels = TritonKernels(DEVICE, HALF)
    for each in logits, logits.to(HALF):  # Logits are float32 in a step with penalties.
        assert sample(kernels, each, **options) == sample(REFERENCE, each, **options)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_row_that_is_not_finite_fails_alone(kernels, dtype, temperature):
    logits = torch.full((4, 50), -math.inf, dtype=dtype)
    logits[:3, 7] = 0
    logits[0, 49] = math.nan
    logits[2, 3] = math.inf
    assert sample(kernels, logits, temperature=temperature, top_k=5, top_p=0.9) == [-1, 7, -1, -1]


@needs_full_size
@pytest.mark.parametrize("shape", production.SHAPES)
class TestAtTheSizesOfRealModels:
    """test_compile.py checks that these tests reach every kernel variant that the models launch."""

    @pytest.fixture
    def config(self, shape, tmp_path):
        return load_config(open_checkpoint(str(production.save_shape(shape, tmp_path))))

    @pytest.fixture
    def kernels(self):
        return TritonKernels(DEVICE, HALF)

    @pytest.fixture
    def heads(self, config):
        return AttentionHeads(config.num_heads, config.num_kv_heads, config.head_size)

    def test_pointwise(self, kernels, config):
        check_embed(kernels, HALF, config.hidden_size)
        for has_update in False, True:
            check_add_rms_norm(kernels, HALF, config.hidden_size, has_update)
        # Some families also normalize a layer's output, which is not float32.
        x = torch.randn(2, config.hidden_size).to(HALF)
        norm = NormParams(torch.ones(config.hidden_size), 1)
        actual = kernels.add_rms_norm(None, x.to(DEVICE), to_device(norm, DEVICE))
        assert_close(actual.cpu(), REFERENCE.add_rms_norm(None, x.float(), norm).to(HALF))
        check_act_and_mul(kernels, HALF, config.activation, config.intermediate_size)

    def test_attention(self, kernels, config, heads):
        layers = range(config.num_layers)
        for window in {config.window if layer in config.window_layers else 0 for layer in layers}:
            check_attention(
                kernels, HALF, heads, qk_norm=config.qk_norm, rope=config.rope, window=window
            )
            mixed_step = [(100, 900), (3000, 3001), (3000, 3003), (2000, 2040)]
            check_step(kernels, heads, mixed_step, window=window)
            check_step(kernels, heads, [(140, 141)] * 256, window=window)

    def test_sampling(self, kernels, config):
        check_token_bitmask(kernels, config.vocab_size)
        check_soft_cap(kernels, HALF, config.vocab_size)
        logits = torch.randn(8, config.vocab_size) * 3
        for options in {"temperature": 0.0}, {}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.95}:
            for each in logits, logits.to(HALF):
                assert sample(kernels, each, **options) == sample(REFERENCE, each, **options)

    def test_quantized_caches_and_lora(self, kernels, config, heads, shape):
        if shape == production.QUANTIZED_SHAPE:
            for cache_dtype in QUANTIZED_CACHE_DTYPES:
                check_quantized_cache(heads, cache_dtype, random_norms(heads))
        check_lora(kernels, HALF, config.hidden_size, 512, ADAPTER_SLOTS["prompts"][:99], 16, 32)


@needs_gpu
def test_a_graph_reads_the_current_inputs(kernels, dtype):
    update = torch.ones(3, 72, dtype=dtype, device=DEVICE)
    residual = torch.zeros(3, 72, device=DEVICE)
    norm = NormParams(torch.ones(72, device=DEVICE), 1e-6)
    replay = kernels.capture(lambda: kernels.add_rms_norm(update, residual, norm))
    update.fill_(2)
    assert torch.equal(replay(), kernels.add_rms_norm(None, residual, norm))
    assert (residual == 3).all()
