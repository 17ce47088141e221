"""What the host asks of a GPU in each kind of step, counted on the meta device."""

import random
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock, patch

import pytest
import torch

from nanoserve.common.cluster.protocol import DRAFT_TOKEN, PENDING_TOKEN
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.common.config.settings import Settings
from nanoserve.kernels.batch import BatchShape
from nanoserve.kernels.gpu.backend import TritonKernels
from nanoserve.kernels.gpu.chip import Chip
from nanoserve.kernels.gpu.graphs import graph_shape
from nanoserve.kernels.interface import WARMUP_ROW_COUNTS
from nanoserve.protos.worker_pb2 import Plan
from nanoserve.worker import warmup
from nanoserve.worker.device.memory import measure_cache_budget
from tests.gpu import production
from tests.gpu.dry_run import MetaGpu, dry_runner, own_launches, traffic
from tests.gpu.variants import CHIPS
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_checkpoint
from tests.support.forms import random_form
from tests.support.hybrid_families import save_hybrid
from tests.support.pooling_models import save_encoder, save_pooling_decoder

H100 = CHIPS["sm_90"]
LIMITS = {"max_num_seqs": 5, "max_num_batched_tokens": 70}
LAYERS = 2  # of the tiny model


def plan_of(*token_counts, admission=None, **fields):
    """Returns a plan in which every sequence is admitted, gets a new block, and samples."""
    slots = range(len(token_counts))
    usual = {
        "admissions": [{"slot": slot, **(admission or {})} for slot in slots],
        "table_changes": [{"slots": slots, "indices": [0] * len(slots), "block_ids": slots}],
        "slots": slots,
        "start_positions": [0] * len(slots),
        "token_counts": token_counts,
        "should_sample": [True] * len(slots),
        # A token that is still being sampled takes three launches to fill in.
        "token_ids": [PENDING_TOKEN] + [1] * (sum(token_counts) - 1),
    }
    return Plan(**usual | fields)


