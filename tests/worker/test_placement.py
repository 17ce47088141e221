"""Reading a host's topology, and placing ranks on its cores and NUMA nodes."""

import logging
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from nanoserve import LLM
from nanoserve.common.config.settings import Settings
from nanoserve.worker import loaded_model
from nanoserve.worker.device import devices, memory, placement
from nanoserve.worker.device.placement import (
    NumaNode,
    RankPlacement,
    certain_local_rank,
    choose_placement,
    log_placement,
    place_rank,
)
from nanoserve.worker.device.topology import (
    PhysicalCore,
    Topology,
    available_node_memory,
    read_topology,
)
from nanoserve.worker.server import service

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity masks")


def host(*cores_of_nodes, smt=1, quota=None, memory_nodes=None):
    """Core i has CPU i, and its siblings come after all the cores' first CPUs."""
    nodes = [node for node, count in enumerate(cores_of_nodes) for _ in range(count)]
    cores = [
        PhysicalCore(tuple(range(core, smt * len(nodes), len(nodes))), node)
        for core, node in enumerate(nodes)
    ]
    memory_nodes = frozenset(memory_nodes or range(len(cores_of_nodes)))
    return Topology(len(cores), tuple(cores), memory_nodes, quota)


def place_all(topology, num_ranks, num_threads=None):
    return [place_rank(topology, rank, num_ranks, num_threads) for rank in range(num_ranks)]


# The topology, num_threads, and each rank's threads, pinned CPUs and node.
CASES = {
    "SMT": (host(4, smt=2), None, [(4, (1, 2, 3), None)]),
    "two ranks": (host(4, smt=2), None, [(2, (1,), None), (2, (3,), None)]),
    "uneven ranks": (host(5), None, [(2, (1,), None), (3, (3, 4), None)]),
    "more ranks than cores": (host(1, 1), None, [(1, (), None)] * 3),
    "a low quota": (host(8, quota=4), None, [(2, (), None)] * 2),
    "a quota just below": (host(2, quota=1.5), None, [(2, (), None)]),
    "a quota that is enough": (host(2, quota=2), None, [(2, (1,), None)]),
    "threads above the quota": (host(4, quota=2), 4, [(4, (), None)]),
    "few threads": (host(4), 3, [(3, (), None)]),
    "threads that fill": (host(4), 2, [(2, (1,), None), (2, (3,), None)]),
    "threads that fill one share": (host(5), 2, [(2, (), None)] * 2),
    "many threads": (host(4, smt=2), 8, [(8, (), None)]),
    "no sysfs": (Topology(8, quota=6), None, [(3, (), None)] * 2),
    "one rank on two nodes": (host(2, 2), None, [(4, (1, 2, 3), None)]),
    "two nodes": (host(3, 3, smt=2), None, [(3, (1, 2), 0), (3, (4, 5), 1)]),
    "four nodes": (host(2, 2, 2, 2), None, [(2, (2 * n + 1,), n) for n in range(4)]),
    "two ranks on four nodes": (host(1, 1, 1, 1), None, [(2, (1,), None), (2, (3,), None)]),
    "three ranks on two nodes": (host(4, 4), None, [(2, (1,), 0), (2, (3,), 0), (4, (5, 6, 7), 1)]),
    "uneven nodes": (host(2, 4), None, [(2, (1,), 0), (2, (3,), 1), (2, (5,), 1)]),
    "a sliver of a node": (host(1, 5), None, [(3, (1, 2), None), (3, (4, 5), None)]),
    "nodes without CPUs": (host(0, 2, 0, 2), None, [(2, (1,), 1), (2, (3,), 3)]),
    "a mask within a node": (host(0, 4), None, [(2, (1,), None), (2, (3,), None)]),
    "a node without memory": (host(1, 1, memory_nodes=[0]), None, [(1, (), None)] * 2),
    "nodes and a quota": (host(8, 8, quota=4), None, [(2, (), 0), (2, (), 1)]),
    "nodes and few threads": (host(8, 8), 2, [(2, (), 0), (2, (), 1)]),
    "more threads than a node has": (
        host(4, 6),
        5,
        [(5, (1, 2, 3, 4), None), (5, (6, 7, 8, 9), None)],
    ),
}


