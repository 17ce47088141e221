"""The ranks that run one model together, and their collectives.

A rank is a worker process. Ranks are numbered stage by stage, and `tp_rank` is a rank's place
among the `tp_size` tensor-parallel ranks of its own pipeline stage.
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
from nanoserve.kernels.cpu.all_reduce_memory import AllReduceMemory
from nanoserve.kernels.cpu.backend import CpuKernels
from nanoserve.kernels.interface import RankLostError
from nanoserve.worker.distributed.rendezvous import (
    GROUP_TIMEOUT,
    Rendezvous,
    open_store,
    reach_store,
)
from nanoserve.worker.distributed.shards import split


@dataclass(frozen=True)
class Collectives:
    """How a rank runs its collectives."""

    # A GPU that no other rank uses, which NCCL needs. Without one, the backend is gloo.
    own_gpu: torch.device | None
    # With these kernels, an all-reduce adds in rank order, so the batch cannot change its result.
    # On one host it goes through shared memory.
    cpu_kernels: CpuKernels | None
    # How long to wait for ranks that were told to start at the same moment.
    rendezvous_seconds: float


class RankGroup:
    """One rank's place among the others, and its communication with them.

    With one rank, or before `connect`, a collective communicates nothing. It still allocates what
    it would, so that a step can be run alone to measure its memory.
    """

    def __init__(self, rank: int = 0, tp_size: int = 1, num_stages: int = 1) -> None:
        self.rank = rank
        self.tp_size = tp_size
        self.num_stages = num_stages
        self.world_size = tp_size * num_stages
        self.stage, self.tp_rank = divmod(rank, tp_size)
        self.is_first_stage = self.stage == 0
        self.is_last_stage = self.stage == num_stages - 1
        self.is_sampler = self.is_last_stage and self.tp_rank == 0
        self._tp_ranks = range(self.stage * tp_size, (self.stage + 1) * tp_size)

        # The rest is set while the group is connected.
        self._collectives: Collectives | None = None
        self._store: dist.Store | None = None
        self._tp_group: dist.ProcessGroup | None = None  # None means all the ranks
        # Each of these holds this rank and its counterpart in a neighbouring stage.
        self._previous_stage_link: dist.ProcessGroup | None = None
        self._next_stage_link: dist.ProcessGroup | None = None
        self._shared_memory: AllReduceMemory | None = None
        # Sends that may be unfinished, each with the tensor that must live as long.
        self._sends: deque[tuple[dist.Work | None, Tensor]] = deque()

    @property
    def can_capture_all_reduce(self) -> bool:
        """Whether an all-reduce can be part of a replayed step. gloo's cannot."""
        return self.tp_size == 1 or self._shared_memory is not None or self._uses_nccl

    def open_rendezvous(self, host: str) -> str:
        """On rank 0 of several, opens the store where the ranks meet, and returns its address."""
        if self.world_size == 1 or self.rank != 0:
            return ""
        self._store, address = open_store(host)
        return address

    def connect(
        self,
        host: str,
        rendezvous_address: str,
        epoch: int,
        collectives: Collectives,
        pause: Callable[[], object],
    ) -> None:
        """`pause` is called while a rank is missing, and must raise if it will never come."""
        if self.world_size == 1:
            return
        with _noticing_lost_ranks():
            store = self._store or reach_store(rendezvous_address, collectives.rendezvous_seconds)
            rendezvous = Rendezvous(store, epoch, pause)
            if collectives.cpu_kernels and self.tp_size > 1:
                self._shared_memory = rendezvous.share_memory(self.rank, self._tp_ranks)
            rendezvous.start_process_group(host, self.rank, self.world_size, collectives.own_gpu)
            if self.tp_size > 1 and self.num_stages > 1:
                self._tp_group, _ = dist.new_subgroups(self.tp_size, timeout=GROUP_TIMEOUT)
            self._link_stages()
        self._collectives = collectives

    def disconnect(self) -> None:
        """Leaves without waiting for the other ranks. No CUDA graph may still hold a collective."""
        if self._shared_memory:
            self._shared_memory.close()
        if dist.is_initialized():
            if dist.get_backend() == "nccl":
                # Destroying would wait for the collectives in flight, whose peer may be dead.
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()
        # Dropping gloo's groups closes their sockets, which frees any rank that waits for this one.
        self._sends.clear()
        self._tp_group = self._previous_stage_link = self._next_stage_link = None
        self._store = self._collectives = self._shared_memory = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum over this stage's ranks. It may overwrite `x`."""
        if self.tp_size == 1 or not self._collectives:
            return x
        cpu_kernels = self._collectives.cpu_kernels
        if cpu_kernels and self._shared_memory:
            return cpu_kernels.all_reduce(x, self._shared_memory)
        with _noticing_lost_ranks():
            if cpu_kernels:
                return self._sum_in_rank_order(x)
            dist.all_reduce(x, group=self._tp_group)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor | None:
        """Joins the ranks' shards of `total` columns on tp_rank 0. The others get None."""
        if self.tp_size == 1:
            return x
        # A gather needs tensors of one shape, and shards may differ by a column.
        widths = [len(split(total, self.tp_size, tp_rank)) for tp_rank in range(self.tp_size)]
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        gathered = [torch.zeros_like(padded) for _ in widths] if self.tp_rank == 0 else None
        if self._collectives:
            with _noticing_lost_ranks():
                dist.gather(padded, gathered, self._tp_ranks.start, self._tp_group)
        if gathered is None:
            return None
        shards = [shard[:, :width] for shard, width in zip(gathered, widths, strict=True)]
        return torch.cat(shards, dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Copies `x` from tp_rank 0 to the other ranks of this stage."""
        if self._collectives and self.tp_size > 1:
            with _noticing_lost_ranks():
                dist.broadcast(x, self._tp_ranks.start, self._tp_group)

    def any_rank(self, flag: bool, device: torch.device) -> bool:
        """Whether any rank of any stage passed True. It drains a pipeline, so use it rarely."""
        count = torch.tensor([float(flag)], device=device)
        if self._collectives:
            with _noticing_lost_ranks():
                dist.all_reduce(count)
        return bool(count.item())

    def receive_from_previous_stage(self, x: Tensor) -> None:
        """Fills `x` with what this rank's counterpart there sent."""
        if not self._collectives or self.is_first_stage:
            return
        with _noticing_lost_ranks():
            buffer = self._on_backend_device(x)
            dist.recv(buffer, self.rank - self.tp_size, self._previous_stage_link)
        if buffer is not x:
            x.copy_(buffer)

    def send_to_next_stage(self, x: Tensor) -> None:
        """Returns at once, so that the next step runs while this one's tensor travels."""
        if not self._collectives or self.is_last_stage:
            return
        copy = self._on_backend_device(x).clone()
        with _noticing_lost_ranks():
            send = dist.isend(copy, self.rank + self.tp_size, self._next_stage_link)
            self._sends.append((send, copy))
            # Keep two sends (draft tokens and hidden states) for each step that may be in flight.
            # Older sends have finished, so this wait does not block.
            if len(self._sends) > 2 * (self.num_stages + 1):
                oldest, _ = self._sends.popleft()
                if oldest:
                    oldest.wait()

    @property
    def _uses_nccl(self) -> bool:
        return self._collectives is not None and self._collectives.own_gpu is not None

    def _sum_in_rank_order(self, x: Tensor) -> Tensor:
        """gloo's all-reduce adds in an order that depends on the tensor's size, so on the batch."""
        terms = {rank: x if rank == self.rank else torch.empty_like(x) for rank in self._tp_ranks}
        others = [rank for rank in self._tp_ranks if rank != self.rank]
        transfers = [dist.irecv(terms[rank], rank) for rank in others]
        transfers += [dist.isend(x, rank) for rank in others]
        for transfer in filter(None, transfers):
            transfer.wait()
        total, *rest = terms.values()
        for term in rest:
            total += term
        return total

    def _link_stages(self) -> None:
        """Gives each link between stages a process group. Every rank takes part in making each.

        A group that is bound to a device runs all its sends and receives on one NCCL stream. With
        one group, a stage could not receive its next step until the next stage took the last one.
        """
        for sender in range(self.world_size - self.tp_size):
            receiver = sender + self.tp_size
            link = dist.new_group([sender, receiver], timeout=GROUP_TIMEOUT)
            if self.rank == sender:
                self._next_stage_link = link
            if self.rank == receiver:
                self._previous_stage_link = link

    def _on_backend_device(self, x: Tensor) -> Tensor:
        """gloo cannot send from a GPU, or receive into one."""
        return x if self._uses_nccl else x.cpu()


@contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises nothing narrower
        raise RankLostError(first_line(error)) from error