@pytest.fixture(scope="module")
def lora_dir(tiny_model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapters") / "a", tiny_model).parent


def measure(tiny_model, plan, **settings):
    """Returns a step's counts and Triton kernels. A first, uncounted run loads its adapter."""
    with dry_runner(tiny_model, H100, **LIMITS | settings) as (runner, gpu):
        graphs = gpu.num_graphs
        runner.launch(plan)
        counts = gpu.measure(lambda: runner.launch(plan))
        assert gpu.num_graphs == graphs, "the warm-up must leave nothing to capture"
    return counts, gpu.kernels


# A layer has two norms, four products, RoPE, the activation, and attention with its merge. Around
# the layers are the embedding, the last norm, and the list of attention's tasks.
DECODE = 10 * LAYERS + 3
MIXED = 12 * LAYERS + 4  # prompts have an attention, a merge and a list of their own
# Every plan here gets new blocks, which take an upload and a launch of their own.
PLAIN = {"replays": 1, "uploads": 2, "downloads": 1}
PENALTY = {
    "new_logits_processing": [{"id": b"a", "presence_penalty": 1, "logit_bias": {1: 2}}],
    "admission": {"logits_processing_id": b"a", "token_ids": [1]},
}
BUDGETS = {
    "decode": (plan_of(1, 1, 1), PLAIN | {"launches": 8, "launches_in_graphs": DECODE}),
    "prefill": (plan_of(50), PLAIN | {"launches": 9, "launches_in_graphs": MIXED}),
    "mixed": (plan_of(1, 1, 40), PLAIN | {"launches": 9, "launches_in_graphs": MIXED}),
    "a chunk that does not sample": (
        plan_of(70, should_sample=[False]),
        PLAIN | {"launches": 4, "launches_in_graphs": MIXED},
    ),
    "drafts": (
        plan_of(5, 1, draft_counts=[4, 0]),
        PLAIN | {"launches": 8, "launches_in_graphs": DECODE},
    ),
    "logprobs": (
        plan_of(1, sample_logprob_indices=[0], num_top_logprobs=2),
        {"replays": 1, "uploads": 3, "downloads": 4, "launches": 15, "launches_in_graphs": DECODE},
    ),
    "penalties": (
        plan_of(1, **PENALTY),
        {"replays": 1, "uploads": 8, "downloads": 1, "launches": 38, "launches_in_graphs": DECODE},
    ),
}


@pytest.mark.parametrize("kind", BUDGETS)
def test_a_step_keeps_its_budget_and_never_waits_for_the_device(tiny_model, kind):
    plan, budget = BUDGETS[kind]
    with patch.object(warmup, "_SMALL_STEP_REPEATS", 1):
        counts, _ = measure(tiny_model, plan, speculative_model="ngram")
    assert counts == budget


@pytest.mark.parametrize(
    ("family", "head"), [("mpnet", ""), ("bert", "ForSequenceClassification"), ("qwen3", "")]
)
def test_a_step_that_pools_is_one_replay_and_never_waits_for_the_device(tmp_path, family, head):
    save = save_pooling_decoder if family == "qwen3" else save_encoder
    with dry_runner(save(tmp_path, family, head), H100, **LIMITS, max_seq_len=70) as (runner, gpu):
        num_graphs = gpu.num_graphs
        for plan in plan_of(1, 1), plan_of(3, 9, 2), plan_of(70):
            counts = gpu.measure(partial(runner.launch, plan))
            assert (counts["replays"], counts["uploads"], counts.get("syncs")) == (1, 2, None)
        assert gpu.num_graphs == num_graphs, "the warm-up must leave nothing to capture"
        assert runner._run_largest_step() == num_graphs


def test_a_graph_holds_every_kind_of_quantized_product(tiny_model):
    settings = {"quantization": "int8", "kv_cache_dtype": "fp8", "dtype": "bfloat16"}
    counts, kernels = measure(tiny_model, plan_of(70), **settings)
    assert (counts["replays"], counts.get("syncs")) == (1, None)
    assert kernels.count("quantize_activations") == 4 * LAYERS

    with patch.object(Chip, "of", return_value=H100):
        kernels = TritonKernels(torch.device("meta"), torch.bfloat16)
    matrix = kernels.pack(random_form("AWQ", 64, 1024).select_inputs(range(8, 1000)))
    gpu = MetaGpu()
    with own_launches(gpu), gpu:
        for rows in WARMUP_ROW_COUNTS:
            x = torch.empty(rows, matrix.inputs, device="meta")
            gpu.capture(partial(kernels.linear, x, matrix))()
    assert set(gpu.kernels) == {
        "gather_inputs",
        "quantized_matmul",
        "sum_splits",
        "_dequantize_rows",
    }


@pytest.fixture(scope="module")
def moe_model(tmp_path_factory):
    """It has so many experts that only steps of thousands of tokens get their largest tiles."""
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    options = {"num_experts": 40, "num_experts_per_tok": 1, "max_position_embeddings": 16384}
    return save_checkpoint(tmp_path_factory.mktemp("moe"), "qwen2_moe", **sizes, **options)


def test_a_step_with_experts_is_one_replay(moe_model):
    # The shared expert launches what a dense MLP does, and then its gate. The others take the
    # router's product, the routing, the sort, two grouped products, the activation and the sum.
    launches = 8 * LAYERS
    with dry_runner(moe_model, H100, **LIMITS) as (runner, gpu):
        for kind in "decode", "mixed":
            plan, budget = BUDGETS[kind]
            counts = gpu.measure(partial(runner.launch, plan))
            assert counts == budget | {
                "launches_in_graphs": budget["launches_in_graphs"] + launches
            }
            assert gpu.kernels.count("grouped_matmul") == 2 * LAYERS


def test_an_eager_warm_up_reaches_every_tile_of_the_experts(moe_model):
    tile_rows = set()
    count_launch = MetaGpu.launch

    def launch(gpu, kernel, *arguments, **keywords):
        count_launch(gpu, kernel, *arguments, **keywords)
        if kernel.fn.__name__ == "grouped_matmul":
            tile_rows.add(keywords["BLOCK_ROWS"])

    settings = {"enforce_eager": True, "dtype": "bfloat16"}
    with (
        patch.object(MetaGpu, "launch", launch),
        dry_runner(moe_model, H100, **settings) as (runner, gpu),
    ):
        warmed_up = set(tile_rows)
        tile_rows.clear()
        for plan in traffic(runner.capabilities):
            assert "syncs" not in gpu.measure(partial(runner.launch, plan))
    assert tile_rows == warmed_up == {16, 64, 128}


def test_the_end_of_an_epoch_cuts_the_warm_up_short(tiny_model):
    check_epoch = Mock(side_effect=[None, None, TimeoutError])
    with dry_runner(tiny_model, H100, **LIMITS) as (runner, gpu):
        before = gpu.num_graphs
        with pytest.raises(TimeoutError):
            runner.start(runner.capabilities.num_blocks, check_epoch)
    assert gpu.num_graphs - before == 2


def test_a_draft_model_replays_graphs_and_syncs_once_for_each_draft_token(tiny_model):
    first_pass = plan_of(2, admissions=[], table_changes=[])
    plan = plan_of(4, draft_counts=[3], token_ids=[1, *[DRAFT_TOKEN] * 3], draft_pass=first_pass)
    counts, _ = measure(tiny_model, plan, speculative_model=tiny_model)
    assert (counts["replays"], counts["syncs"], counts["uploads"]) == (4, 3, 6)
    assert counts["launches"] <= 4 * 8


@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize("token_counts", [(1, 1), (1, 40)], ids=["decode", "mixed"])
def test_only_a_step_with_an_adapter_launches_for_lora(
    tiny_model, lora_dir, token_counts, enforce_eager
):
    settings = {"lora_dir": lora_dir, "enforce_eager": enforce_eager}
    plain = measure(tiny_model, plan_of(*token_counts), enforce_eager=enforce_eager)
    assert measure(tiny_model, plan_of(*token_counts), **settings) == plain

    variant = {"adapter": "a", "adapter_digest": AdapterFiles(lora_dir).read("a")[2]}
    plan = plan_of(*token_counts, admission={"variant": variant})
    counts, kernels = measure(tiny_model, plan, **settings)
    assert kernels.count("_shrink") == kernels.count("_expand") == 7 * LAYERS + 1  # the embedding
    assert (counts.get("syncs"), counts.get("replays")) == (None, None if enforce_eager else 1)


def test_with_a_gpus_default_limits_every_step_is_one_replay(endless_model):
    with dry_runner(endless_model, H100, max_seq_len=16384) as (runner, gpu):
        assert gpu.num_graphs < 100
        graphs = gpu.num_graphs
        sizes = set()
        for plan in traffic(runner.capabilities):
            counts = gpu.measure(lambda plan=plan: runner.launch(plan))
            assert (counts["replays"], counts.get("syncs")) == (1, None)
            sizes.add(len(plan.token_ids))
        assert gpu.num_graphs == graphs
    assert (min(sizes), max(sizes)) == (3, 8192)


@pytest.mark.slow
@pytest.mark.parametrize("name", production.SMALL_HYBRIDS)
def test_every_step_of_a_hybrid_model_is_one_replay(tmp_path, name):
    model = save_hybrid(tmp_path, name, max_position_embeddings=16384)
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "num_kvcache_blocks": 8192}
    with dry_runner(model, H100, **limits) as (runner, gpu):
        graphs = gpu.num_graphs
        delta_nets = len(runner._loaded.parts.kv_cache.state_specs)
        for plan in traffic(runner.capabilities):
            counts = gpu.measure(partial(runner.launch, plan))
            assert (counts["replays"], counts.get("syncs")) == (1, None)
            # The layers share one list of chunks, and a decode step has none.
            has_chunks = delta_nets > 0 and len(plan.token_ids) > 16
            assert gpu.kernels.count("scan_tokens") == delta_nets
            assert gpu.kernels.count("list_chunks") == has_chunks
            assert gpu.kernels.count("scan_chunks") == has_chunks * delta_nets
        assert gpu.num_graphs == graphs