@pytest.mark.parametrize(("topology", "num_threads", "expected"), CASES.values(), ids=CASES)
def test_ranks_get_their_share_of_a_host(topology, num_threads, expected):
    ranks = place_all(topology, len(expected), num_threads)
    nodes = [rank.node.index if rank.node else None for rank in ranks]
    threads = [rank.num_threads for rank in ranks]
    helper_cpus = [rank.helper_cpus for rank in ranks]
    assert list(zip(threads, helper_cpus, nodes, strict=True)) == expected


def test_pinned_ranks_fill_the_host_and_never_overlap():
    rng = random.Random(0)
    num_pinned = 0
    for _ in range(1000):
        node_sizes = [rng.randint(1, 8), *rng.choices(range(9), k=rng.randint(0, 3))]
        topology = host(*node_sizes, smt=rng.randint(1, 2), quota=rng.choice([None, None, 7.5]))
        ranks = place_all(topology, rng.randint(1, 6), rng.choice([None, None, 2, 4]))
        assert all(rank.num_threads >= 1 for rank in ranks)
        nodes = [rank.node for rank in ranks if rank.node]
        if nodes:
            assert len(nodes) == len(ranks)
            assert all(nodes.count(node) == node.num_ranks for node in nodes)
            all_cpus = sorted(cpu for core in topology.cores for cpu in core.cpus)
            assert sorted(cpu for node in set(nodes) for cpu in node.cpus) == all_cpus

        pinned = {cpu for rank in ranks for cpu in rank.helper_cpus}
        if not pinned:
            continue
        num_pinned += 1
        assert (topology.quota or 100) >= topology.num_cores
        assert sum(rank.num_threads for rank in ranks) == topology.num_cores
        assert all(len(rank.helper_cpus) == rank.num_threads - 1 for rank in ranks)
        free_cores = [core for core in topology.cores if pinned.isdisjoint(core.cpus)]
        assert len(free_cores) == len(ranks)
        for rank in ranks:
            if rank.node:
                assert set(rank.helper_cpus) <= set(rank.node.cpus)
                assert (
                    sum(core.node == rank.node.index for core in free_cores) == rank.node.num_ranks
                )
    assert num_pinned > 200


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"plan_address": "unix:/plans"}, 1),
        ({"plan_address": "127.0.0.1:50053"}, 1),
        ({"plan_address": "[::1]:50053"}, 1),
        ({"plan_address": "localhost:50053"}, 1),
        ({"node_rank": 0}, 1),
        ({"ranks_per_host": 1}, 0),
        ({}, None),
        ({"node_rank": 0, "ranks_per_host": 4}, None),
        ({"tensor_parallel_size": 3, "rank": 2, "node_rank": 1, "ranks_per_host": 2}, None),
    ],
)
def test_a_local_rank_counts_only_if_the_others_are_on_this_host(given, expected):
    remote = {"plan_address": "scheduler:50053", "tensor_parallel_size": 2, "rank": 1}
    assert certain_local_rank(Settings(**remote | given)) == expected


@pytest.mark.parametrize(
    ("online", "plan_address", "expected"),
    [
        ("0-7", "scheduler:50053", (1, 2, 3)),
        ("0-3", "scheduler:50053", ()),
        ("0-7", "127.0.0.1:50053", ()),
        ("0-7", "unix:/plans", ()),
    ],
)
def test_only_cores_set_aside_for_workers_are_pinned(
    read_tree, monkeypatch, online, plan_address, expected
):
    files = sibling_files("01234567") | {"sys/devices/system/cpu/online": online}
    monkeypatch.setattr(placement, "read_topology", lambda: read_tree(range(4), files))
    chosen = choose_placement(Settings(plan_address=plan_address), is_on_cpu=True)
    assert chosen == RankPlacement(4, expected)


