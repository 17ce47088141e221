"""Checks by counting that a step can keep many cores busy, and that the pool loses no task."""

import os
import time

import pytest
import torch

from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.kernels.layer_types import AttentionHeads, RoutingParams
from nanoserve.kernels.quantized import round_to_int8
from tests.support.batches import (
    attention_params,
    make_batch,
    new_cache,
    random_qkv,
    shuffled_tables,
)
from tests.support.delta_nets import DeltaNetLayer, in_chunks, random_delta_net, random_tokens

pytestmark = pytest.mark.skipif(not usable_instruction_sets(), reason="the kernels are not built")


@pytest.fixture(scope="module", params=[8, 32])
def kernels(request):
    return CpuKernels(usable_instruction_sets()[0], num_threads=request.param)


def count_tasks(kernels, method, *arguments):
    kernels.library.reset_max_tasks()
    method(*arguments)
    return kernels.library.reset_max_tasks()


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(
    ("outputs", "gate"),
    # These are the narrowest products of SmolLM2-135M and -360M, and the first one's MLP.
    [(576, None), (960, None), (2 * 1536, "silu")],
)
def test_a_product_of_one_row_has_32_tasks(kernels, is_int8, outputs, gate):
    weight = torch.ones(outputs, 576, dtype=torch.bfloat16)
    matrix = kernels.pack(round_to_int8(weight) if is_int8 else weight)
    assert count_tasks(kernels, kernels.linear, torch.ones(1, 576), matrix, gate) >= 32


def test_the_experts_of_one_token_share_their_jobs(kernels):
    gate_up = kernels.pack(torch.ones(2 * 64, 128))  # Either matrix alone has 8 tasks at most.
    down = kernels.pack(torch.ones(128, 64))
    weights = kernels.stack_experts([gate_up] * 32, [down] * 32)
    routing = kernels.route(torch.zeros(1, 32), RoutingParams(8))
    assert count_tasks(kernels, kernels.experts, torch.ones(1, 128), weights, routing, "silu") >= 32


@pytest.mark.parametrize(
    "heads",
    [AttentionHeads(8, 1, 256), AttentionHeads(9, 3, 64), AttentionHeads(1, 1, 64)],
    ids=str,
)
def test_one_token_s_attention_to_4096_has_32_tasks(kernels, heads):
    batch = make_batch([(0, 4095, 4096)], shuffled_tables([4096], 16), 16)
    cache = new_cache(kernels, 256, 16, heads, torch.bfloat16)
    [qkv] = random_qkv(heads, 1)
    arguments = qkv, heads, attention_params(heads), cache, batch
    assert count_tasks(kernels, kernels.attention, *arguments) >= 32


def test_one_token_s_delta_net_has_a_task_for_each_value_head(kernels):
    params = random_delta_net(key_heads=16, value_heads=32, key_size=8, value_size=8)
    layer = DeltaNetLayer(kernels, params, num_states=1)
    assert count_tasks(kernels, layer.run, random_tokens(params, 1), in_chunks([1], 1)) >= 32


def test_one_tile_of_rows_is_packed_by_several_threads(kernels):
    # The multiplication has two tasks, so the larger job is the packing.
    matrix = kernels.pack(torch.ones(32, 4096))
    assert count_tasks(kernels, kernels.linear, torch.ones(5, 4096), matrix) >= 5


# With the second count, most ranges are not a thread's neighbours.
@pytest.mark.parametrize("num_threads", [2 * os.cpu_count() + 1, 24])
def test_more_threads_than_cores_lose_no_task(num_threads):
    kernels = CpuKernels(usable_instruction_sets()[0], num_threads)
    matrix = kernels.pack(torch.ones(1000, 8))
    for number in range(2000):
        if number % 200 == 0:
            time.sleep(0.01)  # This lets the helper threads fall asleep.
        assert (kernels.linear(torch.full((2, 8), float(number)), matrix) == 8 * number).all()
