"""Runs the real runner on tensors that hold no data, for a GPU that need not be there."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from nanoserve.common.config.settings import Settings
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import LogitsProcessing, StepResult
from nanoserve.scheduler_svc.scheduler import Scheduler
from nanoserve.worker.device import devices
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.model_runner import ModelRunner

_ALLOCATIONS = "empty", "new_empty", "empty_like"
_SCALAR_READS = "item", "is_nonzero", "_local_scalar_dense"
_STRIDED_BY_BLOCK = "cache", "pool"  # Kernels take every other tensor to be contiguous.


class MetaGpu(TorchDispatchMode):
    """Counts what the host asks of the meta device, and stands in for graphs and Triton's launches.

    What the host reads back is all zeros.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.kernels = []  # the names of the Triton kernels that ran, in graphs too
        self.num_graphs = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        inputs = _tensors_in((args, kwargs))
        reads_device = any(each.is_meta for each in inputs)
        argument_names = [argument.name for argument in operation._schema.arguments]
        arguments = dict(zip(argument_names, args, strict=False)) | kwargs
        if reads_device and arguments.get("device") == torch.device("cpu"):
            self.counts["downloads" if arguments.get("non_blocking") else "syncs"] += 1
            return torch.zeros(inputs[0].shape, dtype=inputs[0].dtype)
        if reads_device and name in _SCALAR_READS:
            self.counts["syncs"] += 1
            return 0

        result = operation(*args, **kwargs)
        outputs = _tensors_in(result)
        if any(each.is_meta for each in outputs):
            storage = outputs[0].untyped_storage()
            is_view = any(each.untyped_storage() is storage for each in inputs)
            reads_host = any(not each.is_meta and each.ndim for each in inputs)
            if reads_host:
                self.counts["uploads" if arguments.get("non_blocking") else "syncs"] += 1
            elif name not in _ALLOCATIONS and (operation._schema.is_mutable or not is_view):
                self.counts["launches"] += 1
        return result

    def launch(self, kernel, grid, *args, **kwargs):
        for name, argument in zip(kernel.arg_names, args, strict=False):
            if torch.is_tensor(argument):
                dense = argument[0] if name in _STRIDED_BY_BLOCK else argument
                assert (argument.is_meta, dense.is_contiguous()) == (True, True), (kernel, name)
        grid_limits = 2**31 - 1, 65535, 65535
        assert all(0 < size <= limit for size, limit in zip(grid, grid_limits, strict=False)), (
            kernel
        )
        self.counts["launches"] += 1
        self.kernels.append(kernel.fn.__name__)

    def capture(self, step):
        outer_counts = self.counts
        outer_kernels = self.kernels
        self._reset()
        result = step()
        counts = self.counts
        kernels = self.kernels
        self.counts = outer_counts
        self.kernels = outer_kernels
        assert set(counts) <= {"launches"}, "a graph cannot copy from or to the host"
        self.num_graphs += 1

        def replay():
            self.counts.update(replays=1, launches_in_graphs=counts["launches"])
            self.kernels += kernels
            return result

        return replay

    def measure(self, run):
        """Returns the counts of one call of `run`."""
        self._reset()
        run()
        return dict(self.counts)

    def _reset(self):
        self.counts = Counter()
        self.kernels = []


def _tensors_in(tree):
    return [each for each in tree_leaves(tree) if torch.is_tensor(each)]


def own_launches(gpu):
    """Returns a context in which Triton's launches go to `gpu`."""

    def launcher(kernel, grid):
        return lambda *args, **kwargs: gpu.launch(kernel, grid, *args, **kwargs)

    return patch.object(KernelInterface, "__getitem__", launcher)


@contextmanager
def dry_runner(model, chip, launches_through_triton=False, **settings):
    """Gives a runner that has warmed up, and its MetaGpu."""
    gpu = MetaGpu()
    given = {"model": str(model), "load_format": "dummy", "num_kvcache_blocks": 4096, **settings}
    with (
        nullcontext() if launches_through_triton else own_launches(gpu),
        patch.object(Chip, "of", return_value=chip),
        patch.object(TritonKernels, "capture", staticmethod(gpu.capture)),
        patch.object(devices, "select_device", return_value=torch.device("meta")),
        patch.object(devices, "free_memory", return_value=80 << 30),
        patch.object(torch.cuda, "synchronize", lambda _: gpu.counts.update(syncs=1)),
        gpu,
    ):
        runner = ModelRunner(Settings.resolve("llm", given), RankGroup())
        runner.start(runner.capabilities.num_blocks)
        yield runner, gpu


def traffic(capabilities):
    """Yields the plans of prefill, mixed and decode steps, in batches of many sizes."""
    scheduler = Scheduler(capabilities)
    arrivals_by_step = {0: 1, 2: 3, 5: 90}
    for number in range(1000):
        for index in range(arrivals_by_step.get(number, 0)):
            prompt = [number, index] * (5000 if number == 0 else 1 + index)
            submission = Submission(
                id=100 * number + index, token_ids=prompt, max_length=len(prompt) + 3 + index % 9
            )
            processing = None
            if index == 2:
                processing = LogitsProcessing(id=b"a", presence_penalty=1)
                processing.bans.allowed_token_ids.extend([1, 2])
                processing.bans.answer_sequences.add(token_ids=[1, 2, 1])
                submission.logits_processing_id = processing.id
                submission.logprobs = submission.prompt_logprobs = 1
            scheduler.add(None, submission, now=0, processing=processing)
        step = scheduler.plan()
        if step is None:
            return
        yield step.plan
        scheduler.commit(step, _result_for(step.plan))


def pooling_traffic(capabilities):
    """Yields the plans of a model that pools, with many numbers and lengths of inputs."""
    scheduler = Scheduler(capabilities)
    longest = capabilities.max_seq_len
    for count, length in (1, 1), (1, 2), (1, longest), (3, 5), (16, 16), (100, 3), (300, longest):
        for index in range(count):
            scheduler.add(None, Submission(id=index, token_ids=[index % 100] * length), now=0)
        while step := scheduler.plan():
            yield step.plan
            num_bytes = 4 * capabilities.pooled_size * sum(step.plan.should_sample)
            scheduler.commit(step, StepResult(pooled=bytes(num_bytes)))


def _result_for(plan):
    def logprobs(rows):
        return {
            "logprobs": [0] * len(rows),
            "top_token_ids": [0] * len(rows),
            "top_logprobs": [0] * len(rows),
        }

    return StepResult(
        token_ids=[1] * sum(plan.should_sample),
        prompt_logprobs=logprobs(plan.prompt_logprob_rows),
        sample_logprobs=logprobs(plan.sample_logprob_indices),
    )
