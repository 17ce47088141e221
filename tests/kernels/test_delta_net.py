"""Checks the reference's delta net against transformers, and each C++ build's against both."""

import math
import re
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.batch import NO_STATE
from nanoserve.kernels.layer_types import DeltaNetParams, NormParams
from tests.kernels.test_cpu_kernels import REFERENCE
from tests.support.delta_nets import DeltaNetLayer, Scan, in_chunks, random_delta_net, random_tokens

# Each has the key heads, the value heads, the key size, the value size and the convolution's width.
SHAPES = [(2, 6, 12, 8, 4), (1, 1, 8, 12, 1), (3, 3, 16, 155, 2), (2, 6, 128, 128, 4)]


@pytest.mark.parametrize("chunk", [1, 30])
@torch.no_grad()
def test_the_reference_equals_transformers(chunk):
    from transformers.models.qwen3_next import Qwen3NextConfig, modeling_qwen3_next

    torch.manual_seed(0)
    config = Qwen3NextConfig(
        hidden_size=20,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=12,
        linear_value_head_dim=8,
    )
    module = modeling_qwen3_next.Qwen3NextGatedDeltaNet(config, layer_idx=0)
    module.A_log.uniform_(-5, 1)
    module.dt_bias.normal_()
    module.norm.weight.uniform_(0.5, 1.5)
    hidden = 2 * torch.randn(1, 80, 20)
    projections = module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
    parts = module.fix_query_key_value_ordering(*projections)
    x = torch.cat([part[0].flatten(1) for part in parts], dim=1)

    norm = NormParams(module.norm.weight, config.rms_norm_eps)
    taps = module.conv1d.weight[:, 0].T.contiguous()
    params = DeltaNetParams(2, 6, 12, 8, taps, module.A_log.exp(), module.dt_bias, norm)
    out = DeltaNetLayer(REFERENCE, params, num_states=1).run([x], in_chunks([80], chunk))
    assert_close(module.out_proj(out), module(hidden)[0])


@pytest.mark.parametrize("shape", [*SHAPES, (1, 1, 256, 256, 5)], ids=str)
def test_results_and_states_equal_the_reference(kernels, shape):
    params = random_delta_net(*shape)
    tokens = random_tokens(params, 40, 1, 3)
    steps = [
        [Scan(0, 0, 37, NO_STATE, {2: 3, 37: 0}), Scan(2, 0, 2, NO_STATE, {2: 2})],
        [Scan(2, 2, 3, 2, {3: 2}), Scan(0, 37, 40, 0, {40: 4}), Scan(1, 0, 1, NO_STATE, {1: 1})],
    ]
    layer = DeltaNetLayer(kernels, params, num_states=5)
    reference = DeltaNetLayer(REFERENCE, params, num_states=5)
    actual = layer.run(tokens, steps, padding=(2, 3))
    assert_close(actual, reference.run(tokens, steps), rtol=1e-4, atol=1e-5)
    for state in range(5):
        assert_close(layer.state(state), reference.state(state))
    assert layer.other_layers_are_untouched()


def test_decays_from_none_to_total_equal_the_reference(kernels):
    """A high rate magnifies any error in a small softplus."""
    params = replace(
        random_delta_net(1, 7, 8, 8),
        decay_bias=torch.tensor([-1e4, -20, -14, -9, 0, 30, 1e4]),
        decay_rates=torch.tensor([1, 1e7, 1e5, 100, 1e-3, 1e-3, 16]),
    )
    arguments = random_tokens(params, 30), in_chunks([30], 30)
    expected = DeltaNetLayer(REFERENCE, params, 1).run(*arguments)
    assert_close(DeltaNetLayer(kernels, params, 1).run(*arguments), expected)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_chunks_batches_blocks_and_threads_change_no_bit(with_threads, shape):
    params = random_delta_net(*shape)
    seq_lens = [70, 9]
    tokens = random_tokens(params, *seq_lens)
    alone = DeltaNetLayer(with_threads(1), params, num_states=2)
    expected = alone.run(tokens, [[scan] for scan in in_chunks(seq_lens, 70)[0]])
    for chunk, rows_per_block, num_threads in (1, 1000, 1), (2, 1, 1), (33, 128, 2), (70, 5, 9):
        layer = DeltaNetLayer(with_threads(num_threads), params, 2, rows_per_block)
        assert torch.equal(layer.run(tokens, in_chunks(seq_lens, chunk)), expected)
        assert torch.equal(layer.state(0), alone.state(0))


