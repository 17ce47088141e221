"""How the ranks find each other at the start of an epoch."""

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from nanoserve.common.cluster.network import join_address, open_listener, split_address
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.kernels.cpu.shared_board import SharedBoard

_SHARED_MEMORY = Path("/dev/shm")
# It must outlast any step; the service's progress deadline watches those.
GROUP_TIMEOUT = timedelta(days=1)


def open_store(host: str) -> tuple[dist.Store, str]:
    """The place where the ranks meet, and its address."""
    # Left to itself the store would listen on every interface.
    listener = open_listener(join_address(host, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, join_address(host, port)


def reach_store(address: str, seconds: float) -> dist.Store:
    try:  # the store would keep trying, but it was listening before its address was given out
        socket.create_connection(split_address(address), seconds).close()
    except OSError as error:
        cause = f"{first_line(error)}; ranks' hosts must reach each other on every TCP port"
        raise RuntimeError(f"cannot reach rank 0: {cause}") from error
    return dist.TCPStore(*split_address(address), timeout=timedelta(seconds=seconds))


class Rendezvous:
    """Every wait here notices a lost rank: `pause` raises if one will never come."""

    def __init__(self, store: dist.Store, epoch: int, pause: Callable[[], object]) -> None:
        self._store, self._pause = dist.PrefixStore(f"{epoch:x}", store), pause

    def poll(self, topic: str, rank: int, ranks: range, answer: str = "") -> list[str]:
        """Gives this rank's answer, and returns those of all."""
        self._store.set(f"{topic} {rank}", answer)
        keys = [f"{topic} {each}" for each in ranks]
        while not self._store.check(keys):
            self._pause()
        return [self._store.get(key).decode() for key in keys]

    def share_board(self, rank: int, ranks: range) -> SharedBoard | None:
        """None unless all of `ranks` see one shared memory."""
        board, place = None, rank - ranks.start
        path = _SHARED_MEMORY / f"nanoserve-{secrets.token_hex(16)}"
        try:
            if place == 0:
                with suppress(OSError):
                    board = SharedBoard(path, 0, len(ranks))
            name = self.poll("board", rank, ranks, path.name)[0]
            if place:
                with suppress(OSError):
                    board = SharedBoard(_SHARED_MEMORY / Path(name).name, place, len(ranks))
            if all(self.poll("has board", rank, ranks, "yes" if board else "")):
                shared, board = board, None
                return shared
            return None
        finally:
            with suppress(OSError):
                path.unlink()
            if board:
                board.close()

    def start_process_group(
        self, host: str, rank: int, size: int, own_gpu: torch.device | None
    ) -> None:
        self.poll("here", rank, range(size))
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
                world_size=size,
                timeout=GROUP_TIMEOUT,
                device_id=own_gpu,
            )
        except RuntimeError as error:
            # torch has counted the failed group, and would name the next unlike the other ranks.
            message = f"the ranks could not connect: {first_line(error)}"
            raise NanoserveError(Reason.UNAVAILABLE, message) from error
