"""The setting quantization=int4, and the two methods that make 4-bit weights."""

import random
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from nanoserve import LLM
from nanoserve.common.cluster.protocol import numerics_key
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.kernels.quantized import dequantize, round_to_int8
from nanoserve.kernels.rounding import nearest_codes, round_to_int4
from nanoserve.scheduler_svc.server.membership import first_difference
from nanoserve.worker.quantization.gptq import Hessian, quantize_with_feedback
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import edit_weights, oracle, oracle_logits, save_checkpoint
from tests.support.int8 import ROUNDING, WHOLE_GROUPS, relative_error
from tests.support.local import all_logits, greedy, make_drafts_free
from tests.worker.test_families import EXPERTS

TOKENS = random.Random(0).choices(range(256), k=70)
INT4 = {"quantization": "int4"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("int4"), **WHOLE_GROUPS)


def save_rounded(model, folder):
    """A float checkpoint with the values that quantization=int4 is meant to give."""

    def round_all(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and ".gate.weight" not in name:
                has_4_bits = "proj" in name and "v_proj" not in name
                tensors[name] = dequantize((round_to_int4 if has_4_bits else round_to_int8)(tensor))

    edit_weights(Path(shutil.copytree(model, folder)), round_all)
    return folder


@pytest.mark.parametrize("inputs", [20, 64, 101])
def test_rounding_errs_by_half_a_step_except_at_the_short_end(inputs):
    torch.manual_seed(0)
    weight = torch.randn(9000, inputs) * torch.logspace(-6, 3, 9000)[:, None]
    weight[5] = 0
    errors = (dequantize(round_to_int4(weight)) - weight).abs()
    for group, group_errors in zip(weight.split(32, 1), errors.split(32, 1), strict=True):
        steps = group.abs().amax(1, keepdim=True) / 8
        assert (group_errors <= steps * torch.where(group.abs() < 7.4 * steps, 0.51, 1.04)).all()


def test_a_shard_of_whole_groups_gets_the_whole_matrix_s_values():
    weight = torch.randn(40, 160, dtype=torch.bfloat16)
    shard = slice(7, 30), slice(64, 160)
    whole = dequantize(round_to_int4(weight))
    assert torch.equal(dequantize(round_to_int4(weight[shard])), whole[shard])


def test_the_feedback_equals_solving_for_the_remaining_weights():
    """Each input is rounded from its least-squares value, given the inputs rounded before it."""
    torch.manual_seed(0)
    inputs = 544  # This is more than one band of a Hessian, and several blocks.
    x = (torch.randn(4096, 40) @ torch.randn(40, inputs) + torch.randn(4096, inputs)).double()
    x *= torch.rand(inputs) + 0.5
    weight = torch.randn(16, inputs)
    hessian = Hessian(inputs, x.device)
    for rows in x.split(1500):
        hessian.add(rows)
    result = quantize_with_feedback(weight, hessian.factor())
    errors = (weight - dequantize(result)).double()
    scales = result.scales[0].values.repeat_interleave(32, dim=1)

    damped = x.T @ x
    energies = damped.diagonal()
    energies += 0.01 * energies.median()
    energies *= 1.01 + 0.5 * inputs / len(x)
    order = energies.argsort(descending=True)
    for place in 0, 1, 127, 128, 300, inputs - 1:
        done, rest = order[:place], order[place:]
        shifts = torch.linalg.solve(damped[rest][:, rest], damped[rest][:, done] @ errors.T[done])
        expected = nearest_codes(weight[:, rest[0]] + shifts[0], scales[:, rest[0]])
        assert result.codes[:, rest[0]].tolist() == expected.tolist()
    rounding_errors = (weight - dequantize(round_to_int4(weight))).double()
    assert (x @ errors.T).norm() < 0.5 * (x @ rounding_errors.T).norm()


@pytest.mark.parametrize(
    "options", [WHOLE_GROUPS, {"family": "qwen3_moe", **EXPERTS}], ids=["dense", "odd-experts"]
)
def test_logits_are_those_of_the_rounded_weights(options, tmp_path):
    model = save_checkpoint(tmp_path / "model", **options)
    expected = oracle_logits(oracle(save_rounded(model, tmp_path / "rounded")), TOKENS)
    for kernels in "auto", "reference":
        ours = all_logits(model, TOKENS, cpu_kernels=kernels, **INT4)
        # The median leaves out the few tokens that are routed to another expert.
        errors = (ours - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < ROUNDING
    assert relative_error(all_logits(model, TOKENS), expected) > 2 * ROUNDING


def test_an_adapter_on_int4_weights(model, tmp_path):
    adapter = save_adapter(tmp_path / "a", model)
    variant = {"adapter": "a", "adapter_digest": AdapterFiles(tmp_path).digest("a")}
    ours = all_logits(model, TOKENS, variant, lora_dir=tmp_path, **INT4)
    rounded = save_rounded(model, tmp_path / "rounded")
    assert relative_error(ours, oracle_logits(adapted_oracle(rounded, adapter), TOKENS)) < ROUNDING


def test_neither_the_batch_nor_speculation_changes_an_answer(model):
    prompts = [TOKENS[start:] for start in range(0, 69, 12)]
    params = greedy(9, logprobs=1)
    llm = LLM(model, **INT4)
    alone = [llm.generate([prompt], params)[0].logprobs for prompt in prompts]
    crowded = LLM(model, **INT4, speculative_model=model, max_num_batched_tokens=37)
    drafted = make_drafts_free(crowded)
    assert [each.logprobs for each in crowded.generate(prompts, params)] == alone
    assert any(chunk.num_accepted for chunk in drafted)


def test_memory_and_the_fingerprint(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = save_checkpoint(tmp_path, dtype=torch.bfloat16, **WHOLE_GROUPS | sizes)
    int8, int4 = (LLM(model, quantization=q)._engine.scheduler.limits for q in ("int8", "int4"))
    assert 0.56 < int4.weight_bytes / int8.weight_bytes < 0.65
    assert "quantization differs" in first_difference(numerics_key(int8), numerics_key(int4))


@pytest.mark.slow
def test_two_ranks_and_two_stages(model):
    def prompt_logprobs(**settings):
        with LLM(model, **INT4, **settings) as llm:
            [answer] = llm.generate([TOKENS], greedy(1, prompt_logprobs=0))
        return torch.tensor([each.logprob for each in answer.prompt_logprobs[1:]])

    one_rank = prompt_logprobs()
    assert torch.equal(prompt_logprobs(pipeline_parallel_size=2), one_rank)
    # The weights are the same. Sums in another order may round an activation the other way.
    assert_close(prompt_logprobs(tensor_parallel_size=2), one_rank, rtol=0, atol=0.05)
