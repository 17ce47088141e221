"""Each family and RoPE type against transformers, past its window, and the configs it accepts.

test_family_serving.py runs the same cases through the engine.
"""

import random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError, SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    oracle,
    oracle_greedy,
    oracle_logits,
    save_checkpoint,
    save_tokenizer,
)
from tests.support.local import all_logits, greedy, make_drafts_free

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=300)
TOLERANCE = 1e-3  # for logits
WINDOW = {"sliding_window": 21}
ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 16.0, "rope_theta": 500.0, **ORIGINAL}
LONGROPE = {"short_factor": [1.0, 1.1, 1.3, 1.6], "long_factor": [1.0, 3.0, 7.0, 15.0]}
GEMMA = {
    **WINDOW,
    "query_pre_attn_scalar": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 36}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 36}
GRANITE = {
    "embedding_multiplier": 3.3,
    "attention_multiplier": 0.21,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "attention_bias": True,
}
GRANITE_4 = {
    **GRANITE,
    "family": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "shared_intermediate_size": 45,
    "mamba_n_heads": 4,
}
FAMILIES = {
    "llama2": {"num_key_value_heads": 6},
    "llama3": {
        "rope_parameters": {
            **ORIGINAL,
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
    },
    "mistral": {"family": "mistral", **WINDOW},
    "qwen2-window": {
        "family": "qwen2",
        "use_sliding_window": True,
        "max_window_layers": 1,
        **WINDOW,
    },
    "qwen3-yarn": {"family": "qwen3", "rope_parameters": YARN},
    "qwen3-moe": {"family": "qwen3_moe", "norm_topk_prob": True, **EXPERTS},
    "gemma3": {"family": "gemma3_text", **GEMMA},
    "phi3-longrope": {
        "family": "phi3",
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.67, **LONGROPE},
        **WINDOW,
        **ORIGINAL,
    },
    "mixtral": {"family": "mixtral", **LOCAL_EXPERTS, **WINDOW},
    "gemma2": {
        "family": "gemma2",
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 6.0,
        "final_logit_softcapping": 9.0,
        **WINDOW,
    },
    "granite": {"family": "granite", "mlp_bias": True, **GRANITE},
    "granite-moe": {"family": "granitemoe", **GRANITE, **LOCAL_EXPERTS},
    "granite-shared": {
        "family": "granitemoeshared",
        "shared_intermediate_size": 45,
        **GRANITE,
        **LOCAL_EXPERTS,
    },
    "granite4": {**GRANITE_4, "num_local_experts": 0, "position_embedding_type": "rope"},
    "granite4-moe-nope": {**GRANITE_4, **LOCAL_EXPERTS, "position_embedding_type": "nope"},
    "qwen2-moe": {"family": "qwen2_moe", "shared_expert_intermediate_size": 45, **EXPERTS},
    "glm4-moe": {
        "family": "glm4_moe",
        "num_hidden_layers": 3,  # the first is dense
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 20,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.8,
        "use_qk_norm": True,
        "attention_bias": True,
    },
}
WITH_EXPERTS = [name for name, options in FAMILIES.items() if "num_experts_per_tok" in options]
VARIATIONS = {
    "yarn-mscale": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "yarn-tuned": {
        "rope_parameters": YARN | {"beta_fast": 4, "truncate": False, "attention_factor": 1.1}
    },
    "moe-dense-layer": {"family": "qwen3_moe", "mlp_only_layers": [0], **EXPERTS},
    "moe-window": {"family": "qwen3_moe", "use_sliding_window": True, **WINDOW, **EXPERTS},
    "mistral-no-window": {"family": "mistral", "sliding_window": None},
    "gemma2-no-caps": FAMILIES["gemma2"]
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True},
    "gemma3-caps": FAMILIES["gemma3"] | {"final_logit_softcapping": 9.0},
    "granite-tied": FAMILIES["granite-moe"] | {"tie_word_embeddings": True, "rms_norm_eps": 0.1},
    "granite-unshared": FAMILIES["granite-shared"] | {"shared_intermediate_size": 0},
    "qwen2-moe-window": FAMILIES["qwen2-moe"]
    | {"use_sliding_window": True, "qkv_bias": False, "decoder_sparse_step": 2, **WINDOW},
    "glm4-one-group": FAMILIES["glm4-moe"]
    | {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "first_k_dense_replace": 0},
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("family"), **FAMILIES[request.param])


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama2", "float16"), ("gemma2", "bfloat16"), ("granite4", "bfloat16")]
)
def test_a_family_that_overflows_float16_runs_in_it_only_if_asked(tmp_path, name, dtype):
    model = save_checkpoint(tmp_path, dtype=torch.float16, **FAMILIES[name])
    assert LoadedModel(Settings(model=model), RankGroup()).dtype_name == dtype
    assert LoadedModel(Settings(model=model, dtype="float16"), RankGroup()).dtype_name == "float16"