def test_a_gpu_rank_is_neither_pinned_nor_confined(monkeypatch):
    monkeypatch.setattr(placement, "read_topology", lambda: host(4, 4))
    chosen = choose_placement(Settings(tensor_parallel_size=2), is_on_cpu=False)
    assert chosen == RankPlacement(4, num_nodes=2)


def test_the_log_has_the_placement_and_advice_for_one_rank_on_two_nodes(caplog):
    caplog.set_level(logging.INFO, "nanoserve")
    second_rank = Settings(tensor_parallel_size=2, rank=1)
    log_placement(second_rank, place_rank(host(3, 3), 1, 2, None), has_helpers=True)
    log_placement(Settings(), place_rank(host(3, 3), 0, 1, None), has_helpers=False)
    confined, spanning, advice = caplog.messages
    assert confined == "rank 1 runs 3 threads on NUMA node 1, with helpers pinned to CPUs 4,5"
    assert spanning == "rank 0 runs 6 threads, not pinned"
    assert "set tensor_parallel_size to 2" in advice


# Reading sysfs.


@pytest.fixture
def read_tree(tmp_path, monkeypatch):
    """Reads the topology of made-up files, for a process with the given affinity mask."""

    def read(mask, files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(mask), raising=False)
        return read_topology(tmp_path)

    return read


def cpu_files(name, contents):
    return {f"sys/devices/system/cpu/cpu{cpu}/{name}": text for cpu, text in enumerate(contents)}


def sibling_files(siblings):
    return cpu_files("topology/thread_siblings_list", siblings)


@pytest.mark.parametrize(
    ("siblings", "mask", "expected"),
    [
        (["0,2", "1,3"] * 2, range(4), [(0, 2), (1, 3)]),
        (["0-1", "0-1", "2-3", "2-3"], range(4), [(0, 1), (2, 3)]),
        (["0-1", "0-1", "2", "3"], range(4), [(0, 1), (2,), (3,)]),
        (["0,4", "1,5", "2,6", "3,7"] * 2, [2, 3, 6, 7], [(2, 6), (3, 7)]),
        (["0,3", "1,4", "2,5"] * 2, [2, 3, 5], [(3,), (2, 5)]),
    ],
    ids=["interleaved", "adjacent", "hybrid", "a cpuset", "a cpuset that splits a core"],
)
def test_siblings_are_one_core(read_tree, siblings, mask, expected):
    topology = read_tree(mask, sibling_files(siblings))
    assert [core.cpus for core in topology.cores] == expected
    helper_cpus = tuple(cpus[0] for cpus in expected[1:])
    assert place_all(topology, 1) == [RankPlacement(len(expected), helper_cpus)]


def test_cores_are_ordered_by_node_and_then_by_l3_cache(read_tree):
    files = sibling_files("01234567")
    files |= cpu_files("cache/index3/shared_cpu_list", ["0,4", "1,5", "2,6", "3,7"] * 2)
    nodes = {
        "online": "0-2",
        "has_memory": "0-2",
        "node0/cpulist": "0,2,4,6",
        "node1/cpulist": "1,3,5,7",
        "node2/cpulist": "",
    }
    files |= {f"sys/devices/system/node/{name}": text for name, text in nodes.items()}
    first, second = place_all(read_tree(range(8), files), 2)
    assert first == RankPlacement(4, (4, 2, 6), NumaNode(0, (0, 2, 4, 6), 1), num_nodes=2)
    assert second == RankPlacement(4, (5, 3, 7), NumaNode(1, (1, 3, 5, 7), 1), num_nodes=2)

    restricted = read_tree(range(8), {"proc/self/status": "Name:\tx\nMems_allowed_list:\t0,2"})
    assert restricted.memory_nodes == {0, 2}


