"""Whole models that embed or rerank, on the Triton kernels and on the meta device."""

import numpy as np
import pytest

from nanoserve import LLM
from tests.gpu.dry_run import dry_runner
from tests.gpu.target import HALF, SETTINGS, needs_real_kernels
from tests.gpu.test_dry_run import H100, plan_of
from tests.support.pooling_models import pooled, save_encoder, save_pooling_decoder

CLASSIFIER = "ForSequenceClassification"
TEXTS = ["the cat", "", "a <pad> b", "It takes most of a step."]
LIMITS = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "max_seq_len": 32}
# The interpreter's time grows with every head and layer.
SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
HALF_NAME = str(HALF).removeprefix("torch.")


def save(folder, family, head):
    save_model = save_pooling_decoder if family == "qwen3" else save_encoder
    return save_model(folder, family, head, **SIZES)


@needs_real_kernels
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.usefixtures("short_warm_up", "graphs")
@pytest.mark.parametrize(
    ("family", "head", "dtype"),
    [("mpnet", "", "float32"), ("bert", CLASSIFIER, HALF_NAME), ("qwen3", "", HALF_NAME)],
)
def test_padded_replays_equal_the_reference_kernels(tmp_path, family, head, dtype):
    model = save(tmp_path, family, head)
    inputs = [("a cat", text) for text in TEXTS] if head else TEXTS
    with LLM(model, **LIMITS, device="cpu", cpu_kernels="reference") as llm:
        expected = pooled(llm, inputs)
    with LLM(model, **SETTINGS | LIMITS, dtype=dtype) as llm:
        ours = pooled(llm, inputs)
        assert llm._engine._executor._runner._forward._replays
    np.testing.assert_allclose(ours, expected, atol=1e-4 if dtype == "float32" else 3e-2)


@pytest.mark.parametrize(("family", "head"), [("mpnet", ""), ("bert", CLASSIFIER), ("qwen3", "")])
def test_a_step_is_one_replay_and_never_waits_for_the_device(tmp_path, family, head):
    with dry_runner(save(tmp_path, family, head), H100, **LIMITS) as (runner, gpu):
        runner._run_largest_step()
        runner.start(runner.capabilities.num_blocks)
        num_graphs = gpu.num_graphs
        for plan in plan_of(1, 1), plan_of(3, 9, 2), plan_of(32):
            counts = gpu.measure(lambda plan=plan: runner.launch(plan))
            assert (counts["replays"], counts["uploads"], counts.get("syncs")) == (1, 2, None)
        assert gpu.num_graphs == num_graphs, "the warm-up must leave nothing to capture"