def save_with_vision_tower(folder, is_tied, **text_options):
    text = oracle(save_checkpoint(folder, **FAMILIES["gemma3"], **text_options))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config.to_dict(),
        vision_config=sizes | {"num_hidden_layers": 1},
        tie_word_embeddings=is_tied,
    )
    both = transformers.Gemma3ForConditionalGeneration(config)
    both.model.language_model.load_state_dict(text.model.state_dict())
    both.save_pretrained(folder)
    return folder


def is_longrope(model):
    return "longrope" in str(transformers.AutoConfig.from_pretrained(model))


def assert_matches(model, tokens=TOKENS, **settings):
    ours = all_logits(model, tokens, {"uses_long_rope": is_longrope(model)}, **settings)
    assert_close(ours, oracle_logits(oracle(model), tokens), rtol=0, atol=TOLERANCE)


def test_logits_on_the_cpu_kernels(family):
    for kernels in *usable_instruction_sets(), "reference":
        assert_matches(family, cpu_kernels=kernels)


@pytest.mark.parametrize("name", VARIATIONS)
def test_logits_of_variations(name, tmp_path):
    assert_matches(save_checkpoint(tmp_path, **VARIATIONS[name]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mixtral", {"sliding_window": None}),
        ("mixtral", {"num_experts_per_tok": 3}),
        ("gemma2", {"sliding_window": 22}),
        ("gemma2", {"query_pre_attn_scalar": 12}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("granite", {"embedding_multiplier": 1}),
        ("granite", {"attention_multiplier": 12**-0.5}),
        ("granite", {"residual_multiplier": 1}),
        ("granite", {"logits_scaling": 1}),
        ("granite4", {"position_embedding_type": "nope"}),
        ("qwen2-moe", {"norm_topk_prob": True}),
        ("glm4-moe", {"norm_topk_prob": False}),
        ("glm4-moe", {"routed_scaling_factor": 1.0}),
        ("glm4-moe", {"topk_group": 4}),
    ],
    ids=str,
)
def test_the_cases_would_show_an_ignored_option(name, change, tmp_path):
    model = save_checkpoint(tmp_path, **FAMILIES[name])
    before = all_logits(model, TOKENS[:40])
    edit_json(tmp_path / "config.json", **change)
    assert (all_logits(model, TOKENS[:40]) - before).abs().max() > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("mixtral", "block_sparse_moe.experts.4.w2.weight"),
        ("granite-shared", "block_sparse_moe.output_linear.weight"),
        ("granite4-moe-nope", "block_sparse_moe.output_linear.weight"),
        ("qwen2-moe", "mlp.experts.4.down_proj.weight"),
        ("glm4-moe", "mlp.experts.4.down_proj.weight"),
    ],
)
def test_experts_as_published_and_as_transformers_holds_them(name, published, tmp_path):
    model = save_checkpoint(tmp_path, **FAMILIES[name])
    assert f"model.layers.1.{published}" in load_file(tmp_path / "model.safetensors")
    oracle(model).save_pretrained(tmp_path / "stacked", save_original_format=False)
    save_tokenizer(tmp_path / "stacked")
    stacked = load_file(tmp_path / "stacked/model.safetensors")
    assert any(each.endswith(".experts.gate_up_proj") for each in stacked)
    for quantization in None, "int8", "int4":
        expected = all_logits(model, TOKENS[:40], quantization=quantization)
        ours = all_logits(tmp_path / "stacked", TOKENS[:40], quantization=quantization)
        assert torch.equal(ours, expected)


def test_glm_leaves_its_layer_for_multi_token_prediction_unread(tmp_path):
    model = save_checkpoint(tmp_path, **FAMILIES["glm4-moe"])
    expected = all_logits(model, TOKENS[:40])
    extra = {"model.layers.3.eh_proj.weight": torch.ones(72, 144)}
    edit_weights(tmp_path, lambda tensors: tensors.update(extra))
    edit_json(tmp_path / "config.json", remove=["num_mtp_layers"], num_nextn_predict_layers=1)
    assert torch.equal(all_logits(model, TOKENS[:40]), expected)

    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(NanoserveError, match=r"eh_proj\.weight' is not used by the model"):
        LLM(model)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"speculative_model": "none"},
        {"num_kvcache_blocks": 7, "max_num_batched_tokens": 9},
        pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_longrope_changes_factors_where_transformers_does(tmp_path, settings):
    model = save_checkpoint(tmp_path, **FAMILIES["phi3-longrope"])
    prompts = [TOKENS[:20] * 3, *(TOKENS[:length] for length in (40, 63, 64, 65))]
    with LLM(model, max_seq_len=100, **settings) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(prompts, SamplingParams(temperature=0, ignore_eos=True))
    expected = [oracle_greedy(oracle(model), [each], 100 - len(each))[0] for each in prompts]
    assert [answer.token_ids for answer in answers] == expected
    assert bool(drafted) == ("speculative_model" not in settings)


