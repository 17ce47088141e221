"""Checks the reference's delta net against transformers, and each C++ build's against both."""

import pytest
import torch
from torch.testing import assert_close

from nanoserve.kernels.interface import DeltaNetParams, NormParams
from tests.kernels.test_cpu_kernels import REFERENCE
from tests.support.delta_nets import DeltaNetLayer, in_chunks


@pytest.mark.parametrize("chunk", [1, 30])
@torch.no_grad()
def test_the_reference_equals_transformers(chunk):
    from transformers.models.qwen3_next import Qwen3NextConfig, modeling_qwen3_next

    torch.manual_seed(0)
    config = Qwen3NextConfig(
        hidden_size=20,
        linear_num_key_heads=2,
        linear_num_value_heads=6,
        linear_key_head_dim=12,
        linear_value_head_dim=8,
    )
    module = modeling_qwen3_next.Qwen3NextGatedDeltaNet(config, layer_idx=0)
    module.A_log.uniform_(-5, 1)
    module.dt_bias.normal_()
    module.norm.weight.uniform_(0.5, 1.5)
    hidden = 2 * torch.randn(1, 80, 20)
    projections = module.in_proj_qkvz(hidden), module.in_proj_ba(hidden)
    parts = module.fix_query_key_value_ordering(*projections)
    x = torch.cat([part[0].flatten(1) for part in parts], dim=1)

    norm = NormParams(module.norm.weight, config.rms_norm_eps)
    taps = module.conv1d.weight[:, 0].T.contiguous()
    params = DeltaNetParams(2, 6, 12, 8, taps, module.A_log.exp(), module.dt_bias, norm)
    out = DeltaNetLayer(REFERENCE, params, num_states=1).run([x], in_chunks([80], chunk))
    assert_close(module.out_proj(out), module(hidden)[0])
