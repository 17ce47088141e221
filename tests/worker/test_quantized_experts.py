"""Mixtures of experts in quantized safetensors, with each maker's names and layout."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from tests.support.checkpoints import (
    copy_checkpoint,
    edit_weights,
    oracle,
    oracle_logits,
    save_checkpoint,
)
from tests.support.int8 import ROUNDING, as_float_weights, relative_error
from tests.support.local import all_logits
from tests.support.quantizers import (
    resave_as_held,
    write_awq,
    write_compressed_experts,
    write_fp8,
    write_gptq,
    write_modelopt,
    write_stacked_fp8,
)
from tests.worker.test_families import FAMILIES
from tests.worker.test_quantized_safetensors import SIZES, TOKENS

# Every token uses all the experts, so that rounding cannot change its route.
COUNTS = "num_local_experts", "num_experts", "n_routed_experts", "num_experts_per_tok"
WIDTHS = "moe_intermediate_size", "shared_intermediate_size", "shared_expert_intermediate_size"
OPTIONS = SIZES | dict.fromkeys(("intermediate_size", *WIDTHS), 128)
OPTIONS |= {"num_hidden_layers": 2, "n_group": 1, "topk_group": 1}
GRANITE = "_proj|_linear"


def compressed(preset, modules):
    return partial(write_compressed_experts, preset=preset, modules=modules)


# Each has a family, a writer and a number of experts. A packed router needs eight.
CASES = {
    "GPTQ with the router": ("mixtral", partial(write_gptq, modules=r"w\d|gate", desc_act=True), 8),
    "AWQ": ("mixtral", partial(write_awq, modules=r"_proj|w\d"), 2),
    "W4A16 with both gates": ("qwen2-moe", compressed("W4A16", "_proj|gate"), 2),
    "FP8 by block": ("glm4-moe", write_fp8, 2),
    "ModelOpt": ("glm4-moe", partial(write_modelopt, modules="_proj"), 2),
    "stacked FP8 by block": ("qwen2-moe", write_stacked_fp8, 2),
    "stacked FP8 by channel": ("granite-shared", compressed("FP8_DYNAMIC", GRANITE), 2),
    "stacked W4A16 with the router": ("granite-moe", compressed("W4A16_ASYM", "_linear|layer"), 2),
}


def shrink(tensors):
    """A scale in the wrong place then shows, and errors do not grow from layer to layer."""
    for tensor in tensors.values():
        if tensor.ndim >= 2:
            tensor *= torch.linspace(0.1, 0.5, tensor.shape[-1])


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_writer_s_values(case, tmp_path):
    family, write, num_experts = CASES[case]
    counts = {key: num_experts for key in COUNTS if key in FAMILIES[family]}
    expanded = tmp_path / "expanded"
    save_checkpoint(expanded, **FAMILIES[family] | OPTIONS | counts)
    edit_weights(expanded, shrink)
    if write is write_stacked_fp8:
        resave_as_held(expanded)
    model = copy_checkpoint(expanded, tmp_path)
    values = write(model)
    assert any(".experts." in name or each.ndim == 3 for name, each in values.items())
    edit_weights(expanded, lambda t: t.update({k: v.contiguous() for k, v in values.items()}))

    exact = oracle_logits(oracle(expanded), TOKENS)
    assert relative_error(all_logits(model, TOKENS), exact) < ROUNDING / 2
    # Without quantized activations, only the library's rounding of NVFP4 to bfloat16 is left.
    with as_float_weights():
        assert_close(
            all_logits(model, TOKENS), exact, rtol=0, atol=0.02 if case == "ModelOpt" else 1e-3
        )
