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
    num_graphs = 0
    is_waiting_for_the_dead = False


def hang_if(condition):
    if condition:
        threading.Event().wait()


def never_failing(collective):
    def launch(*arguments, **keywords):
        try:
            if not State.is_waiting_for_the_dead:
                collective(*arguments, **keywords)
        except RuntimeError:
            State.is_waiting_for_the_dead = True

    return launch


def install():
    init, destroy = dist.init_process_group, dist.destroy_process_group
    wait, is_ready = PendingResult.wait, PendingResult.is_ready

    def init_nccl(backend, *, device_id, **options):
        assert (backend, device_id) == ("nccl", torch.device("cpu"))
        init("gloo", **options)

    def abort():
        hang_if(State.num_graphs)
        State.is_waiting_for_the_dead = False
        destroy()

    def destroy_nccl():
        hang_if(State.is_waiting_for_the_dead)
        abort()

    def capture(kernels, step):
        State.num_graphs += dist.is_initialized()
        return step

    def wait_for_result(drawn):
        hang_if(State.is_waiting_for_the_dead)
        return wait(drawn)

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
    PendingResult.is_ready = lambda drawn: is_ready(drawn) and not State.is_waiting_for_the_dead
