"""Model families and checkpoint formats, against transformers on small random checkpoints."""

import random
import shutil
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close

from nanoserve import LLM, NanoserveError, SamplingParams
from nanoserve.kernels.cpu.library import usable_instruction_sets
from nanoserve.worker.distributed.shards import shard_heads
from nanoserve.worker.models.mlp import FeedForward
from nanoserve.worker.models.moe import MixtureOfExperts
from tests.support.checkpoints import (
    VOCAB_SIZE,
    edit_json,
    edit_weights,
    oracle,
    oracle_greedy,
    oracle_logits,
    save_checkpoint,
)
from tests.support.local import all_logits, answers_despite_failures, greedy

TOKENS = random.Random(0).choices(range(VOCAB_SIZE), k=400)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "llama": {"family": "llama"},
    "llama-biases-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama3-rope": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    "qwen2": {"family": "qwen2", "num_key_value_heads": 1},
    "qwen3": {"family": "qwen3", "head_dim": 32, "shard_size": "50KB"},
}


def assert_matches_transformers(model, **settings):
    assert_close(
        all_logits(model, TOKENS, **settings),
        oracle_logits(oracle(model), TOKENS),
        rtol=0,
        atol=5e-4,
    )


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_on_every_back_end(name, tmp_path):
    model = save_checkpoint(tmp_path, **MODELS[name])
    for kernels in *usable_instruction_sets(), "reference":
        assert_matches_transformers(model, cpu_kernels=kernels)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("llama-biases-tied", 2),
        ("qwen2", 2),
        ("qwen3", 2),
        pytest.param("llama", 4, marks=pytest.mark.slow),
    ],
)
def test_ranks_with_uneven_or_replicated_heads_match_transformers(name, ranks, tmp_path, capfd):
    model = save_checkpoint(tmp_path, **MODELS[name])
    prompts = [TOKENS[:70], TOKENS[100:103]]
    with LLM(model, tensor_parallel_size=ranks, max_num_batched_tokens=32) as llm:
        answers = [answer.token_ids for answer in llm.generate(prompts, greedy(24))]
        capfd.readouterr()
    assert capfd.readouterr().err == "", "a clean close logs nothing"
    assert answers == oracle_greedy(oracle(model), prompts, 24)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (15, 5), (8, 8), (14, 2), (6, 1)])
