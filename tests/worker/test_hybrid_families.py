"""gpt-oss, Gemma 4 and Qwen's hybrids against transformers, and the configs that they accept.

test_hybrid_serving.py runs them through the engine, also on two ranks and two stages.
"""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.models.compatibility import check_combination
from nanoserve.worker.models.registry import parse_config
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    assert_answers_match,
    copy_checkpoint,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
)
from tests.support.forked import Crash, forked_cluster
from tests.support.hybrid_families import FULL, HYBRIDS, SLIDING, save_hybrid
from tests.support.local import ROOT, all_logits, greedy
from tests.support.quantizers import resave_as_held
from tests.worker.test_families import TOKENS, TOLERANCE, YARN

PROMPTS = [TOKENS[:70], TOKENS[100:103], TOKENS[200:220]]
PARAMS = greedy(30, logprobs=1)
GEMMA_ROPES = HYBRIDS["gemma4-moe"]["rope_parameters"]
VARIATIONS = [
    ("gpt-oss", {"swiglu_alpha": 1.1, "attention_bias": False, "tie_word_embeddings": True}),
    # A large epsilon shows whether each norm takes its input at the right scale.
    ("gemma4-shared", {"rms_norm_eps": 0.1, "attention_bias": True, "tie_word_embeddings": False}),
    ("gemma4-shared", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ("gemma4-moe", {"rms_norm_eps": 0.1, "rope_parameters": GEMMA_ROPES | {FULL: YARN}}),
    ("gemma4-moe", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300}),
    # Both types have one RoPE, at two head sizes.
    ("gemma4-unified", {"rope_parameters": dict.fromkeys(GEMMA_ROPES, GEMMA_ROPES[SLIDING])}),
    ("qwen3.5", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "rms_norm_eps": 0.1}),
    ("qwen3.5", {"linear_num_value_heads": 3, "linear_conv_kernel_dim": 2, "attention_bias": True}),
    ("qwen3-next", {"linear_num_key_heads": 2, "norm_topk_prob": False}),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def save(name, with_towers=False):
        return Path(save_hybrid(tmp_path_factory.mktemp("hybrid"), name, with_towers=with_towers))

    return save


