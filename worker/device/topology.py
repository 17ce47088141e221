"""Reads which cores and NUMA nodes this process may use, from Linux's sysfs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from nanoserve.worker.device.host import cpu_quota, read_words

_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
# The lines of a node's meminfo that count as available. The kernel can drop all but the first.
_AVAILABLE_MEMORY = "MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"


class PhysicalCore(NamedTuple):
    """A core on which this process may run."""

    cpus: tuple[int, ...]  # its logical CPUs (SMT siblings) that are in the affinity mask
    node: int


@dataclass(frozen=True)
class Topology:
    """The part of a host that this process may use."""

    num_cores: int
    # Cores of one node are adjacent, and so are those of one L3 cache. Empty without sysfs.
    cores: tuple[PhysicalCore, ...] = ()
    memory_nodes: frozenset[int] = frozenset()  # the nodes whose memory the process may use
    quota: float | None = None  # the cgroup's limit on CPU time, in cores
    # Whether the affinity mask leaves out some of the host's CPUs, as a cpuset or taskset does.
    has_own_cpus: bool = False

    def cores_by_node(self) -> dict[int, list[PhysicalCore]]:
        """Leaves out nodes that have no CPU in the affinity mask."""
        nodes: dict[int, list[PhysicalCore]] = {}
        for core in self.cores:
            nodes.setdefault(core.node, []).append(core)
        return nodes


def read_topology(root: Path = Path("/")) -> Topology:
    quota = cpu_quota(root)
    if hasattr(os, "sched_getaffinity"):
        mask = os.sched_getaffinity(0)
        if cores := _read_cores(root, mask):
            has_own_cpus = mask < _read_list(root / _CPUS, "online")
            return Topology(len(cores), cores, _read_memory_nodes(root), quota, has_own_cpus)
        num_cpus = len(mask)
    else:
        num_cpus = os.cpu_count() or 1
    num_cores = min(num_cpus, psutil.cpu_count(logical=False) or num_cpus)
    return Topology(num_cores, quota=quota)


def available_node_memory(node: int, root: Path = Path("/")) -> int | None:
    """Returns the bytes of a node that are free or reclaimable, or None if they are unknown."""
    words = read_words(root / _NODES / f"node{node}", "meminfo")
    # A line is "Node 0 MemFree: 1234 kB".
    kibibytes = [int(words[words.index(name) + 1]) for name in _AVAILABLE_MEMORY if name in words]
    return 1024 * sum(kibibytes) if kibibytes else None


def _read_cores(root: Path, mask: set[int]) -> tuple[PhysicalCore, ...]:
    """Returns no cores unless sysfs describes every CPU of the mask."""
    node_of_cpu = {
        cpu: node
        for node in _read_list(root / _NODES, "online")
        for cpu in _read_list(root / _NODES / f"node{node}", "cpulist")
    }
    # The key is a core's node, the first CPU of its L3 cache, and its own first CPU.
    cpus_of_core: dict[tuple[int, int, int], list[int]] = {}
    for cpu in sorted(mask):
        folder = root / _CPUS / f"cpu{cpu}"
        siblings = _read_list(folder, "topology/thread_siblings_list")
        if cpu not in siblings:
            return ()
        l3_cpus = _read_list(folder, "cache/index3/shared_cpu_list")
        node = node_of_cpu.get(cpu, 0)  # A kernel without NUMA support lists no nodes.
        key = node, min(l3_cpus, default=0), min(siblings)
        cpus_of_core.setdefault(key, []).append(cpu)
    return tuple(
        PhysicalCore(tuple(cpus), node) for (node, _, _), cpus in sorted(cpus_of_core.items())
    )


def _read_memory_nodes(root: Path) -> frozenset[int]:
    nodes = _read_list(root / _NODES, "has_memory")
    # A cpuset can restrict the memory nodes apart from the CPUs.
    status = read_words(root, "proc/self/status")
    if "Mems_allowed_list:" in status:
        nodes &= _parse_list(status[status.index("Mems_allowed_list:") + 1])
    return frozenset(nodes)


def _read_list(folder: Path, filename: str) -> set[int]:
    return _parse_list(",".join(read_words(folder, filename)))


def _parse_list(text: str) -> set[int]:
    """Parses the kernel's form for a set of CPUs or nodes, such as "0-3,8"."""
    numbers: set[int] = set()
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        numbers.update(range(int(first), int(last or first) + 1))
    return numbers
