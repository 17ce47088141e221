"""The ranks that share a model, and what they exchange within a step."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.common.network import join_address, open_listener, split_address


def split(total: int, parts: int, index: int) -> range:
    """The `index`th of `parts` runs that cover `total` and differ in length by one at most."""
    return range(-(-total * index // parts), -(-total * (index + 1) // parts))


@dataclass(frozen=True)
class Exchange:
    """How the ranks exchange tensors."""

    own_gpu: torch.device | None  # NCCL needs one for each rank; else gloo
    in_rank_order: bool  # the order of an all-reduce's additions depends on the batch's size
    meeting_seconds: float  # how long to wait for ranks that were told to start together


class RankLostError(Exception):
    """An exchange failed, which breaks the group for good."""


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing narrower
        raise RankLostError(first_line(error)) from error


def _reach_store(address: str, seconds: float) -> dist.Store:
    try:  # the store would keep trying, but it was listening before its address was given out
        socket.create_connection(split_address(address), seconds).close()
    except OSError as error:
        cause = f"{first_line(error)}; ranks' hosts must reach each other on every TCP port"
        raise RankLostError(f"cannot reach rank 0: {cause}") from error
    return dist.TCPStore(*split_address(address), timeout=timedelta(seconds=seconds))


class RankGroup:
    """Until it is connected, as with one rank, exchanges allocate what they would and return."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._store: dist.Store | None = None
        self._is_connected = False
        self._in_rank_order = False

    def share(self, total: int) -> range:
        return split(total, self.size, self.rank)

    def open_rendezvous(self, host: str) -> str:
        """On rank 0 of several, opens the place where the ranks meet, and returns its address."""
        if self.size == 1 or self.rank != 0:
            return ""
        # Left to itself the store would listen on every interface.
        listener = open_listener(join_address(host, 0))
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return join_address(host, port)

    @_exchanging()
    def connect(
        self,
        host: str,
        rendezvous: str,
        epoch: int,
        exchange: Exchange,
        pause: Callable[[], object],
    ) -> None:
        """`pause` is called while a rank is missing, and raises if it will never come."""
        if self.size == 1:
            return
        store = self._store or _reach_store(rendezvous, exchange.meeting_seconds)
        # Meeting here first notices a lost rank at once. The group's own timeout must outlast
        # any step; the service's progress deadline watches those.
        store = dist.PrefixStore(f"{epoch:x}", store)
        store.set(f"here {self.rank}", "")
        while not store.check([f"here {rank}" for rank in range(self.size)]):
            pause()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == host for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        try:
            dist.init_process_group(
                "gloo" if exchange.own_gpu is None else "nccl",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=timedelta(days=1),
                device_id=exchange.own_gpu,
            )
        except RuntimeError as error:
            # torch has counted the failed group, and would name the next unlike the other ranks.
            message = f"the ranks could not connect: {first_line(error)}"
            raise NanoserveError(Reason.UNAVAILABLE, message) from error
        self._is_connected, self._in_rank_order = True, exchange.in_rank_order

    def disconnect(self) -> None:
        """Closing the sockets also frees any rank that is waiting for this one."""
        if dist.is_initialized():
            dist.destroy_process_group()
        self._store, self._is_connected = None, False

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if not self._is_connected:
            return x
        if not self._in_rank_order:
            with _exchanging():
                dist.all_reduce(x)
            return x
        parts = [x if rank == self.rank else torch.empty_like(x) for rank in range(self.size)]
        others = [rank for rank in range(self.size) if rank != self.rank]
        with _exchanging():
            transfers = [dist.irecv(parts[rank], rank) for rank in others]
            transfers += [dist.isend(x, rank) for rank in others]
            for transfer in filter(None, transfers):
                transfer.wait()
        for part in parts[1:]:
            parts[0] += part
        return parts[0]

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """On rank 0, every rank's share of `total` columns, side by side."""
        if self.size == 1:
            return x
        widths = [len(split(total, self.size, rank)) for rank in range(self.size)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.zeros_like(padded) for _ in widths] if self.rank == 0 else None
        if self._is_connected:
            with _exchanging():
                dist.gather(padded, parts, 0)
        if parts is None:
            return None
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Copies rank 0's `x` into the others'."""
        if self._is_connected:
            with _exchanging():
                dist.broadcast(x, 0)