@pytest.mark.parametrize("shape", SHAPES[::3], ids=str)
def test_a_sequence_resumes_from_each_of_several_targets(kernels, shape):
    params = random_delta_net(*shape)
    tokens = random_tokens(params, 50)
    whole = DeltaNetLayer(kernels, params, 1).run(tokens, in_chunks([50], 50))
    layer = DeltaNetLayer(kernels, params, num_states=6)
    # The second step overwrites its source on the way, and its last token has no target.
    targets = {6: 1, 7: 0, 8: 2, 37: 3, 38: 4}
    steps = [[Scan(0, 0, 5, NO_STATE, {5: 0})], [Scan(0, 5, 45, 0, targets)]]
    assert torch.equal(layer.run(tokens, steps), whole[:45])
    for position, state in targets.items():
        snapshot = layer.state(state)
        resumed = layer.run(tokens, [[Scan(0, position, 50, state, {50: 5})]])
        assert torch.equal(resumed, whole[position:])
        assert torch.equal(layer.state(state), snapshot)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_harms_only_the_later_tokens_of_its_sequence(kernels, poison):
    params = random_delta_net(*SHAPES[0])
    tokens = random_tokens(params, 8, 8, 8)
    layer = DeltaNetLayer(kernels, params, num_states=3)
    steps = in_chunks([8, 8, 8], 5)
    clean = layer.run(tokens, steps)
    tokens[1][3] = poison
    spoiled = layer.run(tokens, steps)
    assert torch.equal(spoiled[:11], clean[:11])
    assert spoiled[11:16].isnan().all()
    assert torch.equal(spoiled[16:], clean[16:])


def test_a_replay_reads_the_current_sequences_states_and_tables(kernels):
    params = random_delta_net(*SHAPES[0])
    tokens = random_tokens(params, 4, 2)
    expected = DeltaNetLayer(kernels, params, 2).run(tokens, in_chunks([4, 2], 4))
    layer = DeltaNetLayer(kernels, params, num_states=3)
    x = torch.cat([tokens[0][:2], tokens[1][:1]])
    batch = layer.make_batch([Scan(0, 0, 2, NO_STATE, {2: 0}), Scan(1, 0, 1, NO_STATE, {1: 1})])
    replay = kernels.capture(lambda: kernels.delta_net(x, params, layer.states, batch))
    assert torch.equal(replay(), expected[[0, 1, 4]])

    layer.tables.copy_(layer.tables.roll(1, dims=0))  # Each state's id grows by one.
    later = layer.make_batch([Scan(1, 1, 2, 2, {2: 0}), Scan(0, 2, 4, 1, {4: 1})])
    x.copy_(torch.cat([tokens[1][1:], tokens[0][2:]]))
    batch.query_starts.copy_(later.query_starts)
    batch.states.sources.copy_(later.states.sources)
    batch.states.targets.copy_(later.states.targets)
    assert torch.equal(replay(), expected[[5, 2, 3]])


def test_sizes_that_the_kernel_would_overrun_are_refused(kernels):
    def refuses(message, params, x=None, **changes):
        layer = DeltaNetLayer(kernels, params, num_states=1)
        x = random_tokens(params, 2)[0] if x is None else x
        batch = layer.make_batch(in_chunks([2], 2)[0])
        with pytest.raises(ValueError, match=re.escape(message)):
            kernels.delta_net(x, params, layer.states._replace(**changes), batch)

    params = random_delta_net(1, 2, 8, 8)
    refuses("input must be [2, 52], not [2, 51]", params, x=torch.zeros(2, 51))
    refuses("ends at row 58, but its blocks hold 42", params, first_row=30)
    refuses("a row of a state must be [8], not [4]", params, pool=torch.zeros(6, 14, 4))
    refuses("the decay bias must be [2]", replace(params, decay_bias=torch.zeros(1)))
    refuses("3 value heads cannot share 2 keys", random_delta_net(2, 3, 8, 8))
    refuses("take at most 256", random_delta_net(1, 1, 8, 257))
