"""Records in the named file the kernel variants that gpu-check's benchmarks launch on an H100."""

import sys
from dataclasses import replace
from unittest.mock import patch

import torch

from benchmarks.gpu import experts, hybrids, linear
from benchmarks.gpu.kernels import full_size_cases
from benchmarks.gpu.models import standard_runs
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from tests.gpu import production
from tests.gpu.variants import CHIPS, record_variants

record_variants("sm_90", sys.argv[1])
with patch.object(Chip, "of", return_value=CHIPS["sm_90"]):
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
for case in *full_size_cases(kernels), *hybrids.full_size_cases(kernels):
    case.call()
weights = hybrids.mxfp4_experts(kernels, hybrids.GPT_OSS_20B)
for tokens in experts.TOKEN_COUNTS:
    experts.ExpertSteps(kernels, hybrids.GPT_OSS_20B, weights, tokens).run_all()
for outputs, inputs in linear.LAYERS.values():
    for _, weight in linear.random_weights(kernels, outputs, inputs):
        matrix = kernels.pack(weight)
        for rows in linear.ROW_COUNTS:
            kernels.linear(torch.empty(rows, inputs, device="meta"), matrix)
for layer in experts.LAYERS.values():
    # One expert's weights stand for all, because each takes a while to pack.
    for _, one in experts.random_experts(kernels, replace(layer, experts=1)):
        weights = kernels.stack_experts(one.gate_ups * layer.experts, one.downs * layer.experts)
        for tokens in experts.TOKEN_COUNTS:
            experts.ExpertSteps(kernels, layer, weights, tokens).run_all()

# gpu-check also times whole models. production.py must already record their variants.
assert all(production.SHAPES[model.name] == (model.name, {}) for model in standard_runs())
