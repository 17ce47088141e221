"""A stand-in for CUDA graphs under Triton's interpreter.

Like a graph, it records a step's Triton launches and torch operations with their arguments, and
replays them without running the model's Python code. So a step gives wrong results here too if it
depends on a host value that has changed since the capture, or on a tensor that has moved.
"""

from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

_SCALAR_READS = "item", "is_nonzero", "_local_scalar_dense"


class OperationRecorder(TorchDispatchMode):
    """Appends a call to a list for each torch operation, which repeats it on the same tensors."""

    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        assert name not in _SCALAR_READS, "a graph cannot read a tensor on the host"
        outputs = operation(*args, **kwargs)

        def repeat():
            new_outputs = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(outputs), tree_leaves(new_outputs), strict=True):
                # A view or an in-place operation has already put its result where it belongs.
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self._calls.append(repeat)
        return outputs


def capture(kernels, step):
    """Replaces `TritonKernels.capture`. As in a real capture, no Triton kernel runs yet."""
    calls = []
    real_launcher = KernelInterface.__getitem__

    def recording_launcher(kernel, grid):
        def record(*args, **kwargs):
            calls.append(partial(real_launcher(kernel, grid), *args, **kwargs))

        return record

    with patch.object(KernelInterface, "__getitem__", recording_launcher), OperationRecorder(calls):
        result = step()

    def replay():
        for call in calls:
            call()
        return result

    return replay
