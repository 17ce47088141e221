"""Builds the Capabilities message, in which a rank describes itself to the scheduler."""

import logging

from nanoserve.common.cluster.protocol import PROTOCOL_VERSION, text_assets_digest
from nanoserve.common.config.settings import Settings
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker import warmup
from nanoserve.worker.distributed.rank_group import Collectives
from nanoserve.worker.forward import can_replay, expects_to_replay
from nanoserve.worker.loaded_model import LoadedModel

log = logging.getLogger(__name__)

_MAX_DRAFT_TOKENS = 128  # in one step
_DEFAULT_CPU_TOKEN_BUDGET = 512
_DEFAULT_GPU_TOKEN_BUDGET = 8192
# No stream waits for an encoder's step, and its layers are small, so a step can take more texts.
_DEFAULT_CPU_ENCODER_TOKEN_BUDGET = 2048


def describe_rank(
    settings: Settings,
    loaded: LoadedModel,
    draft_model: LoadedModel | None,
    collectives: Collectives,
    text_assets: bytes,
) -> Capabilities:
    """Fills in everything but `num_blocks`, which the runner sets once it has sized the cache."""
    config = loaded.config
    kernels = loaded.kernels
    pooling = config.pooling
    capabilities = Capabilities(
        protocol_version=PROTOCOL_VERSION,
        fingerprint_parts=loaded.fingerprint_parts(),
        source=loaded.checkpoint.files.source,
        text_assets_digest=text_assets_digest(text_assets) if text_assets else "",
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        collectives=_describe_collectives(settings, loaded, collectives),
        implementation=config.implementation,
        task=pooling.task if pooling else "generate",
        pooled_size=pooling.pooled_size(config.hidden_size) if pooling else 0,
        needs_whole_prompts=config.needs_whole_prompts,
        kernels=kernels.name,
        batch_invariant=kernels.batch_invariant and config.is_built_in,
        dtype=str(loaded.dtype).removeprefix("torch."),
        block_size=loaded.block_size,
        max_seq_len=loaded.max_seq_len,
        short_rope_length=config.rope.short_length if config.rope else 0,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or _default_token_budget(loaded),
        max_loras=settings.max_loras if loaded.adapters else 0,
        weight_bytes=loaded.parts.packed_bytes,
        step_weight_bytes=loaded.parts.packed_bytes - loaded.parts.unread_bytes,
        cache_groups=loaded.kv_cache.groups,
        kv_bytes_per_token=loaded.kv_cache.bytes_per_token,
        block_bytes=loaded.kv_cache.block_bytes,
        prompt_logprob_work=config.prompt_logprob_work,
        keys_per_token_of_work=config.keys_per_token_of_work,
    )

    capabilities.speculation = _speculation_method(settings, capabilities)
    if capabilities.speculation:
        capabilities.max_drafts = _MAX_DRAFT_TOKENS
        replays = expects_to_replay(loaded, settings, collectives)
        capabilities.step_timings.CopyFrom(warmup.measure_step_timings(loaded, replays))
    if draft_model:
        capabilities.weight_bytes += draft_model.parts.packed_bytes
        capabilities.kv_bytes_per_token += draft_model.kv_cache.bytes_per_token
        capabilities.block_bytes += draft_model.kv_cache.block_bytes
        replays = can_replay(draft_model, settings)
        capabilities.draft_timings.CopyFrom(warmup.measure_step_timings(draft_model, replays))
    return capabilities


def log_implementation(capabilities: Capabilities) -> None:
    log.info(
        "the %s implementation runs the model on the %s kernels, and is %s",
        capabilities.implementation,
        capabilities.kernels,
        "batch-invariant" if capabilities.batch_invariant else "not batch-invariant",
    )


def _speculation_method(settings: Settings, capabilities: Capabilities) -> str:
    """Drafts change the batch, so they are on by default only where a batch changes no token."""
    if settings.speculative_model == "auto":
        return "ngram" if capabilities.batch_invariant and capabilities.task == "generate" else ""
    if settings.speculative_model == "none":
        return ""
    return "a draft model" if settings.draft_model else "ngram"


def _default_token_budget(loaded: LoadedModel) -> int:
    is_cpu = loaded.kernels.device.type == "cpu"
    if not loaded.config.needs_whole_prompts:
        return _DEFAULT_CPU_TOKEN_BUDGET if is_cpu else _DEFAULT_GPU_TOKEN_BUDGET
    budget = _DEFAULT_CPU_ENCODER_TOKEN_BUDGET if is_cpu else _DEFAULT_GPU_TOKEN_BUDGET
    return max(budget, loaded.max_seq_len)


def _describe_collectives(settings: Settings, loaded: LoadedModel, collectives: Collectives) -> str:
    """Lists what decides the collectives that a rank calls. Ranks that differed would deadlock."""
    kernels = loaded.kernels
    traits = ["NCCL" if collectives.own_gpu else "gloo"]
    if collectives.cpu_kernels:
        traits.append("in rank order")
    if kernels.needs_warmup:
        traits.append("with a warm-up")
        if can_replay(loaded, settings):
            traits.append(f"with {kernels.name}'s graphs")
    return ", ".join(traits)
