"""Compares int8 models with transformers."""

import warnings
from unittest.mock import patch

import torch
import transformers
from torch.testing import assert_close

from nanoserve.cli import quantize
from nanoserve.cli.parser import build_parser
from nanoserve.kernels import quantized
from nanoserve.worker.models import parts
from tests.support.checkpoints import oracle_logits
from tests.support.local import all_logits

# Each rounding adds about 1% of error, and a token meets a dozen of them in two layers.
ROUNDING = 0.08
# Sizes for `save_checkpoint` that groups of 32 inputs divide, on one rank and on two.
WHOLE_GROUPS = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def run_quantize(*words):
    quantize.run_quantize(build_parser().parse_args(["quantize", *map(str, words)]))


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def as_float_weights():
    """Inside this context, a model dequantizes each weight as it loads, and so is exact."""

    def dequantizing(read):
        return lambda *args, **options: quantized.dequantize(read(*args, **options))

    readers = {name: getattr(parts.Parts, name) for name in ("matrix", "stacked_projection")}
    return patch.multiple(parts.Parts, **{name: dequantizing(readers[name]) for name in readers})


def assert_same_weights(folder, tokens, dequantize=False, variant=None, rounding=ROUNDING):
    """Run as floats, the weights give transformers' logits; run as integers, nearly so."""
    loading = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)}
    with warnings.catch_warnings(action="ignore"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, **loading if dequantize else {}
        )
    theirs = oracle_logits(model, tokens)
    with as_float_weights():
        assert_close(all_logits(folder, tokens, variant), theirs, rtol=0, atol=1e-3)
    assert relative_error(all_logits(folder, tokens, variant), theirs) < rounding
