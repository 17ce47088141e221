"""int8 weights and KV cache at work, and checkpoints that the compressed-tensors library wrote."""

import json
import random

import pytest
import torch

from nanoserve import LLM, NanoserveError
from nanoserve.common.cluster.protocol import numerics_key
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.scheduler_svc.server.membership import first_difference
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    copy_checkpoint,
    edit_json,
    edit_weights,
    oracle,
    oracle_logits,
    save_checkpoint,
)
from tests.support.int8 import ROUNDING, assert_same_weights, relative_error
from tests.support.local import all_logits, greedy
from tests.support.quantizers import write_compressed

TOKENS = random.Random(0).choices(range(256), k=70)
BOTH = {"quantization": "int8", "kv_cache_dtype": "int8"}
INT8 = {"num_bits": 8, "type": "int"}
SCHEMES = {
    "W8A8": {"W8A8": ["Linear"]},
    "W8A16": {"W8A16": ["Linear"]},
    "static": {
        "g": {
            "targets": ["Linear"],
            "weights": {**INT8, "strategy": "tensor"},
            "input_activations": {**INT8, "strategy": "tensor"},
        }
    },
    "groups-of-16": {
        "g": {"targets": ["Linear"], "weights": {**INT8, "strategy": "group", "group_size": 16}}
    },
    "only-some": {"W8A8": ["re:.*(q|down)_proj"]},
}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Two ranks cut the second of three groups of 128 in two."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 64}
    save_checkpoint(folder, **sizes, num_attention_heads=2, num_key_value_heads=2)

    def rescale(tensors):
        for name, tensor in tensors.items():
            tensor *= 1 if "norm" in name else 0.4
            if "proj" in name:  # so that a scale in the wrong place shows
                tensor *= torch.linspace(0.3, 1.5, tensor.shape[1])
            tensor *= 100 if "up_proj" in name else 0.01 if "down_proj" in name else 1

    edit_weights(folder, rescale)
    return str(folder)


@pytest.fixture(scope="module")
def published(wide_model, tmp_path_factory):
    folders = {name: copy_checkpoint(wide_model, tmp_path_factory.mktemp(name)) for name in SCHEMES}
    for name, folder in folders.items():
        write_compressed(folder, SCHEMES[name])
    return folders


def limits_of(llm):
    return llm._engine.scheduler.limits


def prompt_logprobs(model, **settings):
    with LLM(model, **settings) as llm:
        [answer] = llm.generate([TOKENS], greedy(1, prompt_logprobs=0))
    return torch.tensor([each.logprob for each in answer.prompt_logprobs[1:]])


@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"kv_cache_dtype": "int8"}], ids=str
)
def test_logits_stay_close(wide_model, settings):
    exact = oracle_logits(oracle(wide_model), TOKENS)
    for kernels in *usable_instruction_sets(), "reference":
        ours = all_logits(wide_model, TOKENS, cpu_kernels=kernels, **settings)
        assert 1e-3 < relative_error(ours, exact) < ROUNDING


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
def test_logits_stay_close_on_the_interpreted_triton_kernels(wide_model):
    ours = all_logits(wide_model, TOKENS[:5], attention_backend="triton", max_num_seqs=1, **BOTH)
    assert 1e-3 < relative_error(ours, oracle_logits(oracle(wide_model), TOKENS[:5])) < ROUNDING


def test_memory_and_the_fingerprint(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 512, "head_dim": 64, "vocab_size": 4096}
    model = save_checkpoint(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=True, **sizes)
    plain, weights, cache = (
        limits_of(LLM(model, **own)) for own in ({}, *({k: v} for k, v in BOTH.items()))
    )
    assert 0.5 < weights.weight_bytes / plain.weight_bytes < 0.51
    assert plain.kv_bytes_per_token / cache.kv_bytes_per_token > 1.88
    assert "quantization differs" in first_difference(numerics_key(plain), numerics_key(weights))
    assert "kv_cache_dtype differs" in first_difference(numerics_key(plain), numerics_key(cache))


