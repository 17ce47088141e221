"""Decides how many threads a rank has, and on which cores and NUMA node they run.

A process cannot see what else runs on its host, so it never pins itself to only some of its
cores: a second server would choose the same ones. Threads are pinned only if the host's ranks fill
every core that they may use, and ranks are confined to nodes only if they fill every node.

A pinned thread cannot leave a core that another process wants. On two cores that the router and the
scheduler shared, that cost 4 to 9%. So pinning also needs cores that were set aside for workers.
"""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

import psutil

from nanoserve.common.cluster.addresses import as_ip_address, is_unix, split_address
from nanoserve.common.config.settings import Settings
from nanoserve.worker.device.topology import PhysicalCore, Topology, read_topology

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NumaNode:
    """The node to which a rank is confined. Its memory holds the rank's weights and KV cache."""

    index: int
    cpus: tuple[int, ...]  # all its logical CPUs that the rank may use
    num_ranks: int  # the ranks that share its cores and memory


@dataclass(frozen=True)
class RankPlacement:
    """Where one rank runs on its host."""

    num_threads: int
    # A CPU for each thread of the C++ kernels but the caller's. Empty if they are not pinned.
    helper_cpus: tuple[int, ...] = ()
    node: NumaNode | None = None  # None if the rank may run on any CPU of the affinity mask
    num_nodes: int = 1  # the nodes that the host's ranks may run on


def place_rank(
    topology: Topology, local_rank: int | None, num_local_ranks: int, num_threads: int | None
) -> RankPlacement:
    """Gives a rank its share of the host, by default with one thread on each physical core.

    `local_rank` is None if it is not certain which ranks run on this host.
    """
    # A second thread on a core gains nothing, as the two share its multipliers and memory path.
    usable_cores = min(topology.num_cores, topology.quota or math.inf)
    even_share = max(math.ceil(usable_cores) // num_local_ranks, 1)
    nodes = topology.cores_by_node()
    num_nodes = max(len(nodes), 1)
    if local_rank is None or not topology.cores:
        return RankPlacement(num_threads or even_share, num_nodes=num_nodes)

    node = None
    if ranks_of_node := _count_ranks_of_nodes(topology, num_local_ranks, num_threads):
        shares = [share for index in nodes for share in _split(nodes[index], ranks_of_node[index])]
        index = shares[local_rank][0].node
        cpus = sorted(cpu for core in nodes[index] for cpu in core.cpus)
        node = NumaNode(index, tuple(cpus), ranks_of_node[index])
    else:
        shares = _split(topology.cores, num_local_ranks)
    own_cores = shares[local_rank]

    if usable_cores < topology.num_cores or not all(shares):
        default_threads = max(min(even_share, len(own_cores)), 1)
        return RankPlacement(num_threads or default_threads, (), node, num_nodes)
    if num_threads and any(len(share) != num_threads for share in shares):
        return RankPlacement(num_threads, (), node, num_nodes)
    # The first core is left for the calling thread. That one is not pinned, because it may be the
    # user's, and because every thread that it starts would inherit its one CPU.
    helper_cpus = tuple(core.cpus[0] for core in own_cores[1:])
    return RankPlacement(len(own_cores), helper_cpus, node, num_nodes)


def choose_placement(settings: Settings, is_on_cpu: bool) -> RankPlacement:
    """Places this process's rank. Call it before `confine_process`, which narrows the mask."""
    local_rank = certain_local_rank(settings) if is_on_cpu else None
    topology = read_topology()
    placement = place_rank(topology, local_rank, settings.num_local_ranks, settings.num_threads)
    # A scheduler on this host usually has the workers' mask, and so do a router and `LLM`'s caller.
    has_cores_to_itself = topology.has_own_cpus and not _is_on_this_host(settings.plan_address)
    return placement if has_cores_to_itself else replace(placement, helper_cpus=())


def certain_local_rank(settings: Settings) -> int | None:
    """Returns the rank's index on its host, if the host is sure to have a rank of every index."""
    num_local_ranks = settings.num_local_ranks
    local_rank = settings.rank % num_local_ranks
    first_rank = settings.rank - local_rank
    # The remaining indices are then unused, or other replicas count from 0 as this one does.
    if first_rank + num_local_ranks > settings.num_ranks:
        return None
    # A rank that was started alone and has a remote scheduler may have its peers anywhere.
    are_together = settings.node_rank is not None or _is_on_this_host(settings.plan_address)
    return local_rank if are_together or num_local_ranks == 1 else None


def confine_process(node: NumaNode) -> None:
    """Moves all the threads of this process to a node. Later threads inherit that.

    Linux takes a page from the node of the thread that first writes it, and from another node if
    that one is full. Binding the memory instead would have the process killed then.
    """
    try:
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # The thread has ended meanwhile.
                os.sched_setaffinity(thread.id, node.cpus)
    except OSError as error:
        log.warning("cannot keep this rank on NUMA node %d: %s", node.index, error.strerror)


def log_placement(settings: Settings, placement: RankPlacement, has_helpers: bool) -> None:
    """`has_helpers` says whether the C++ kernels run the model. torch's threads are not pinned."""
    threads = "1 thread" if placement.num_threads == 1 else f"{placement.num_threads} threads"
    where = f" on NUMA node {placement.node.index}" if placement.node else ""
    pinning = "not pinned"
    if has_helpers and placement.helper_cpus:
        pinning = f"with helpers pinned to CPUs {','.join(map(str, placement.helper_cpus))}"
    log.info("rank %d runs %s%s, %s", settings.rank, threads, where, pinning)
    if settings.num_ranks == 1 and placement.num_nodes > 1:
        log.info(
            "one rank spans %d NUMA nodes; set tensor_parallel_size to %d, "
            "so that each node reads its weights from its own memory",
            placement.num_nodes,
            placement.num_nodes,
        )


def _is_on_this_host(address: str) -> bool:
    """Does not resolve a name, because the scheduler's may have no address until it starts."""
    if is_unix(address):
        return True
    host, _ = split_address(address)
    ip = as_ip_address(host)
    return ip.is_loopback if ip else host == "localhost"


def _count_ranks_of_nodes(
    topology: Topology, num_ranks: int, num_threads: int | None
) -> dict[int, int] | None:
    """Returns how many ranks each node gets, or None if ranks should not be confined to nodes."""
    nodes = topology.cores_by_node()
    if not 1 < len(nodes) <= num_ranks or not topology.memory_nodes.issuperset(nodes):
        return None
    counts = dict.fromkeys(nodes, 1)
    for _ in range(num_ranks - len(nodes)):
        roomiest = max(nodes, key=lambda index: len(nodes[index]) / (counts[index] + 1))
        counts[roomiest] += 1

    for index, cores in nodes.items():
        # The slowest rank sets the pace, so local memory cannot make up for half the cores.
        cores_per_rank = len(cores) // counts[index]
        is_starved = 2 * cores_per_rank * num_ranks <= topology.num_cores
        num_cpus = sum(len(core.cpus) for core in cores)
        is_oversubscribed = (num_threads or 1) * counts[index] > num_cpus
        if is_starved or is_oversubscribed:
            return None
    return counts


def _split(cores: Sequence[PhysicalCore], num_shares: int) -> list[Sequence[PhysicalCore]]:
    """Cuts the cores into consecutive shares, whose lengths differ by one at most."""
    bounds = [len(cores) * share // num_shares for share in range(num_shares + 1)]
    return [cores[start:end] for start, end in pairwise(bounds)]
