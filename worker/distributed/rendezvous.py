"""How the ranks find each other at the start of an epoch."""

import os
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from nanoserve.common.cluster.addresses import join_address, split_address
from nanoserve.common.cluster.listeners import open_listener
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory

_SHARED_MEMORY = Path("/dev/shm")
# torch's own timeouts must never fire, because they count the time for which the ranks are paused.
# The heartbeat's deadline is what catches a stuck step.
GROUP_TIMEOUT = timedelta(days=1)


def open_store(host: str) -> tuple[dist.Store, str]:
    """Opens the key-value store through which the ranks meet. Also returns its address."""
    # Left to itself the store would listen on every interface.
    listener = open_listener(join_address(host, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=GROUP_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, join_address(host, port)


def reach_store(address: str, seconds: float) -> dist.Store:
    # TCPStore would retry until its timeout. But the store was listening before its address was
    # given out, so a refused connection is final.
    try:
        socket.create_connection(split_address(address), seconds).close()
    except OSError as error:
        cause = f"{first_line(error)}; ranks' hosts must reach each other on every TCP port"
        raise RuntimeError(f"cannot reach rank 0: {cause}") from error
    store = dist.TCPStore(*split_address(address), timeout=timedelta(seconds=seconds))
    store.set_timeout(GROUP_TIMEOUT)
    return store


class Rendezvous:
    """The ranks' agreement at the start of an epoch, through keys in the store."""

    def __init__(self, store: dist.Store, epoch: int, pause: Callable[[], object]) -> None:
        """`pause` is called during every wait, and must raise if a rank will never come."""
        self._store = dist.PrefixStore(f"{epoch:x}", store)
        self._epoch = epoch
        self._pause = pause

    def all_gather(self, topic: str, rank: int, ranks: range, value: str = "") -> list[str]:
        """Publishes this rank's value, and waits for those of all `ranks`."""
        self._store.set(f"{topic} {rank}", value)
        keys = [f"{topic} {each}" for each in ranks]
        while not self._store.check(keys):
            self._pause()
        return [self._store.get(key).decode() for key in keys]

    def share_memory(self, rank: int, ranks: range) -> AllReduceMemory | None:
        """Maps one file into all of `ranks`. Returns None unless every one of them can open it."""
        tp_rank = rank - ranks.start
        memory = None
        # Every rank knows the name from the start, so any that survives can remove the file.
        path = _SHARED_MEMORY / f"nanoserve-{self._epoch:x}-{ranks.start}"
        try:
            # The first rank creates the file, and the others then open it.
            if tp_rank == 0:
                with suppress(OSError):
                    memory = AllReduceMemory(path, 0, len(ranks))
            self.all_gather("has created", rank, ranks)
            if tp_rank > 0:
                with suppress(OSError):
                    memory = AllReduceMemory(path, tp_rank, len(ranks))
            if not all(self.all_gather("has opened", rank, ranks, "yes" if memory else "")):
                return None
            shared, memory = memory, None  # the caller closes it from here on
            return shared
        finally:
            # The mappings outlive the name, and so no crash can leave the file behind.
            with suppress(OSError):
                path.unlink()
            if memory:
                memory.close()

    def start_process_group(
        self, host: str, rank: int, world_size: int, own_gpu: torch.device | None
    ) -> None:
        # init_process_group cannot be interrupted, so first wait here until every rank has come.
        self.all_gather("here", rank, range(world_size))
        # The backends must listen on the interface that has `host`, and not on one that they guess.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == host for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        # Otherwise torch's watchdog answers a lost rank by crashing this process.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
        try:
            dist.init_process_group(
                "gloo" if own_gpu is None else "nccl",
                store=self._store,
                rank=rank,
                world_size=world_size,
                timeout=GROUP_TIMEOUT,
                device_id=own_gpu,
            )
        except RuntimeError as error:
            # torch numbers its groups, and has counted the failed one. This rank's next group
            # would not match the others', so the error is one that ends the process.
            message = f"the ranks could not connect: {first_line(error)}"
            raise NanoserveError(Reason.UNAVAILABLE, message) from error
