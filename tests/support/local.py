"""Ways to run nanoserve in the test's own process."""

import math
import subprocess
from pathlib import Path

import pytest
import torch

from nanoserve import GenerationError, SamplingParams
from nanoserve.common.cluster.cache_groups import pool_size
from nanoserve.common.config.settings import Settings
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.text_options import TextOptions
from nanoserve.worker.cache_tables import plan_lone_prompt
from nanoserve.worker.distributed.rank_group import RankGroup
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.model_runner import ModelRunner
from nanoserve.worker.models.registry import load_config

ROOT = Path(__file__).parents[2]
# Drafts depend on measured times. A test that counts steps or preemptions turns them off.
ONE_TOKEN_A_STEP = {"speculative_model": "none"}


def greedy(max_tokens, **options):
    return SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, **options)


def text_assets(model):
    checkpoint = open_checkpoint(str(model))
    return checkpoint.read_text_assets(load_config(checkpoint).vocab_size)


def text_pipeline(model, **settings):
    """Returns the pipeline that a router builds from what the model's workers send."""
    return TextPipeline(text_assets(model), TextOptions(Settings(model=str(model), **settings)))


def answers_despite_failures(generate, *arguments, **options):
    """Calls `generate`, in which some prompt must fail, and returns all the answers."""
    with pytest.raises(GenerationError) as caught:
        generate(*arguments, **options)
    return caught.value.answers


@torch.inference_mode()
def all_logits(model, token_ids, variant=None, **settings):
    """Returns the logits at every position, [tokens, vocabulary], from one prefill step."""
    given = {"model": str(model), "max_num_batched_tokens": len(token_ids), **settings}
    runner = ModelRunner(Settings.resolve("llm", given), RankGroup())
    limits = runner.capabilities
    runner.start(pool_size(limits, math.ceil(len(token_ids) / limits.block_size)))
    plan = plan_lone_prompt(limits, token_ids)
    plan.admissions.add(variant=variant)
    loaded = runner._loaded
    assert not runner._load_adapters(plan)
    batch = runner._inputs.load(plan).batch
    hidden = loaded.model(runner._forward._stage_batch(batch, batch.has_adapters))
    logits = loaded.model.vocabulary.logits(hidden, batch.adapter_slots if variant else None)
    return logits.to("cpu", torch.float32, copy=True)


def make_drafts_free(llm):
    """Makes draft tokens seem to cost no time, so that the scheduler always proposes them.

    Returns a list that collects every chunk that had draft tokens.
    """
    scheduler = llm._engine.scheduler
    scheduler.limits.step_timings.read_seconds = 1000
    scheduler.limits.step_timings.token_seconds = 0
    commit = scheduler.commit
    drafted = []

    def commit_and_collect(step, *rest):
        drafted.extend(chunk for chunk in step.chunks if chunk.drafts)
        return commit(step, *rest)

    scheduler.commit = commit_and_collect
    return drafted


def run(*command, **options):
    """Runs a command that must succeed, and returns its output."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
