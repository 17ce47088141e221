"""Whole models on the Triton kernels, through the runner's buckets, padding and static buffers."""

import random
from unittest.mock import patch

import pytest
import torch

from nanoserve import LLM, SamplingParams
from nanoserve.protos.worker_pb2 import StepTimings
from nanoserve.worker import warmup
from nanoserve.worker.device.usage import UsageMeter
from tests.gpu.target import (
    FULL_SIZE,
    HALF,
    IS_REHEARSAL,
    ON_GPU,
    SETTINGS,
    WORKER_SETTINGS,
    needs_full_size,
    needs_gpu,
    needs_real_kernels,
)
from tests.support.adapters import adapted_oracle, save_adapter
from tests.support.checkpoints import (
    assert_greedy,
    copy_checkpoint,
    edit_weights,
    oracle,
    oracle_greedy,
    oracle_logits,
    save_checkpoint,
)
from tests.support.local import all_logits, greedy, make_drafts_free

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.usefixtures("short_warm_up"),
]

RNG = random.Random(0)
PROMPTS = [RNG.choices(range(256), k=length) for length in (3, 60, 1, 17, 5)]
HALF_NAME = str(HALF).removeprefix("torch.")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return save_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3", attention_bias=True, **shape)


def generate(model, **settings):
    """Generates greedy and sampled answers that end one by one, to pad batches of 5 down to 1."""
    params = [
        SamplingParams(max_tokens=4 + i, temperature=i % 2, top_k=20, seed=i, ignore_eos=True)
        for i in range(len(PROMPTS))
    ]
    with LLM(model, **settings) as llm:
        answers = llm.generate(PROMPTS, params) + llm.generate(PROMPTS[1], greedy(3))
    assert answers[-1].usage.cached_tokens == 48
    return [answer.token_ids for answer in answers]


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_fp32_tokens_equal_the_reference(model, enforce_eager):
    expected = generate(model, cpu_kernels="reference")
    assert generate(model, enforce_eager=enforce_eager, **SETTINGS) == expected


@pytest.mark.usefixtures("graphs")
def test_graphs_equal_eager_steps_in_16_bits(model):
    """These steps have no padding tokens, so both paths run the very same kernels."""
    prompts = [PROMPTS[1][:13], PROMPTS[0]]
    num_steps = 50 if FULL_SIZE else 3
    # Prompt logprobs make an eager prefill run its last MLP for every token, as a graph does.
    params = greedy(num_steps, logprobs=0, prompt_logprobs=0)

    def run(enforce_eager):
        """Returns the answers, and how often the model's Python code ran to produce them."""
        with LLM(model, dtype=HALF_NAME, enforce_eager=enforce_eager, **SETTINGS) as llm:
            runner = llm._engine._executor._runner
            kernels = runner._loaded.kernels
            with patch.object(kernels, "embed", wraps=kernels.embed) as embed:
                answers = llm.generate(prompts, params)
            assert bool(runner._forward._replays) != enforce_eager
        return [(each.token_ids, each.logprobs) for each in answers], embed.call_count

    replayed, calls_when_replayed = run(enforce_eager=False)
    eager, calls_when_eager = run(enforce_eager=True)
    assert replayed == eager
    assert calls_when_eager == num_steps
    if not IS_REHEARSAL:  # A rehearsal computes on the host, so it has nothing to replay.
        assert calls_when_replayed == 0


@pytest.mark.usefixtures("graphs")
def test_replayed_steps_with_experts_equal_transformers(tmp_path):
    """Each replay has another routing than its capture had, and some have padding tokens."""
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2}
    model = save_checkpoint(tmp_path, "glm4_moe", moe_intermediate_size=20, **experts)
    prompts = [PROMPTS[0], PROMPTS[2], PROMPTS[4]]
    count = 40 if FULL_SIZE else 2
    with LLM(model, **SETTINGS) as llm:
        answers = llm.generate(prompts, greedy(count))
        assert llm._engine._executor._runner._forward._replays
    theirs = oracle(model)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(theirs, prompt, answer.token_ids, tolerance=1e-3)