@pytest.mark.parametrize("largest", [(1, 1), (3, 3), (5, 70), (17, 100), (256, 8192), (999, 5000)])
def test_every_step_fits_a_bucket_that_the_warm_up_captures(largest):
    largest = BatchShape(*largest)
    rng = random.Random(0)
    captured = {graph_shape(BatchShape(n, n), largest) for n in range(1, largest.sequences + 1)}
    captured |= {graph_shape(BatchShape(1, n), largest) for n in range(1, largest.tokens + 1)}
    for _ in range(2000):
        sequences = rng.randint(1, largest.sequences)
        tokens = min(sequences + int(rng.random() ** 8 * largest.tokens), largest.tokens)
        bucket = graph_shape(BatchShape(sequences, tokens), largest)
        assert bucket in captured
        assert sequences <= bucket.sequences <= largest.sequences
        assert tokens <= bucket.tokens <= min(largest.tokens, max(tokens + 31, tokens * 1.125))
        assert bucket.is_decoding == (tokens == sequences)


@contextmanager
def simulated_time():
    """A launch costs the host 20 us. The device takes 1 ms for any step, and can overlap."""
    clock = {"host": 0.0, "device": 0.0}
    measure_launch = MetaGpu.launch

    def launch(gpu, kernel, *arguments, **keywords):
        measure_launch(gpu, kernel, *arguments, **keywords)
        clock["host"] += 20e-6
        if kernel.fn.__name__ == "_sample_rows":  # a step's last kernel
            clock["device"] = max(clock["device"], clock["host"]) + 1e-3

    def now():
        clock["host"] = max(clock["host"], clock["device"])
        return clock["host"]

    with patch.object(MetaGpu, "launch", launch), patch.object(warmup, "time") as time:
        time.perf_counter = now
        yield


