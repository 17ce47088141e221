"""Whole encoders on the Triton kernels, with their pooling and their heads."""

import numpy as np
import pytest

from nanoserve import LLM
from tests.gpu.target import HALF, SETTINGS
from tests.support.pooling_models import pooled, save_encoder

CLASSIFIER = "ForSequenceClassification"
TEXTS = ["the cat", "", "a <pad> b", "It takes most of a step."]
LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "max_seq_len": 32}
# The interpreter's time grows with every head and layer.
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2}
HALF_NAME = str(HALF).removeprefix("torch.")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_warm_up", "graphs")
@pytest.mark.parametrize(
    ("family", "head", "dtype"), [("mpnet", "", "float32"), ("bert", CLASSIFIER, HALF_NAME)]
)
def test_padded_replays_equal_the_reference_kernels(tmp_path, family, head, dtype):
    model = save_encoder(tmp_path, family, head, **SIZES)
    inputs = [("a cat", text) for text in TEXTS] if head else TEXTS
    with LLM(model, **LIMITS, device="cpu", cpu_kernels="reference") as llm:
        expected = pooled(llm, inputs)
    with LLM(model, **SETTINGS | LIMITS, dtype=dtype) as llm:
        ours = pooled(llm, inputs)
        assert llm._engine._executor._runner._forward._replays
    np.testing.assert_allclose(ours, expected, atol=1e-4 if dtype == "float32" else 3e-2)
