"""Checks the Triton kernels of the gated delta net against the reference."""

import math
from dataclasses import replace

import pytest
import torch

from nanoserve.kernels.batch import NO_STATE
from nanoserve.kernels.layer_types import LayerStates
from nanoserve.kernels.reference.backend import ReferenceKernels
from tests.gpu import production
from tests.gpu.target import (
    DEVICE,
    HALF,
    needs_full_size,
    needs_gpu,
    needs_real_kernels,
)
from tests.support.delta_nets import (
    DeltaNetLayer,
    Scan,
    in_chunks,
    random_delta_net,
    random_tokens,
)

REFERENCE = ReferenceKernels()
# Triton's interpreter computes with numpy, which warns about NaN.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


def assert_near(actual, expected, dtype):
    """Compares whole rows. Unlike the reference, the GPU rounds the operands of its products."""
    epsilon = max(torch.finfo(dtype).eps, 2e-6)
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.mean() <= 3 * epsilon
    # The norm magnifies the error of a token whose query happens to recall almost nothing.
    assert errors.max() <= 32 * epsilon


def check(kernels, params, tokens, steps, padding=(0, 0), **geometry):
    """Compares the results of `steps`, and every state that they store."""
    dtype = kernels.activation_dtype
    tokens = [each.to(dtype).float() for each in tokens]
    stored = {state for scans in steps for scan in scans for state in scan.targets.values()}
    num_states = max(stored) + 2
    layer = DeltaNetLayer(kernels, params, num_states, **geometry)
    reference = DeltaNetLayer(REFERENCE, params, num_states, **geometry)
    assert_near(layer.run(tokens, steps, padding, dtype), reference.run(tokens, steps), dtype)

    matrices_end = params.value_heads * params.key_size * params.value_size
    for state in range(num_states):
        actual = layer.state(state)
        expected = reference.state(state)
        if state in stored:
            assert_near(actual[:matrices_end], expected[:matrices_end], dtype)
            assert torch.equal(actual[matrices_end:], expected[matrices_end:])
        else:
            assert actual.isnan().all()
    assert layer.other_layers_are_untouched()