@pytest.mark.parametrize("siblings", [[], ["0"]], ids=["no sysfs", "a part of it"])
def test_without_sysfs_only_the_cores_are_counted(read_tree, monkeypatch, siblings):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 4)
    quota = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}
    assert read_tree(range(8), sibling_files(siblings) | quota) == Topology(4, quota=2.5)
    assert read_tree(range(2), {}).num_cores == 2


def test_a_node_s_cached_files_count_as_available(read_tree, tmp_path):
    sizes = {"MemTotal": 900, "MemFree": 1, "Active(file)": 20, "Inactive(file)": 300, "Shmem": 50}
    meminfo = "\n".join(f"Node 1 {name}:   {size} kB" for name, size in sizes.items())
    read_tree([0], {"sys/devices/system/node/node1/meminfo": meminfo})
    assert available_node_memory(1, tmp_path) == 321 * 1024
    assert available_node_memory(0, tmp_path) is None


# Applying a placement.


@pytest.mark.parametrize(("node_bytes", "expected"), [(8000, 500), (400, 100), (None, 500)])
def test_the_default_cache_fits_the_node(monkeypatch, node_bytes, expected):
    monkeypatch.setattr(devices, "available_memory", lambda: 8000)
    monkeypatch.setattr(memory, "available_node_memory", {1: node_bytes}.get)
    settings = Settings(tensor_parallel_size=4)
    budget = memory.measure_cache_budget(settings, torch.device("cpu"), None, NumaNode(1, (), 2))
    assert (budget.free_bytes, budget.default_bytes) == (2000, expected)


def test_a_worker_is_confined_before_it_loads_its_weights(monkeypatch):
    calls = Mock()
    monkeypatch.setattr(placement, "read_topology", lambda: replace(host(2, 2), has_own_cpus=True))
    monkeypatch.setattr(torch, "set_num_threads", Mock())
    monkeypatch.setattr(service, "UsageMeter", Mock())
    monkeypatch.setattr(service, "confine_process", calls.confine)
    monkeypatch.setattr(service, "ModelRunner", calls.load)
    remote = {"plan_address": "scheduler:50053", "node_rank": 0}
    service.Worker(Settings(device="cpu", tensor_parallel_size=2, rank=1, **remote), Mock())
    confine, load = calls.mock_calls
    assert confine.args == (NumaNode(1, (2, 3), 1),)
    assert load.args[-1].helper_cpus == (3,)


CONFINE = """
import os, threading
from nanoserve.worker.device.placement import NumaNode, confine_process
cpu = max(os.sched_getaffinity(0))
threading.Thread(target=threading.Event().wait, daemon=True).start()
confine_process(NumaNode(0, (cpu,), 1))
threading.Thread(target=threading.Event().wait, daemon=True).start()
masks = [os.sched_getaffinity(int(task)) for task in os.listdir("/proc/self/task")]
assert len(masks) >= 3 and all(mask == {cpu} for mask in masks), masks
"""


@needs_linux
def test_confining_moves_earlier_and_later_threads():
    subprocess.run([sys.executable, "-P", "-c", CONFINE], check=True)


def thread_masks():
    threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
    return {thread: os.sched_getaffinity(thread) for thread in threads}


@needs_linux
def test_a_model_and_its_draft_model_pin_one_pool_and_no_other_thread(tiny_model, monkeypatch):
    chosen = place_rank(read_topology(), 0, 1, None)
    expected = chosen.helper_cpus
    if not expected:
        pytest.skip("threads cannot be pinned on this host")
    monkeypatch.setattr(loaded_model, "choose_placement", lambda *_: chosen)
    own_mask = os.sched_getaffinity(0)
    before = thread_masks()
    with LLM(tiny_model, speculative_model=tiny_model, device="cpu"):
        after = thread_masks()
    assert all(after.get(thread, mask) == mask for thread, mask in before.items())
    new_masks = [mask for thread, mask in after.items() if thread not in before]
    pinned = [sorted(mask) for mask in new_masks if mask != own_mask]
    assert sorted(pinned) == [[cpu] for cpu in sorted(expected)]
