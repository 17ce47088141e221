"""Decides where the tests run: on a GPU, under Triton's interpreter, or in a rehearsal."""

import os

import pytest
import torch

ON_GPU = torch.cuda.is_available()
IS_REHEARSAL = "GPU_REHEARSAL" in os.environ  # rehearsal.py says what that is.
FULL_SIZE = ON_GPU or IS_REHEARSAL  # The interpreter would take hours at full size.
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter silently gives wrong results in bfloat16, so it gets float16.
HALF = torch.bfloat16 if FULL_SIZE else torch.float16
DTYPES = [HALF, torch.float16 if FULL_SIZE else torch.float32]

if IS_REHEARSAL:
    from tests.gpu import rehearsal

    rehearsal.install(os.environ["GPU_REHEARSAL"])

SETTINGS = {
    "device": DEVICE.type,
    "attention_backend": "triton",
    "max_num_seqs": 12,
    "max_num_batched_tokens": 48,
    "max_seq_len": 128,
}
# Workers that talk through gloo warm up with steps of every size, which is slow in the interpreter.
WORKER_SETTINGS = (
    SETTINGS if ON_GPU else SETTINGS | {"max_num_seqs": 3, "max_num_batched_tokens": 8}
)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
needs_full_size = pytest.mark.skipif(not FULL_SIZE, reason="too large for the interpreter")
needs_real_kernels = pytest.mark.skipif(IS_REHEARSAL, reason="a rehearsal runs no kernel")