# Each has the numbers of key and value heads, their sizes, and the convolution's width.
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2, 8, 12, 4),
        pytest.param((2, 2, 16, 8, 2), marks=pytest.mark.slow),
        pytest.param((2, 6, 12, 40, 5), marks=pytest.mark.slow),
        pytest.param((1, 1, 128, 128, 4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_prompts_and_decodes_share_padded_steps(kernels, shape):
    params = random_delta_net(*shape)
    steps = [
        [Scan(0, 0, 70, NO_STATE, {70: 0}), Scan(1, 0, 2, NO_STATE, {2: 1})],
        [Scan(1, 2, 3, 1, {3: 1}), Scan(0, 70, 90, 0, {90: 0})],
        [Scan(0, 90, 91, 0, {91: 0})],
    ]
    check(kernels, params, random_tokens(params, 91, 3), steps, padding=(2, 3))


def test_snapshots_and_drafts_store_the_state_after_their_token(kernels):
    params = random_delta_net(1, 1, 16, 8)
    steps = [
        [Scan(0, 0, 31, NO_STATE, {16: 1, 31: 0})],
        # The first snapshot's tail is partly from the source, which is overwritten afterwards.
        # The other sequence starts from a snapshot, and its last token has no target.
        [Scan(0, 31, 115, 0, {32: 2, 112: 3, 115: 0}), Scan(1, 16, 36, 1, {32: 4})],
        # The first draft overwrites the source, and each later one has a state of its own.
        [Scan(0, 115, 118, 0, {116: 0, 117: 5, 118: 6}), Scan(1, 32, 33, 4, {})],
    ]
    check(kernels, params, random_tokens(params, 118, 36), steps)


@pytest.mark.slow
def test_the_longest_recurrent_and_the_shortest_chunked_sequence_with_a_target_a_token(half):
    params = random_delta_net(1, 1, 8, 8)
    scans = [
        Scan(0, 0, 16, NO_STATE, {count: count for count in range(1, 17)}),
        Scan(1, 0, 17, NO_STATE, {count: 16 + count for count in range(1, 18)}),
    ]
    check(half, params, random_tokens(params, 16, 17), [scans])


@pytest.mark.slow
def test_a_target_is_found_beyond_the_first_pass_of_the_search(half):
    params = random_delta_net(1, 1, 8, 8)
    scan = Scan(0, 0, 1100, NO_STATE, {1040: 0, 1100: 1})
    check(half, params, random_tokens(params, 1100), [[scan]])


def test_strong_decays_do_not_disturb_the_weak_ones_that_follow(kernels):
    params = replace(random_delta_net(1, 1, 16, 16), decay_rates=torch.tensor([16.0]))
    [tokens] = random_tokens(params, 61)
    tokens[:, -1] = -8
    tokens[[3, 20, 40, 60], -1] = torch.tensor([3e4, math.inf, 90, 3e4])
    check(kernels, params, [tokens], in_chunks([61], 60))


def test_a_repeated_key_that_never_decays_and_is_fully_written(kernels):
    """This makes a chunk's triangular system as badly conditioned as it can be."""
    params = random_delta_net(1, 4, 16, 16)
    [tokens] = random_tokens(params, 128)
    tokens[:, :32] = tokens[0, :16].repeat(2)
    params.conv_weight[:, :16] = params.conv_weight[:, 16:32]
    tokens[:, -8:] = torch.tensor([3, 4, 5, 6, -30, -30, -30, -30])  # each head's b, and then its a
    check(kernels, params, [tokens], in_chunks([128], 128))


@pytest.mark.parametrize("column", [8, 16, -2, -1], ids=["key", "value", "b", "a"])
def test_a_nan_spoils_only_its_token_and_the_later_ones(half, column):
    params = random_delta_net(1, 1, 8, 8)
    [tokens] = random_tokens(params, 20)
    layer = DeltaNetLayer(half, params, num_states=1)
    expected = layer.run([tokens], in_chunks([20], 20), dtype=HALF)
    tokens[9, column] = math.nan
    actual = layer.run([tokens], in_chunks([20], 20), dtype=HALF)
    assert torch.equal(actual[:9], expected[:9])
    assert actual[9:].isnan().all()
    assert layer.state(0).isnan().any()


def test_the_pool_is_addressed_past_two_billion_elements(half):
    params = random_delta_net(1, 1, 8, 8)
    tokens = [each.to(HALF) for each in random_tokens(params, 18)]
    layer = DeltaNetLayer(half, params, num_states=1)
    expected = layer.run(tokens, in_chunks([18], 17), dtype=HALF)
    # On a CPU, the pool's 8 GiB take no memory as long as torch does not fill them with NaN.
    torch.use_deterministic_algorithms(False)
    first_block = 2**31 // 64
    pool = torch.empty(first_block + layer.tables.numel(), 64, device=DEVICE)
    layer.states = LayerStates(pool[:, :56].unflatten(1, (7, 8)), layer.states.first_row)
    layer.tables += first_block
    assert torch.equal(layer.run(tokens, in_chunks([18], 17), dtype=HALF), expected)


@needs_real_kernels
@pytest.mark.usefixtures("graphs")
def test_a_graph_follows_the_current_sequences_and_states(half):
    params = random_delta_net(1, 1, 8, 8)
    layer = DeltaNetLayer(half, params, num_states=3)
    reference = DeltaNetLayer(REFERENCE, params, num_states=3)
    [tokens] = [each.to(HALF) for each in random_tokens(params, 24)]
    x = tokens.to(DEVICE)
    batch = layer.make_batch([Scan(0, 0, 2, NO_STATE, {})], padding=(1, 22))

    def step():
        return half.delta_net(x, layer.params, layer.states, replace(batch, attention_metadata={}))

    replay = half.capture(step)
    for scans in (
        [Scan(0, 0, 23, NO_STATE, {16: 2, 23: 0}), Scan(0, 23, 24, NO_STATE, {24: 1})],
        [Scan(0, 0, 2, 0, {2: 0}), Scan(0, 2, 24, 2, {24: 1})],
    ):
        current = layer.make_batch(scans)
        batch.query_starts.copy_(current.query_starts)
        batch.states.sources.copy_(current.states.sources)
        batch.states.targets.copy_(current.states.targets)
        assert_near(replay().cpu(), reference.run([tokens], [scans]), HALF)


@needs_full_size
@pytest.mark.parametrize("model", production.DELTA_NETS)
def test_at_the_sizes_of_real_models(half, model):
    params = random_delta_net(*production.DELTA_NETS[model])
    lengths = [300, 40, 5, 5]
    steps = [
        [Scan(row, 0, n - 4, NO_STATE, {n - 4: row}) for row, n in enumerate(lengths)],
        [
            Scan(row, n - 4, n - 1, row, {n - 3: 4 + row, n - 1: row})
            for row, n in enumerate(lengths)
        ],
        [Scan(row, n - 1, n, row, {n: row}) for row, n in enumerate(lengths)],
    ]
    steps[0][0].targets[144] = 8
    check(half, params, random_tokens(params, *lengths), steps, rows_per_block=96)


@needs_gpu
@pytest.mark.parametrize("chunk", [1, 2, 70])
def test_updating_in_place_gives_the_same_bits_as_writing_elsewhere(half, chunk):
    """Only a GPU can show a race. There are far more programs here than it runs at once."""
    params = random_delta_net(4, 8, 128, 128)
    count = 64
    tokens = random_tokens(params, *[4 * chunk] * count)
    in_place = in_chunks([4 * chunk] * count, chunk)
    alternating = [
        [
            scan._replace(
                source=scan.sequence + (index + 1) % 2 * count if index else NO_STATE,
                targets={scan.end: scan.sequence + index % 2 * count},
            )
            for scan in scans
        ]
        for index, scans in enumerate(in_place)
    ]
    layer = DeltaNetLayer(half, params, 2 * count, rows_per_block=96)
    expected = layer.run(tokens, alternating, dtype=HALF)
    assert torch.equal(layer.run(tokens, in_place, dtype=HALF), expected)