@needs_full_size
def test_long_prompts_join_a_running_batch(tmp_path):
    """A GPU's default token budget brings in the largest graphs, and split attention."""
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    model = save_checkpoint(tmp_path, "qwen3", max_position_embeddings=4096, **shape)
    prompts = [RNG.choices(range(256), k=length) for length in (3000, *range(1, 1200, 40))]
    limits = {"max_num_seqs": 20, "max_num_batched_tokens": 8192, "max_seq_len": 4096}
    with LLM(model, **SETTINGS | limits) as llm:
        answers = llm.generate(prompts, [greedy(20 - i % 17) for i in range(len(prompts))])
    theirs = oracle(model)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(theirs, prompt, answer.token_ids, tolerance=1e-3)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_adapters_equal_peft(model, tmp_path, enforce_eager):
    """The base model's answer is the longest, so its last steps have no adapter."""
    oracles = {"": oracle(model)}
    targets = {"a": "all-linear", "b": r".*(_proj|embed_tokens|lm_head)"}
    for seed, name in enumerate("ab"):
        adapter = save_adapter(tmp_path / name, model, seed, target_modules=targets[name])
        oracles[name] = adapted_oracle(model, adapter)
    prompts = [PROMPTS[0], PROMPTS[3], PROMPTS[4]]
    counts = [4, 2, 3]
    with LLM(
        model, lora_dir=tmp_path, max_lora_rank=16, enforce_eager=enforce_eager, **SETTINGS
    ) as llm:
        answers = llm.generate(prompts, list(map(greedy, counts)), model=list(oracles))
    for theirs, prompt, answer in zip(oracles.values(), prompts, answers, strict=True):
        assert_greedy(theirs, prompt, answer.token_ids, tolerance=1e-3)


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_speculation_equals_transformers(model, drafter, tmp_path, monkeypatch):
    if not ON_GPU:  # Timing would take the interpreter minutes, and the times are replaced below.
        monkeypatch.setattr(warmup, "measure_step_timings", lambda *_: StepTimings())
    draft = copy_checkpoint(model, tmp_path)
    edit_weights(draft, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][:9].zero_())
    source = draft if drafter == "model" else drafter
    # With one token far likelier than the rest, the answer repeats itself.
    prompts = [[7, 7], PROMPTS[4]]
    count = 40 if FULL_SIZE else 7
    params = [greedy(count, logit_bias={7: 100}), greedy(count)]
    with LLM(model, speculative_model=source, **SETTINGS) as llm:
        drafted = make_drafts_free(llm)
        answers = llm.generate(prompts, params)
    assert answers[0].token_ids == [7] * count
    assert_greedy(oracle(model), prompts[1], answers[1].token_ids, tolerance=1e-3)
    assert any(chunk.num_accepted for chunk in drafted)


def test_16_bit_logits_are_about_as_accurate_as_in_transformers(model):
    truth = oracle_logits(oracle(model), PROMPTS[1])
    theirs = oracle_logits(oracle(model, HALF), PROMPTS[1]) - truth
    ours = all_logits(
        model, PROMPTS[1], dtype=HALF_NAME, **SETTINGS | {"max_num_batched_tokens": 60}
    )
    assert (ours - truth).norm() <= 1.1 * theirs.norm()


@pytest.mark.usefixtures("graphs")
def test_quantized_weights_and_an_fp8_cache_stay_close_to_transformers(model):
    truth = oracle_logits(oracle(model), PROMPTS[4])
    settings = SETTINGS | {"quantization": "int8", "kv_cache_dtype": "fp8", "dtype": HALF_NAME}
    ours = all_logits(model, PROMPTS[4], **settings | {"max_num_batched_tokens": 5})
    assert 0.02 < (ours - truth).norm() / truth.norm() < 0.1


