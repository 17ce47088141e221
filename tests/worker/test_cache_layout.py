"""The cache groups of the published shapes, and the context that a pool of them holds."""

import pytest

from benchmarks.support.models import CONFIGS, model_config
from nanoserve import NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker.device.memory import CacheBudget, size_cache
from nanoserve.worker.models.cache_layout import choose_groups


def groups_of(shape, tp_size=1, max_window=100_000):
    specs = model_config(CONFIGS / shape).cache_specs()
    return choose_groups(specs, max_window, block_size=16, itemsize=2, tp_size=tp_size)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ("qwen3-0.6b", {}, [(0, 1)]),
        ("gemma3-4b", {}, [(0, 1), (1024, 6)]),
        ("gemma3-4b", {"max_window": 0}, [(0, 1)]),
        ("qwen3.5-0.8b", {}, [(0, 1), (0, 103)]),
        ("qwen3.5-0.8b", {"tp_size": 2}, [(0, 1), (0, 103)]),
        # Its two KV heads are replicated, and a rank's state is half as large beside them.
        ("qwen3.5-0.8b", {"tp_size": 4}, [(0, 1), (0, 52)]),
    ],
)
def test_the_groups_follow_a_ranks_sizes(shape, options, expected):
    groups = groups_of(shape, **options)
    assert [(group.window, group.blocks_per_entry) for group in groups] == expected


def cache_size(shape, block_bytes, num_bytes):
    limits = Capabilities(
        cache_groups=groups_of(shape),
        block_size=16,
        block_bytes=block_bytes,
        max_seq_len=131_072,
        max_num_batched_tokens=8192,
    )
    return size_cache(Settings(), limits, CacheBudget(num_bytes, num_bytes, "the rule"))


def test_windows_lengthen_the_context_that_fits_even_with_large_steps():
    """Two GiB hold 15,420 tokens in all of Gemma 3's 34 layers."""
    assert cache_size("gemma3-4b", 5 * 16 * 4096, 2 << 30).max_seq_len > 5 * 15_420


def test_too_little_memory_for_states_names_them():
    with pytest.raises(NanoserveError, match="2 recurrent states of 19 MiB within the rule"):
        cache_size("qwen3.5-0.8b", 6 * 16 * 2048, 30 << 20)
