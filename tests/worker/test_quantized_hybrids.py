"""gpt-oss, Gemma 4 and Qwen's hybrids with quantized weights, from whichever source."""

import random
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError
from tests.support.checkpoints import copy_checkpoint, edit_weights, oracle, oracle_logits
from tests.support.forked import Crash, forked_cluster
from tests.support.hybrid_families import FULL, HYBRIDS, LINEAR, RECURRENT, save_hybrid
from tests.support.int8 import (
    ROUNDING,
    WHOLE_GROUPS,
    as_float_weights,
    assert_same_weights,
    relative_error,
    run_quantize,
)
from tests.support.local import all_logits, greedy
from tests.support.quantizers import write_awq, write_compressed_experts, write_fp8, write_gptq
from tests.worker.test_families import TOKENS

PROMPT = TOKENS[:60]
FEW = "--calibration-tokens", 40, "--evaluation-tokens", 40
FOUR_BITS = "--bits", 4, "--calibration-tokens", 512, "--evaluation-tokens", 40
# Every token uses all the experts, so that rounding cannot change its route.
COUNTS = "num_local_experts", "num_experts", "num_experts_per_tok", "top_k_experts"
SIZES = WHOLE_GROUPS | {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
SIZES |= {"linear_key_head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 32}
SIZES |= {"hidden_size": 128, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}


def save_model(folder, name):
    """A scale in the wrong place shows in these weights, and errors grow little in a layer."""

    def shrink(tensors):
        for key, tensor in tensors.items():
            if tensor.ndim >= 2 and "conv1d" not in key:
                tensor *= torch.linspace(0.1, 0.3, tensor.shape[-1])

    options = SIZES | dict.fromkeys(COUNTS, 2)
    options = {key: options[key] for key in options if HYBRIDS[name].get(key, key in WHOLE_GROUPS)}
    if name in RECURRENT:  # ROUNDING is for two layers, and a delta net magnifies errors.
        options |= {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
    save_hybrid(folder, name, with_towers=True, **options)
    edit_weights(folder, shrink)
    return folder


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text"
    path.write_text("".join(random.Random(0).choices("abcdé \n", k=900)))
    return path


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-shared", "gemma4-moe", "qwen3-next"])
def test_rounded_as_they_load(name, tmp_path):
    model = save_model(tmp_path, name)
    exact = all_logits(model, PROMPT)
    int8, int4 = (all_logits(model, PROMPT, quantization=each) for each in ("int8", "int4"))
    assert 0 < relative_error(int8, exact) < ROUNDING
    assert relative_error(int8, exact) < relative_error(int4, exact) < 0.5


@pytest.mark.slow
def test_stages_cut_the_per_layer_embeddings_without_changing_them(tmp_path):
    model = save_hybrid(tmp_path / "model", "gemma4-shared")
    params = greedy(8, logprobs=1)
    with LLM(model, quantization="int8") as llm:
        [expected] = llm.generate(PROMPT, params)
    never = Crash(tmp_path, rank=0, step=-1)
    with forked_cluster(model, never, quantization="int8", pipeline_parallel_size=2) as client:
        answer = client.generate(PROMPT, params)
    assert answer.token_ids == expected.token_ids
    assert answer.logprobs == expected.logprobs


LAYERS = r"language_model\.layers\..*"
WRITERS = {
    "qwen3.5-moe": write_fp8,
    "qwen3.5": partial(write_gptq, modules=rf"{LAYERS}_proj\w*", group_size=32, desc_act=True),
    "qwen3-next": partial(write_awq, modules=r"model\.layers.*(_proj|_qkvz)", group_size=32),
    "gemma4-shared": partial(
        write_compressed_experts, preset="W8A8", modules=r"language_model.*(q_proj|per_layer)"
    ),
    "gemma4-unified": partial(write_gptq, modules=f"{LAYERS}_proj", group_size=32),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_quantized_checkpoint_gives_the_logits_of_its_values(name, tmp_path):
    expanded = save_model(tmp_path / "expanded", name)
    model = copy_checkpoint(expanded, tmp_path)
    values = WRITERS[name](model)
    stored = load_file(model / "model.safetensors").values()
    assert any(each.dtype != torch.float32 for each in stored)
    edit_weights(expanded, lambda t: t.update({k: v.contiguous() for k, v in values.items()}))
    exact = oracle_logits(oracle(expanded), PROMPT)
    assert relative_error(all_logits(model, PROMPT), exact) < ROUNDING
    with as_float_weights():
        assert_close(all_logits(model, PROMPT), exact, rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [*((name, FEW) for name in HYBRIDS), ("qwen3.5", FOUR_BITS), ("qwen3-next", FOUR_BITS)],
)
def test_the_quantize_command(name, flags, text, tmp_path, capsys):
    model = save_model(tmp_path / "model", name)
    out = tmp_path / "out"
    run_quantize(model, "-o", out, "--calibration", text, *flags)
    error = relative_error(all_logits(out, PROMPT), all_logits(model, PROMPT))
    assert 0 < error < (ROUNDING if flags == FEW else 0.5)
    if "transformers cannot load this copy" not in capsys.readouterr().out:
        assert_same_weights(out, PROMPT)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-unified"])
def test_a_family_that_cannot_be_calibrated_says_so(name, text, tmp_path):
    model = save_hybrid(tmp_path / "model", name)
    with pytest.raises(NanoserveError, match=r"--bits 4 needs calibration, .*; use --bits 8"):
        run_quantize(model, "-o", tmp_path / "out", "--calibration", text, *FOUR_BITS)
