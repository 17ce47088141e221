"""What a rank tells the scheduler about itself."""

import math
import time

import torch

from nanoserve.common.settings import Settings
from nanoserve.common.terms import PROTOCOL_VERSION
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StepCost
from nanoserve.worker.drafter import may_replay_drafts
from nanoserve.worker.forward import Forward
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.rank_group import Exchange
from nanoserve.worker.step_inputs import StepInputs

_MAX_DRAFTS = 128


def describe(
    settings: Settings, loaded: LoadedModel, draft: LoadedModel | None, exchange: Exchange
) -> Capabilities:
    """All but the size of the cache."""
    kernels, parts = loaded.kernels, loaded.parts
    default_budget = 512 if kernels.device.type == "cpu" else 8192
    is_eager = settings.enforce_eager
    may_replay = loaded.uses_kernels_alone and not is_eager
    # Ranks that differ in any of this would wait for each other for ever.
    traits = {
        "NCCL" if exchange.own_gpu else "gloo": True,
        "in rank order": exchange.cpu_kernels,
        "with a warm-up": kernels.compiles,
        "with graphs": kernels.compiles and may_replay,
    }
    return Capabilities(
        terms=loaded.terms,
        protocol_version=PROTOCOL_VERSION,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        block_size=loaded.block_size,
        dtype=str(loaded.dtype).removeprefix("torch."),
        max_seq_len=loaded.max_seq_len,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or default_budget,
        exchange=", ".join(trait for trait, applies in traits.items() if applies),
        kernels=kernels.name,
        batch_invariant=kernels.batch_invariant and loaded.config.is_built_in,
        weight_bytes=parts.packed_bytes + (draft.parts.packed_bytes if draft else 0),
        step_weight_bytes=parts.packed_bytes - parts.unread_bytes,
        keys_per_token_of_work=loaded.config.keys_per_token_of_work,
        max_loras=settings.max_loras if loaded.adapters else 0,
        kv_bytes_per_token=loaded.kv_bytes_per_token + (draft.kv_bytes_per_token if draft else 0),
        speculation="a draft model" if settings.draft_model else settings.speculative_model or "",
        max_drafts=_MAX_DRAFTS if settings.speculative_model else 0,
        step_cost=_measure_cost(loaded, may_replay) if settings.speculative_model else None,
        draft_cost=_measure_cost(draft, may_replay_drafts(draft, is_eager)) if draft else None,
    )


@torch.inference_mode()
def _measure_cost(loaded: LoadedModel, replays: bool) -> StepCost:
    """From the fastest of a few steps with one token, and of a few with many."""
    device = loaded.kernels.device
    many = 32 if device.type == "cpu" else 512
    limits = Capabilities(
        max_num_seqs=many, max_num_batched_tokens=many, max_seq_len=1, block_size=loaded.block_size
    )
    loaded.allocate_cache(1)
    inputs, forward = StepInputs(limits, 0, device, 0), Forward(loaded, many)

    def seconds(count: int) -> float:
        start = time.perf_counter()
        hidden = forward(inputs.load(inputs.with_fillers(Plan(), [1] * count)).batch, replays)
        if loaded.parts.group.is_last_stage:
            loaded.model.vocabulary.logits(hidden)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    small, large = (min(seconds(count) for _ in range(n)) for count, n in ((1, 6), (many, 3)))
    return StepCost(read_seconds=small, token_seconds=math.sqrt(max(large**2 - small**2, 0)) / many)
