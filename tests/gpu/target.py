import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter gets bfloat16 arithmetic wrong, silently.
HALF = torch.bfloat16 if ON_GPU else torch.float16
DTYPES = [HALF, torch.float16 if ON_GPU else torch.float32]

SETTINGS = {
    "device": DEVICE.type,
    "attention_backend": "triton",
    "max_num_seqs": 12,
    "max_num_batched_tokens": 48,
    "max_seq_len": 128,
}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
slow_without_gpu = (lambda test: test) if ON_GPU else pytest.mark.slow
