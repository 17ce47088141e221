"""Makes gloo behave as NCCL's source says that NCCL does when a rank dies.

- A collective with a dead peer is launched without an error. The host hangs only when it reads a
  result, and a step that has one never becomes ready.
- Destroying a group waits for such collectives. Aborting it does not.
- Both wait until every graph that holds one of its collectives is gone.
"""

import threading

import torch
import torch.distributed as dist

from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.worker.device import devices
from nanoserve.worker.device.transfers import PendingResult


class State:
    """What NCCL would know in this process."""

    num_graphs = 0
    waits_for_dead_rank = False


def hang_if(condition):
    if condition:
        threading.Event().wait()


def never_failing(collective):
    """Wraps a gloo collective so that a dead peer leaves it pending instead of raising."""

    def launch(*arguments, **keywords):
        try:
            if not State.waits_for_dead_rank:
                collective(*arguments, **keywords)
        except RuntimeError:
            State.waits_for_dead_rank = True

    return launch


def install():
    init = dist.init_process_group
    destroy = dist.destroy_process_group
    wait = PendingResult.wait
    is_ready = PendingResult.is_ready

    def init_nccl(backend, *, device_id, **options):
        assert (backend, device_id) == ("nccl", torch.device("cpu"))
        init("gloo", **options)

    def abort():
        hang_if(State.num_graphs)
        State.waits_for_dead_rank = False
        destroy()

    def destroy_nccl():
        hang_if(State.waits_for_dead_rank)
        abort()

    def capture(kernels, step):
        if dist.is_initialized():
            State.num_graphs += 1
        return step

    def wait_for_result(pending):
        hang_if(State.waits_for_dead_rank)
        return wait(pending)

    devices.own_gpu = lambda settings, device: device
    dist.init_process_group = init_nccl
    dist.get_backend = lambda group=None: "nccl"
    torch.cuda.nccl.version = lambda: (2, 28)  # torch logs it when a collective fails
    dist.destroy_process_group = destroy_nccl
    dist.distributed_c10d._abort_process_group = abort
    for name in "all_reduce", "broadcast", "gather":
        setattr(dist, name, never_failing(getattr(dist, name)))
    TritonKernels.capture = capture
    TritonKernels.drop_captures = lambda kernels: setattr(State, "num_graphs", 0)
    PendingResult.wait = wait_for_result
    PendingResult.is_ready = lambda pending: is_ready(pending) and not State.waits_for_dead_rank