def test_longrope_shares_no_block_between_its_short_and_long_sequences(tmp_path):
    llm = LLM(save_checkpoint(tmp_path, **FAMILIES["phi3-longrope"]))
    answers = [llm.generate(TOKENS[:length], greedy(1))[0] for length in (64, 65, 64, 65)]
    assert [each.usage.cached_tokens for each in answers] == [0, 0, 48, 64]


@pytest.mark.parametrize(
    ("name", "old"),
    [
        (
            "gemma3",
            {
                "rope_theta": 5000,
                "rope_local_base_freq": 100,
                "sliding_window_pattern": 2,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        (
            "phi3-longrope",
            {
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.67,
                "rope_scaling": {"type": "su", **LONGROPE},
            },
        ),
        ("qwen3-moe", {"rope_theta": 1e4, "num_experts": 5}),
        ("qwen2-window", {"rope_theta": 1e4}),
        ("mixtral", {"rope_theta": 1e6, "num_local_experts": 5}),
        ("gemma2", {"rope_theta": 1e4, "hidden_act": "gelu_pytorch_tanh"}),
        ("granite-moe", {"rope_theta": 1e4, "rope_scaling": None, "num_local_experts": 5}),
        (
            "granite4",
            {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0},
        ),
        ("qwen2-moe", {"rope_theta": 1e4, "sliding_window": 21, "use_sliding_window": False}),
        ("glm4-moe", {"rope_theta": 1e4, "partial_rotary_factor": 0.5}),
    ],
)
def test_a_config_from_transformers_4(name, old, tmp_path):
    model = save_checkpoint(tmp_path, **FAMILIES[name])
    expected = all_logits(model, TOKENS)
    newer = "rope_parameters", "layer_types", "num_local_experts"
    edit_json(tmp_path / "config.json", remove=newer, **old)
    assert torch.equal(all_logits(model, TOKENS), expected)


@pytest.mark.parametrize("is_tied", [True, False])
def test_gemma3_beside_a_vision_tower_with_an_adapter_for_both(tmp_path, is_tied):
    save_with_vision_tower(tmp_path / "both", is_tied)
    assert_matches(tmp_path / "both")

    adapter = save_adapter(tmp_path / "adapters/a", tmp_path / "both", target_modules=["q_proj"])
    with LLM(tmp_path / "both", lora_dir=adapter.parent) as llm:
        base, adapted = llm.generate([TOKENS[:30]] * 2, greedy(1, logprobs=1), model=["", "a"])
    theirs = oracle_logits(adapted_oracle(tmp_path / "both", adapter), TOKENS[:30])[-1]
    assert adapted.logprobs[0].logprob == pytest.approx(
        theirs.log_softmax(0).max().item(), abs=1e-4
    )
    assert adapted.logprobs != base.logprobs


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types must be a list of 2"),
        (
            "gemma3",
            {"layer_types": ["linear_attention"] * 2},
            "layer type 'linear_attention' is not",
        ),
        (
            "gemma3",
            {"rope_scaling": {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6}},
            "RoPE type 'longrope' is not supported",
        ),
        ("qwen3-moe", {"num_experts_per_tok": 6}, "num_experts_per_tok must be 5 at most"),
        ("phi3-longrope", {"head_dim": 18}, "short_factor must be a list of 6 numbers"),
        ("mistral", {"sliding_window": -1}, "sliding_window must be a positive int"),
        ("llama2", {"is_causal": False}, "is_causal False is not supported"),
        ("mixtral", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config is not"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention True is"),
        ("granite", {"logits_scaling": 0}, "logits_scaling must be a positive float"),
        ("granite4", {"layer_types": ["attention", "mamba"]}, "layer 1 is a mamba layer"),
        ("granite4", {"position_embedding_type": "alibi"}, "position_embedding_type 'alibi' is"),
        ("glm4-moe", {"n_group": 5}, "n_group must be a divisor of the 12 experts"),
        ("glm4-moe", {"topk_group": 5}, "topk_group must be 4 at most"),
        ("glm4-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok must be 6 at most"),
    ],
)
def test_what_a_family_cannot_do_is_refused(name, change, message, tmp_path):
    save_checkpoint(tmp_path, **FAMILIES[name])
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(NanoserveError, match=f"config.json: {message}"):
        LLM(tmp_path, model_impl="native")