def test_the_cost_of_drafts_is_measured_on_the_path_that_they_take(tiny_model):
    def cost(**settings):
        given = {"speculative_model": "ngram", **LIMITS, **settings}
        with simulated_time(), dry_runner(tiny_model, H100, **given) as (runner, _):
            return runner.capabilities.step_timings

    def decoding_only(kernels, shape, largest):
        return graph_shape(shape, largest) if shape.is_decoding else None

    replayed = cost()
    with patch.object(TritonKernels, "replay_shape", decoding_only):
        eager = cost()
    assert replayed.read_seconds == eager.read_seconds == pytest.approx(1e-3, rel=0.01)
    assert 0 < replayed.stall_seconds < 2 * 20e-6  # the two launches of sampling
    assert eager.stall_seconds > 6 * LAYERS * 20e-6


def test_the_cache_gets_what_the_peak_the_graphs_and_the_utilization_leave(monkeypatch):
    gib = 2**30
    steps = []
    readings = {
        "device_count": lambda: 1,
        "empty_cache": lambda: None,
        "reset_peak_memory_stats": lambda _: None,
        "mem_get_info": lambda _: (60 * gib, 80 * gib),
        "memory_allocated": lambda _: 15 * gib,
        "max_memory_allocated": lambda _: (17 if steps else 15) * gib,
    }
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)

    def budget_in_gib(num_graphs):
        def run_largest_step():
            steps.append("ran")
            return num_graphs

        steps.clear()
        settings = Settings(gpu_memory_utilization=0.75)
        budget = measure_cache_budget(settings, torch.device("cuda"), run_largest_step)
        return budget.free_bytes / gib, budget.default_bytes / gib

    assert budget_in_gib(num_graphs=0) == (58, 38)
    assert budget_in_gib(num_graphs=256) == (55, 35)


def test_the_step_that_measures_memory_is_as_large_as_any_graph(tiny_model):
    with (
        dry_runner(tiny_model, H100, max_seq_len=4, **LIMITS) as (runner, gpu),
        patch.object(gpu, "launch") as launch,
    ):
        assert runner._run_largest_step() == gpu.num_graphs
    embedding_grid = launch.call_args_list[0].args[1]
    assert embedding_grid[0] == LIMITS["max_num_batched_tokens"]
