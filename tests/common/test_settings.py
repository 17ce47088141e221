"""Resolving and checking settings, and sizing the KV cache from the machine's limits."""

import psutil
import pytest
import torch

from nanoserve import LLM, NanoserveError
from nanoserve.common.cluster.cache_groups import FULL_ATTENTION
from nanoserve.common.config.settings import SPECS, Settings
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker.device import devices
from nanoserve.worker.device.host import available_memory, cpu_quota
from nanoserve.worker.device.memory import measure_cache_budget, size_cache
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.registry import load_config
from tests.support.local import greedy


def test_keywords_override_variables_which_override_defaults():
    environ = {
        "NANOSERVE_MAX_NUM_SEQS": "3",
        "NANOSERVE_MAX_MODEL_LEN": "99",
        "NANOSERVE_DTYPE": "",
    }
    settings = Settings.resolve("llm", {"model": "m", "max_num_seqs": 4}, environ)
    assert (settings.max_num_seqs, settings.max_seq_len, settings.dtype) == (4, 99, "auto")


def test_settings_reach_a_child_through_its_environment():
    settings = Settings(model="m", enforce_eager=True, step_timeout=1.5, max_seq_len=7, rank=1)
    assert Settings.resolve("worker", {}, settings.environment("worker")) == settings


def test_every_default_passes_its_own_check():
    for name, spec in SPECS.items():
        if default := getattr(Settings, name):
            assert spec.check(name, default) == default


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_num_seq": 1}, "unknown setting 'max_num_seq'; did you mean max_num_seqs"),
        ({"grpc_port": 1}, "unknown setting 'grpc_port'"),
        ({"kvcache_block_size": 24}, "must be one of 16, 32, 64, 128, 256, not 24"),
        ({"max_num_seqs": 0}, "max_num_seqs must be an integer from 1 to"),
        ({"max_num_seqs": True}, "not True"),
        ({"gpu_memory_utilization": float("nan")}, "not nan"),
        ({"enforce_eager": "maybe"}, "must be true or false"),
        ({"max_seq_len": 8, "max_model_len": 9}, "under two names"),
        ({"tensor_parallel_size": 1, "revision": "v2"}, "is a folder"),
        (
            {"num_kvcache_blocks": 2**31 - 1},
            "too little memory: num_kvcache_blocks=2,147,483,647 needs",
        ),
        ({"num_kvcache_blocks": 2, "max_seq_len": 33}, "the KV cache holds 32 tokens"),
    ],
)
def test_a_bad_setting_is_refused_by_name(tiny_model, settings, message):
    with pytest.raises(NanoserveError, match=message):
        LLM(tiny_model, **settings)


@pytest.mark.parametrize(
    ("free_blocks", "expected"), [(10**6, (3 * 64, 1024)), (400, (100, 1024)), (40, (10, 160))]
)
def test_the_kv_cache_holds_full_contexts_or_a_quarter_of_free_memory(
    tiny_model, free_blocks, expected, monkeypatch
):
    config = load_config(open_checkpoint(tiny_model))
    monkeypatch.setattr(devices, "available_memory", lambda: 2 * free_blocks * 1600)
    budget = measure_cache_budget(Settings(tensor_parallel_size=2), torch.device("cpu"), None)
    limits = Capabilities(
        max_seq_len=config.max_positions,
        block_size=16,
        block_bytes=1600,
        cache_groups=[FULL_ATTENTION],
    )
    assert size_cache(Settings(max_num_seqs=3), limits, budget) == expected


def test_the_kv_cache_costs_no_memory_until_it_is_used(tiny_model):
    before = psutil.Process().memory_info().rss
    llm = LLM(tiny_model, num_kvcache_blocks=1024, kvcache_block_size=256)
    llm.generate("a", greedy(4))
    pool_bytes = llm._engine._executor._runner._loaded.kv_cache.nbytes
    assert psutil.Process().memory_info().rss - before < pool_bytes / 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/memory.max": "max",
            "sys/fs/cgroup/pod/app/memory.current": "5",
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 100",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_container_s_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (available_memory(tmp_path), cpu_quota(tmp_path)) == (400, 0.5)