def test_an_answer_is_the_same_in_any_batch(tiny_model):
    prompts, params = [TOKENS[i:] for i in range(0, 69, 4)], greedy(9, logprobs=1)
    llm = LLM(tiny_model, **BOTH)
    alone = [llm.generate([prompt], params)[0].logprobs for prompt in prompts]
    crowded = LLM(tiny_model, **BOTH, num_kvcache_blocks=12, max_num_batched_tokens=37)
    assert [each.logprobs for each in crowded.generate(prompts, params)] == alone
    assert crowded._engine.scheduler.num_preemptions


def test_an_adapter_on_int8_weights(wide_model, tmp_path):
    adapter = save_adapter(tmp_path / "a", wide_model)
    variant = {"adapter": "a", "adapter_digest": AdapterFiles(tmp_path).digest("a")}
    ours = all_logits(wide_model, TOKENS, variant, lora_dir=tmp_path, **BOTH)
    adapted = oracle_logits(adapted_oracle(wide_model, adapter), TOKENS)
    assert relative_error(ours, adapted) < ROUNDING
    assert relative_error(oracle_logits(oracle(wide_model), TOKENS), adapted) > 3 * ROUNDING


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_library_s_checkpoints_open(wide_model, published, scheme):
    assert_same_weights(published[scheme], TOKENS, dequantize=True)
    share = limits_of(LLM(published[scheme])).weight_bytes / limits_of(LLM(wide_model)).weight_bytes
    low, high = {"groups-of-16": (0.4, 0.5), "only-some": (0.7, 0.9)}.get(scheme, (0.25, 0.4))
    assert low <= share <= high


@pytest.mark.parametrize("scheme", ["W8A8", "static"])
def test_older_spellings_open(published, scheme, tmp_path):
    model = copy_checkpoint(published[scheme], tmp_path)
    config = json.loads((model / "config.json").read_text())["quantization_config"]
    older = config | {"quantization_status": "frozen"}
    edit_json(model / "config.json", remove=["quantization_config"], compression_config=older)
    edit_weights(model, lambda t: t.update({k: v.squeeze() for k, v in t.items() if "scale" in k}))
    assert torch.equal(all_logits(model, TOKENS), all_logits(published[scheme], TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W8A16", None])
def test_two_ranks(wide_model, published, scheme):
    model, exact = published.get(scheme, wide_model), prompt_logprobs(wide_model)
    errors = [
        (prompt_logprobs(model, tensor_parallel_size=ranks, **BOTH) - exact).abs().mean()
        for ranks in (1, 2)
    ]
    assert errors[1] < 1.5 * errors[0] < ROUNDING


def scheme(**changes):
    def edit(config):
        group = next(iter(config["config_groups"].values()))
        group["weights"] |= changes
        return config | changes

    def damage(folder):
        stored = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=edit(stored))

    return damage


def scale(change):
    name = "model.layers.1.mlp.down_proj.weight_scale"

    def edit(tensors):
        if (changed := change(tensors.pop(name))) is not None:
            tensors[name] = changed.contiguous()

    return lambda folder: edit_weights(folder, edit)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (scheme(quant_method="hqq"), "config.json: quantization_config: quant_method 'hqq'"),
        (scheme(num_bits=16), "num_bits 16 is not supported"),
        (scheme(num_bits=4), "weight' holds a value that does not fit in 4 bits"),
        (scheme(type="codebook"), "type 'codebook' is not supported"),
        (scheme(symmetric=False), "weight_zero_point is missing"),
        (scheme(actorder="group"), "weight_g_idx is missing"),
        (scheme(strategy="token"), "strategy 'token' is not supported"),
        (scheme(transform_config={"a": 1}), "transform_config is not supported"),
        (scheme(config_groups=[]), "config_groups must be a dict"),
        (scale(lambda _: None), "down_proj.weight_scale is missing"),
        (scale(lambda each: each[1:]), r"model.safetensors: .*weight_scale is \[127, 1\]"),
        (scale(lambda each: each / 0), "weight_scale' holds a value that is not finite"),
        (lambda f: edit_json(f / "config.json", remove=["quantization_config"]), "not say how"),
    ],
)
def test_what_cannot_be_read_is_named(published, tmp_path, damage, message):
    damage(model := copy_checkpoint(published["W8A8"], tmp_path))
    with pytest.raises(NanoserveError, match=message):
        LLM(model)