def test_flash_attn_picks_tokens_that_transformers_finds_likeliest(model, flash_attn):
    settings = SETTINGS | {"attention_backend": "flash-attn", "dtype": HALF_NAME}
    # The doubles read tensors on the host, which a CUDA graph cannot hold.
    with LLM(model, enforce_eager=ON_GPU and flash_attn != "installed", **settings) as llm:
        answers = llm.generate(PROMPTS[:3], greedy(5))
    for prompt, answer in zip(PROMPTS, answers, strict=False):
        assert_greedy(oracle(model), prompt, answer.token_ids, 100 * torch.finfo(HALF).eps)


@needs_real_kernels  # A rehearsal does not reach into worker processes.
@pytest.mark.parametrize("setting", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_and_two_stages_equal_transformers(model, setting):
    """The ranks use NCCL if there are two GPUs, and otherwise gloo."""
    pytest.importorskip("zmq")
    prompts = [PROMPTS[0], PROMPTS[3], PROMPTS[2]]
    with LLM(model, **WORKER_SETTINGS | {setting: 2}) as llm:
        answers = llm.generate(prompts, greedy(4))
    assert [each.token_ids for each in answers] == oracle_greedy(oracle(model), prompts, 4)


def test_a_small_difference_between_biases_counts_on_16_bit_logits(model):
    """Two tokens are pushed far above the rest, where 16 bits could not tell their logits apart."""
    with LLM(model, dtype=HALF_NAME, **SETTINGS) as llm:
        [answer] = llm.generate(PROMPTS[0], greedy(1, logprobs=2))
        first, second = answer.logprobs[0].top
        level = 90 - (first.logprob - second.logprob)
        for margin, winner in (-0.001, first), (0.001, second):
            params = greedy(1, logit_bias={first.token_id: level, second.token_id: 90 + margin})
            assert llm.generate(PROMPTS[0], params)[0].token_ids == [winner.token_id]


def test_penalties_grammars_and_logprobs_equal_the_reference(model):
    options = [
        {"repetition_penalty": 3, "presence_penalty": 1, "logit_bias": {5: 4}, "min_tokens": 2},
        {"regex": "[a-z]{2}é", "logprobs": 2},
        {"prompt_logprobs": 1},
    ]
    params = [SamplingParams(max_tokens=5, seed=1, **each) for each in options]
    results = []
    for settings in SETTINGS, {"cpu_kernels": "reference"}:
        with LLM(model, **settings) as llm:
            llm._engine._executor.max_in_flight = 2  # as on a GPU
            answers = llm.generate([PROMPTS[0], PROMPTS[2], PROMPTS[4]], params)
        logprobs = [x.logprob for each in answers for x in (*each.logprobs, *each.prompt_logprobs)]
        results.append(([each.token_ids for each in answers], logprobs))
    assert results[0] == (results[1][0], pytest.approx(results[1][1], abs=1e-3))


def test_closing_one_llm_leaves_the_graphs_of_another_whole(model):
    settings = {"dtype": HALF_NAME, **SETTINGS}
    with LLM(model, **settings) as kept:
        [before] = kept.generate(PROMPTS[0], greedy(3, logprobs=0))
        LLM(model, **settings).close()
        [after] = kept.generate(PROMPTS[0], greedy(3, logprobs=0))
    assert after.logprobs == before.logprobs


def test_a_profile_times_the_device(model):
    with LLM(model, profile=True, **SETTINGS) as llm:
        llm.generate(PROMPTS[0], greedy(3))
    summary = llm.profiler.summary()
    assert all(
        0 < summary.stage_seconds[name] < summary.busy_seconds for name in ("decode", "sample")
    )
    assert summary.peak_bytes > summary.weight_bytes


@needs_gpu
def test_nvml_reports_the_devices_usage():
    pytest.importorskip("pynvml")
    held = torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
    meter = UsageMeter(0, held.device, num_threads=1)
    meter.read()
    assert held.nbytes < meter.latest.memory_bytes < meter.latest.memory_limit_bytes
    assert meter.latest.HasField("utilization")
