"""The ranks that share a model, and what they exchange within a step.

Workers are numbered stage by stage. `rank` and `size` are about the ranks of this one's stage.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from nanoserve.common.errors import first_line
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.cpu.shared_board import SharedBoard
from nanoserve.kernels.interface import RankLostError
from nanoserve.worker.distributed.rendezvous import (
    GROUP_TIMEOUT,
    Rendezvous,
    open_store,
    reach_store,
)


def split(total: int, parts: int, index: int) -> range:
    """The `index`th of `parts` runs that cover `total` and differ in length by one at most."""
    return range(-(-total * index // parts), -(-total * (index + 1) // parts))


@dataclass(frozen=True)
class Collectives:
    """How the ranks exchange tensors."""

    own_gpu: torch.device | None  # NCCL needs one for each rank; else gloo
    # These add in rank order, whatever the batch, and on one host through shared memory.
    cpu_kernels: CpuKernels | None
    rendezvous_seconds: float  # how long to wait for ranks that were told to start together


@contextmanager
def _exchanging() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing narrower
        raise RankLostError(first_line(error)) from error


class RankGroup:
    """Until it is connected, as with one rank, exchanges allocate what they would and return."""

    def __init__(self, rank: int = 0, tp_size: int = 1, num_stages: int = 1) -> None:
        self.rank = rank
        self.tp_size = tp_size
        self.num_stages = num_stages
        self.stage, self.tp_rank = divmod(rank, tp_size)
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == num_stages - 1
        self.is_sampler = self.is_last_stage and self.tp_rank == 0
        self._peers = range(self.stage * tp_size, (self.stage + 1) * tp_size)  # this stage's ranks
        self._store: dist.Store | None = None
        self._collectives: Collectives | None = None  # while it is connected
        self._stage_group: dist.ProcessGroup | None = None  # None is all the workers
        # Each has this rank and its counterpart in the stage before, or in the stage after.
        self._upstream: dist.ProcessGroup | None = None
        self._downstream: dist.ProcessGroup | None = None
        self._board: SharedBoard | None = None
        self._sends: deque[tuple[dist.Work | None, Tensor]] = deque()

    @property
    def can_capture_all_reduce(self) -> bool:
        return self.tp_size == 1 or bool(
            self._board or (self._collectives and self._collectives.own_gpu)
        )

    def shard_range(self, total: int) -> range:
        return split(total, self.tp_size, self.tp_rank)

    def open_rendezvous(self, host: str) -> str:
        """On the first worker of several, opens the place where they meet; returns its address."""
        if self.tp_size * self.num_stages == 1 or self.rank != 0:
            return ""
        self._store, address = open_store(host)
        return address

    @_exchanging()
    def connect(
        self,
        host: str,
        rendezvous: str,
        epoch: int,
        collectives: Collectives,
        pause: Callable[[], object],
    ) -> None:
        """`pause` is called while a rank is missing, and raises if it will never come."""
        if (count := self.tp_size * self.num_stages) == 1:
            return
        store = self._store or reach_store(rendezvous, collectives.rendezvous_seconds)
        meeting = Rendezvous(store, epoch, pause)
        if collectives.cpu_kernels and self.tp_size > 1:
            self._board = meeting.share_board(self.rank, self._peers)
        meeting.start_process_group(host, self.rank, count, collectives.own_gpu)
        if 1 < self.tp_size < count:
            self._stage_group, _ = dist.new_subgroups(self.tp_size, timeout=GROUP_TIMEOUT)
        self._link_stages()
        self._collectives = collectives

    def disconnect(self) -> None:
        """Does not wait for the other ranks. No CUDA graph may still hold a collective."""
        if self._board:
            self._board.close()
        if dist.is_initialized():
            if dist.get_backend() == "nccl":
                # Destroying would wait for the collectives in flight, whose peer may be dead.
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()
        # Dropping gloo's groups closes their sockets, which frees any rank that waits for this one.
        self._sends.clear()
        self._stage_group = self._upstream = self._downstream = None
        self._store = self._collectives = self._board = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self.tp_size == 1 or not self._collectives:
            return x
        if not (kernels := self._collectives.cpu_kernels):
            with _exchanging():
                dist.all_reduce(x, group=self._stage_group)
            return x
        if self._board:
            return kernels.sum_over_ranks(x, self._board)
        parts = [x if peer == self.rank else torch.empty_like(x) for peer in self._peers]
        others = [peer for peer in self._peers if peer != self.rank]
        with _exchanging():
            transfers = [dist.irecv(parts[peer - self._peers.start], peer) for peer in others]
            transfers += [dist.isend(x, peer) for peer in others]
            for transfer in filter(None, transfers):
                transfer.wait()
        for part in parts[1:]:
            parts[0] += part
        return parts[0]

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """On rank 0, every rank's share of `total` columns, side by side."""
        if self.tp_size == 1:
            return x
        widths = [len(split(total, self.tp_size, rank)) for rank in range(self.tp_size)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.zeros_like(padded) for _ in widths] if self.tp_rank == 0 else None
        if self._collectives:
            with _exchanging():
                dist.gather(padded, parts, self._peers.start, self._stage_group)
        if parts is None:
            return None
        return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Copies rank 0's `x` into the others'."""
        if self._collectives and self.tp_size > 1:
            with _exchanging():
                dist.broadcast(x, self._peers.start, self._stage_group)

    def any_rank(self, flag: bool, device: torch.device) -> bool:
        """In any stage. It empties a pipeline, so it is for rare events."""
        count = torch.tensor([float(flag)], device=device)
        if self._collectives:
            with _exchanging():
                dist.all_reduce(count)
        return bool(count.item())

    def receive_from_previous_stage(self, x: Tensor) -> None:
        """Fills `x` with what this rank of the stage before passed on."""
        if self._collectives and not self.is_first_stage:
            with _exchanging():
                dist.recv(landing := self._carried(x), self.rank - self.tp_size, self._upstream)
            if landing is not x:
                x.copy_(landing)

    def send_to_next_stage(self, x: Tensor) -> None:
        """Returns at once, so that the next step runs while this one travels."""
        if self._collectives and not self.is_last_stage:
            copy = self._carried(x).clone()
            with _exchanging():
                send = dist.isend(copy, self.rank + self.tp_size, self._downstream)
                self._sends.append((send, copy))
                # Two for each step in flight, so the oldest has long arrived.
                if len(self._sends) > 2 * (self.num_stages + 1) and (w := self._sends.popleft()[0]):
                    w.wait()

    def _link_stages(self) -> None:
        """Gives each link between stages a process group. Every worker takes part in making each.

        A group that is bound to a device runs all its sends and receives on one NCCL stream, so a
        stage could not receive its next step until the stage after it had taken the last one.
        """
        for sender in range(self.tp_size * (self.num_stages - 1)):
            receiver = sender + self.tp_size
            link = dist.new_group([sender, receiver], timeout=GROUP_TIMEOUT)
            if self.rank == sender:
                self._downstream = link
            if self.rank == receiver:
                self._upstream = link

    def _carried(self, x: Tensor) -> Tensor:
        """gloo sends nothing from a GPU."""
        return x if self._collectives and self._collectives.own_gpu else x.cpu()
