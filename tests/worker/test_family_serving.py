"""Each family as it is served: chunked, cached, preempted, recovered, sharded and adapted."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loaded_model import LoadedModel
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import assert_answers_match, edit_json, oracle, save_checkpoint
from tests.support.forked import Crash, forked_cluster
from tests.support.local import ONE_TOKEN_A_STEP, greedy, make_drafts_free
from tests.worker.test_families import FAMILIES, TOKENS, WITH_EXPERTS, is_longrope

# With their answers, all pass the sliding window. None crosses longrope's limit of 64 tokens, so
# one pass of the oracle gives the logits of a whole answer.
PROMPTS = [TOKENS[:70], TOKENS[100:103], TOKENS[200:220]]
PARAMS = greedy(30, logprobs=1)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        name: save_checkpoint(tmp_path_factory.mktemp("family"), **options)
        for name, options in FAMILIES.items()
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_in_chunks_from_the_prefix_cache_and_after_preemption(checkpoints, name):
    sizes = {"max_num_batched_tokens": 32, "num_kvcache_blocks": 7}
    with LLM(checkpoints[name], **sizes, **ONE_TOKEN_A_STEP) as llm:
        [cold] = llm.generate(PROMPTS[0], PARAMS)
        answers = llm.generate(PROMPTS, PARAMS)
        assert llm._engine.scheduler.num_preemptions > 0
    assert (cold.usage.cached_tokens, answers[0].usage.cached_tokens) == (0, 64)
    assert_answers_match(oracle(checkpoints[name]), [PROMPTS[0], *PROMPTS], [cold, *answers])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "stages"),
    # Three ranks get experts' shards of different sizes.
    [*((name, 2, 2) for name in FAMILIES), ("glm4-moe", 3, 1)],
)
def test_on_ranks_and_stages_through_a_crash(checkpoints, name, ranks, stages, tmp_path):
    # The families take turns, so that each worker is the lost one in some test.
    crash = Crash(tmp_path, rank=list(FAMILIES).index(name) % (ranks * stages), step=20)
    sizes = {"tensor_parallel_size": ranks, "pipeline_parallel_size": stages}
    sizes["max_num_batched_tokens"] = 32
    with (
        forked_cluster(checkpoints[name], crash, **sizes, **ONE_TOKEN_A_STEP) as client,
        ThreadPoolExecutor() as pool,
    ):
        answers = list(pool.map(client.generate, PROMPTS, [PARAMS] * len(PROMPTS)))
    assert crash.has_happened
    assert_answers_match(oracle(checkpoints[name]), PROMPTS, answers)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered")  # a sigmoid of 0
@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles where there is a GPU")
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.usefixtures("quick_interpreter")
def test_on_the_interpreted_triton_kernels(checkpoints, name):
    """The first prompt takes two chunks. The second is cached but for one token, as in decoding."""
    model = checkpoints[name]
    num_cached = 64 if is_longrope(model) else 32
    prompts = [TOKENS[: num_cached + 2], TOKENS[: num_cached + 1]]
    sizes = {"max_num_batched_tokens": num_cached - 3, "max_num_seqs": 1}
    with LLM(model, attention_backend="triton", **sizes) as llm:
        answers = llm.generate(prompts, greedy(1, logprobs=1))
    assert [each.usage.cached_tokens for each in answers] == [0, num_cached]
    assert_answers_match(oracle(model), prompts, answers)


@pytest.mark.parametrize("name", ["qwen3-moe", "qwen2-moe", "glm4-moe"])
def test_an_experts_sum_is_the_same_in_any_batch(checkpoints, name):
    llm = LLM(checkpoints[name], num_kvcache_blocks=64)
    prompts, params = [TOKENS[i : i + 3 + i] for i in range(12)], greedy(8, logprobs=1)
    alone = [llm.generate(each, params)[0].logprobs for each in prompts]
    assert [answer.logprobs for answer in llm.generate(prompts, params)] == alone


@pytest.mark.parametrize(
    ("name", "draft"), [("granite-shared", "granite-shared"), ("gemma2", "glm4-moe")]
)
def test_with_a_draft_model(checkpoints, name, draft):
    with LLM(checkpoints[name], speculative_model=checkpoints[draft]) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(PROMPTS, PARAMS)
    assert drafted
    assert_answers_match(oracle(checkpoints[name]), PROMPTS, answers)


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "granite4"])
def test_the_memory_estimate_counts_every_matrix_that_dummy_weights_load(checkpoints, name):
    stored = load_file(f"{checkpoints[name]}/model.safetensors")
    settings = Settings(model=checkpoints[name], load_format="dummy", cpu_kernels="reference")
    loaded = LoadedModel(settings, RankGroup())
    matrices = {key: tensor for key, tensor in stored.items() if tensor.dim() > 1}
    assert loaded.parts.matrix_names.keys() == matrices.keys()
    num_values = sum(matrix.numel() for matrix in matrices.values())
    assert loaded.config.num_parameters == pytest.approx(num_values, rel=0.02)  # but for routers


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gemma2", "all-linear"),
        ("granite4", "all-linear"),
        ("granite-shared", ["v_proj", "shared_mlp.input_linear", "shared_mlp.output_linear"]),
        ("qwen2-moe", ["v_proj", "shared_expert.up_proj", "shared_expert.down_proj"]),
    ],
)
def test_an_adapter_for_attention_and_the_shared_expert(checkpoints, name, targets, tmp_path):
    model = checkpoints[name]
    adapter = save_adapter(tmp_path / "a", model, target_modules=targets)
    assert any("mlp" in key for key in load_file(adapter / "adapter_model.safetensors"))
    with LLM(model, lora_dir=tmp_path) as llm:
        base, adapted = llm.generate([PROMPTS[2]] * 2, greedy(8, logprobs=1), model=["", "a"])
    assert_answers_match(oracle(model), [PROMPTS[2]], [base])
    assert_answers_match(adapted_oracle(model, adapter), [PROMPTS[2]], [adapted])


def test_an_adapter_for_routed_experts_or_a_gate_is_refused(checkpoints, tmp_path):
    model = checkpoints["qwen2-moe"]
    stacked = ["mlp.experts.down_proj"]
    save_adapter(tmp_path / "stacked", model, target_modules=[], target_parameters=stacked)
    messages = {"stacked": "target_parameters is not supported"}
    # With transformers 4, these were linear layers, which PEFT adapted like any other.
    for module, outputs in {"experts.1.up_proj": 36, "gate": 5, "shared_expert_gate": 1}.items():
        adapter = save_adapter(tmp_path / f"old-{outputs}", model, target_modules=["q_proj"])
        edit_json(adapter / "adapter_config.json", target_modules=["q_proj", module])
        tensors = load_file(adapter / "adapter_model.safetensors")
        prefix = f"base_model.model.model.layers.1.mlp.{module}"
        tensors[f"{prefix}.lora_A.weight"] = torch.ones(4, 72)
        tensors[f"{prefix}.lora_B.weight"] = torch.ones(outputs, 4)
        save_file(tensors, adapter / "adapter_model.safetensors")
        messages[adapter.name] = f"'layers.1.mlp.{module}' is not a layer .* that takes adapters"
    with LLM(model, lora_dir=tmp_path) as llm:
        for adapter_name, message in messages.items():
            with pytest.raises(NanoserveError, match=message):
                llm.generate(PROMPTS[1], greedy(1), model=adapter_name)