def assert_matches(model, tokens=TOKENS[:100], kernels=("auto",)):
    expected = oracle_logits(oracle(model), tokens)
    for each in kernels:
        assert_close(all_logits(model, tokens, cpu_kernels=each), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", HYBRIDS)
def test_logits_as_published_on_the_cpu_kernels(checkpoint, name):
    assert_matches(checkpoint(name, with_towers=True), TOKENS, kernels=("auto", "reference"))


@pytest.mark.parametrize(("name", "options"), VARIATIONS, ids=lambda each: str(each)[:40])
def test_logits_of_variations(name, options, tmp_path):
    assert_matches(save_hybrid(tmp_path, name, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-shared", "qwen3.5", "qwen3-next"])
def test_on_more_ranks_than_kv_and_key_heads(checkpoint, name, tmp_path):
    """Two of the four ranks share one of the three heads, and the others hold one each."""
    never = Crash(tmp_path, rank=0, step=-1)
    sizes = {"tensor_parallel_size": 4, "max_num_batched_tokens": 32}
    with (
        forked_cluster(str(checkpoint(name)), never, **sizes) as client,
        ThreadPoolExecutor() as pool,
    ):
        answers = list(pool.map(client.generate, PROMPTS, [PARAMS] * len(PROMPTS)))
    assert_answers_match(oracle(checkpoint(name)), PROMPTS, answers)


def test_layers_that_share_keys_and_values_are_on_one_stage(checkpoint):
    config = parse_config(json.loads((checkpoint("gemma4-shared") / "config.json").read_text()))
    assert [config.stage_layers(stage, 2) for stage in range(2)] == [range(1), range(1, 5)]
    with pytest.raises(NanoserveError, match="2 stages at most, because the layers from 1 on"):
        check_combination(Settings(model="any", pipeline_parallel_size=3), config)


@pytest.mark.parametrize("name", ["gemma4-moe", "gemma4-shared"])
def test_gemma4_s_global_layers_as_google_describes_them(checkpoint, name, tmp_path):
    """transformers saves `per_layer_config`. Without k_eq_v, it ignores the global KV heads."""
    model = copy_checkpoint(checkpoint(name), tmp_path)
    assert json.loads((model / "config.json").read_text())["per_layer_config"]
    published = {"global_head_dim": 24, "num_global_key_value_heads": 1}
    published["use_bidirectional_attention"] = "vision"
    edit_json(model / "config.json", remove=["per_layer_config"], **published)
    assert_matches(model)


def test_qwen_s_stacked_experts_as_published(checkpoint, tmp_path):
    model = copy_checkpoint(checkpoint("qwen3.5-moe"), tmp_path)
    expected = all_logits(model, TOKENS[:40])
    resave_as_held(model)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(model / "model.safetensors")
    assert torch.equal(all_logits(model, TOKENS[:40]), expected)


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_gemma4_s_experts_as_quantizers_separate_them(checkpoint, module, tmp_path):
    def separate(tensors):
        for name in [name for name in tensors if name.endswith(".experts.down_proj")]:
            layer = name.removesuffix(".experts.down_proj")
            gates, ups = tensors.pop(f"{layer}.experts.gate_up_proj").chunk(2, dim=1)
            for kind, stack in {"gate": gates, "up": ups, "down": tensors.pop(name)}.items():
                for index, matrix in enumerate(stack):
                    tensors[f"{layer}.{module}.{index}.{kind}_proj.weight"] = matrix.clone()

    model = copy_checkpoint(checkpoint("gemma4-moe"), tmp_path)
    expected = all_logits(model, TOKENS[:40])
    edit_weights(model, separate)
    assert torch.equal(all_logits(model, TOKENS[:40]), expected)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt-oss", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("gemma4-shared", "all-linear"),
        ("gemma4-unified", "all-linear"),
        ("qwen3.5", "all-linear"),
        ("qwen3-next", ["q_proj", "in_proj_qkvz", "in_proj_ba", "out_proj"]),
    ],
)
def test_with_an_adapter(checkpoint, name, targets, tmp_path):
    model = checkpoint(name)
    adapter = save_adapter(tmp_path / "a", model, target_modules=targets)
    with LLM(model, lora_dir=tmp_path) as llm:
        base, adapted = llm.generate([PROMPTS[2]] * 2, greedy(8, logprobs=1), model=["", "a"])
    assert_answers_match(oracle(model), [PROMPTS[2]], [base])
    assert_answers_match(adapted_oracle(model, adapter), [PROMPTS[2]], [adapted])


@pytest.mark.parametrize("name", HYBRIDS)
def test_dummy_weights_stay_finite_and_the_estimates_count_them(checkpoint, name):
    model = str(checkpoint(name))
    logits = all_logits(model, TOKENS, load_format="dummy")
    assert logits.isfinite().all()
    assert logits.std() > 0.01

    settings = Settings(model=model, load_format="dummy", cpu_kernels="reference")
    loaded = LoadedModel(settings, RankGroup())
    config = loaded.config
    assert config.implementation == "native"
    registered = loaded.kv_cache.attention_specs | loaded.kv_cache.state_specs
    assert config.cache_specs() == [registered[layer] for layer in sorted(registered)]
    stored = load_file(f"{model}/model.safetensors")
    sizes = {key: stored[key].numel() for key in loaded.parts.matrix_names}
    assert loaded.parts.packed_bytes == 4 * sum(sizes.values())
    gates = ".gate.weight", ".router.weight", ".router.proj.weight", ".shared_expert_gate.weight"
    assert config.num_parameters == sum(sizes[key] for key in sizes if not key.endswith(gates))

    # A token reads two of five experts, and only a row of a table that is not the LM head.
    unread = sum(sizes[key] for key in sizes if ".experts." in key) * 3 // 5
    unread += sizes.get("model.embed_tokens_per_layer.weight", 0)
    unread += sizes["model.embed_tokens.weight"] if "lm_head.weight" in sizes else 0
    assert loaded.parts.unread_bytes == 4 * unread


@pytest.mark.parametrize(
    ("shape", "model_type"), [("qwen3.5-0.8b", "qwen3_5_text"), ("gemma3-4b", "gemma3_text")]
)
def test_a_benchmark_s_shape_has_transformers_number_of_parameters(shape, model_type):
    raw = json.loads((ROOT / f"benchmarks/configs/{shape}/config.json").read_text())
    config = parse_config(raw)
    with torch.device("meta"):
        theirs = transformers.AutoConfig.for_model(model_type, **raw)
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert config.num_parameters == sum(p.numel() for p in model.parameters() if p.ndim == 2)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gpt-oss", {"swiglu_limit": -1.0}, "swiglu_limit must be a positive float"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ("gemma4-moe", {"top_k_experts": 6}, "top_k_experts must be 5 at most"),
        ("gemma4-moe", {"hidden_activation": "gelu"}, "hidden_activation 'gelu' is not supported"),
        (
            "gemma4-moe",
            {"per_layer_config": {"0": {"sliding_window": 5}}},
            "in per_layer_config, the key 'sliding_window' is not supported",
        ),
        (
            "gemma4-moe",
            {"per_layer_config": {"3": {"head_dim": 24}}},
            "a key of per_layer_config must be a layer's number, not '3'",
        ),
        (
            "gemma4-moe",
            {"per_layer_config": {"2": {"num_key_value_heads": 4}}},
            "6 heads of size 12 cannot share 4 KV heads",
        ),
        ("gemma4-shared", {"num_kv_shared_layers": 3}, "num_kv_shared_layers must be so few that"),
        ("gemma4-shared", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input must be"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate False is not supported"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        ("qwen3.5", {"layer_types": [SLIDING] * 4}, "layer type 'sliding_attention' is not"),
        ("qwen3.5", {"linear_num_key_heads": 4}, "linear_num_value_heads must be a multiple of"),
        ("qwen3.5-moe", {"mlp_only_layers": [0]}, "mlp_only_layers is not supported"),
        ("qwen3.5-moe", {"norm_topk_prob": False}, "norm_topk_prob False is not supported"),
    ],
)
def test_what_a_family_cannot_do_is_refused(checkpoint, name, change, message):
    raw = json.loads((checkpoint(name) / "config.json").read_text())
    with pytest.raises(NanoserveError, match=message):
        parse_config(raw | change)