def test_every_head_lands_on_one_rank_beside_its_kv_head(heads, kv_heads):
    for size in range(1, heads + 1):
        shards = [shard_heads(heads, kv_heads, rank, size) for rank in range(size)]
        assert [head for query, _ in shards for head in query.part] == list(range(heads))
        for query, kv in shards:
            assert len(query.part) % len(kv.part) == 0
            assert {head // (heads // kv_heads) for head in query.part} == set(kv.part)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_checkpoints_are_as_accurate_as_in_transformers(dtype, tmp_path):
    model = save_checkpoint(tmp_path, "qwen3", dtype)
    assert_matches_transformers(model, dtype="float32")
    truth = oracle_logits(oracle(model), TOKENS)
    theirs = (oracle_logits(oracle(model, dtype), TOKENS) - truth).norm()
    for kernels in *usable_instruction_sets(), "reference":
        assert (
            0.05 * theirs
            < (all_logits(model, TOKENS, cpu_kernels=kernels) - truth).norm()
            <= theirs
        )


@pytest.mark.parametrize(
    "scaling",
    [None, {"type": "linear", "factor": 4}, LLAMA3_ROPE],
    ids=["none", "linear", "llama3"],
)
def test_a_config_from_transformers_4(scaling, model_copy):
    old_names = {"rope_theta": 777, "rope_scaling": scaling, "torch_dtype": "float32"}
    edit_json(
        model_copy / "config.json", remove=["rope_parameters", "dtype", "head_dim"], **old_names
    )
    assert_matches_transformers(model_copy)


def test_a_tied_config_with_an_output_layer_of_its_own(model_copy):
    edit_json(model_copy / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(model_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(model_copy, tiny_model, encoding):
    for path in [*model_copy.glob("*.json"), *model_copy.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    chat = [{"role": "user", "content": "hi"}]
    ours, theirs = (LLM(model).chat(chat, greedy(8))[0] for model in (model_copy, tiny_model))
    assert (ours.token_ids, ours.usage) == (theirs.token_ids, theirs.usage)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def without_tensor(name):
    return lambda folder: edit_weights(folder, lambda tensors: tensors.pop(name))


def cut(filename):
    return lambda folder: (folder / filename).write_bytes((folder / filename).read_bytes()[:-9])


def without_file(filename):
    return lambda folder: (folder / filename).unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (config(architectures=["GPT2LMHeadModel"]), "model_type 'llama' is that of another model"),
        (config(architectures=["LlamaModel"]), "'LlamaModel' is not supported: it is not a causal"),
        (config(rope_parameters={"rope_type": "novel"}), "RoPE type 'novel' is not supported"),
        (config(hidden_act="gelu"), "hidden_act 'gelu' is not supported"),
        (config(quantization_config={"bits": 4}), "quant_method None is not supported"),
        (config(hidden_size="72"), "config.json: hidden_size must be a positive int, not '72'"),
        (config(vocab_size=None), "vocab_size is missing"),
        (config(num_key_value_heads=4), "6 heads of size 12 cannot share 4 KV heads"),
        (config(intermediate_size=100), r"gate_proj.weight is \[101, 72\]; .* implies \[100, 72\]"),
        (config(num_hidden_layers=10**9), "too little memory: the weights need"),
        (config(eos_token_id="two"), "eos_token_id must be a list of integers"),
        (without_tensor("lm_head.weight"), "tensor lm_head.weight is missing"),
        (without_file("model.safetensors"), "model.safetensors is missing"),
        (without_file("tokenizer.json"), "tokenizer.json is missing"),
        (without_file("config.json"), "config.json is missing"),
        (cut("model.safetensors"), "cannot read model.safetensors"),
        (cut("tokenizer.json"), "cannot read tokenizer.json"),
        (cut("config.json"), "config.json is not valid JSON"),
    ],
)
def test_a_bad_checkpoint_is_refused_in_one_line(model_copy, damage, message):
    damage(model_copy)
    with pytest.raises(NanoserveError, match=message) as caught:
        LLM(model_copy)
    assert "\n" not in str(caught.value)


def test_dummy_weights_need_only_a_config(tiny_model, tmp_path):
    shutil.copy(f"{tiny_model}/config.json", tmp_path)
    [answer] = LLM(tmp_path, load_format="dummy").generate("5 17", greedy(8))
    assert answer.text == "".join(f" {token}" for token in answer.token_ids)
    assert (answer.usage.prompt_tokens, len(answer.token_ids)) == (2, 8)


def test_output_rows_that_the_tokenizer_lacks_are_never_drawn(tmp_path):
    llm = LLM(save_checkpoint(tmp_path, vocab_size=1000))
    [answer] = llm.generate("a", SamplingParams(max_tokens=500, ignore_eos=True, seed=0))
    assert max(answer.token_ids) < VOCAB_SIZE


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_request_that_meets_nan_fails_alone(model_copy, kernels):
    edit_weights(model_copy, lambda tensors: tensors["model.embed_tokens.weight"][:, 0].zero_())
    [expected] = LLM(model_copy).generate([1, 2], greedy(20))
    bad = next(token for token in range(3, 256) if token not in expected.token_ids)

    def overflow_on_that_token(tensors):
        """Only it has a first feature, which the first layer then scales past any float."""
        tensors["model.embed_tokens.weight"][bad, 0] = 100
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    edit_weights(model_copy, overflow_on_that_token)
    llm = LLM(model_copy, cpu_kernels=kernels, num_kvcache_blocks=4)
    failed, neighbour = answers_despite_failures(
        llm.generate, [[1, *[bad] * 30], [1, 2]], greedy(20)
    )
    assert (failed.finish_reason, failed.error.reason, failed.token_ids) == (
        "error",
        "NOT_FINITE",
        [],
    )
    assert neighbour.token_ids == expected.token_ids
    assert llm.generate([1, 2], greedy(20))[0].token_ids == expected.token_ids  # on its blocks


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_last_mlp_runs_only_for_sampled_tokens(family, tmp_path, monkeypatch):
    model = save_checkpoint(tmp_path, family=family)
    rows_by_layer = defaultdict(list)
    mlp_class = MixtureOfExperts if family == "qwen3_moe" else FeedForward
    run_mlp = mlp_class.__call__

    def count_rows(mlp, x, batch):
        rows_by_layer[mlp.name].append(len(x))
        return run_mlp(mlp, x, batch)

    def answer(**options):
        rows_by_layer.clear()
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=5, **options)
        return [each.logprobs for each in llm.generate([TOKENS[:150], TOKENS[200:240]], params)]

    with LLM(model, max_num_batched_tokens=100) as llm:
        monkeypatch.setattr(mlp_class, "__call__", count_rows)
        shortened = answer()
        assert list(rows_by_layer.values()) == [[100, 90], [2]]
        # Prompt logprobs need every row.
        assert answer(prompt_logprobs=0) == shortened
        assert list(rows_by_layer.values()) == [[100, 90], [100, 90]]
