"""What a rank tells the scheduler about itself."""

from nanoserve.common.cluster.protocol import PROTOCOL_VERSION
from nanoserve.common.config.settings import Settings
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.worker.distributed.rank_group import Collectives
from nanoserve.worker.loaded_model import LoadedModel
from nanoserve.worker.warmup import measure_step_cost

_MAX_DRAFTS = 128


def describe(
    settings: Settings, loaded: LoadedModel, draft: LoadedModel | None, collectives: Collectives
) -> Capabilities:
    """All but the size of the cache."""
    kernels, parts = loaded.kernels, loaded.parts
    default_budget = 512 if kernels.device.type == "cpu" else 8192
    is_eager = settings.enforce_eager
    # The ranks have not met yet. Those on CPUs are expected to find that they share memory.
    can_capture_all_reduce = parts.group.tp_size == 1 or bool(
        collectives.own_gpu or collectives.cpu_kernels
    )
    may_replay = can_capture_all_reduce and not is_eager
    has_graphs = kernels.compiles and loaded.uses_kernels_alone and not is_eager
    # Ranks that differ in any of this would wait for each other for ever.
    traits = {
        "NCCL" if collectives.own_gpu else "gloo": True,
        "in rank order": collectives.cpu_kernels,
        "with a warm-up": kernels.compiles,
        f"with {kernels.name}'s graphs": has_graphs,
    }
    return Capabilities(
        fingerprint_parts=loaded.fingerprint_parts(),
        source=loaded.checkpoint.files.source,
        protocol_version=PROTOCOL_VERSION,
        tensor_parallel_size=settings.tensor_parallel_size,
        pipeline_parallel_size=settings.pipeline_parallel_size,
        block_size=loaded.block_size,
        dtype=str(loaded.dtype).removeprefix("torch."),
        max_seq_len=loaded.max_seq_len,
        short_rope_length=loaded.config.rope.short_length if loaded.config.rope else 0,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or default_budget,
        collectives=", ".join(trait for trait, applies in traits.items() if applies),
        kernels=kernels.name,
        batch_invariant=kernels.batch_invariant and loaded.config.is_built_in,
        weight_bytes=parts.packed_bytes + (draft.parts.packed_bytes if draft else 0),
        step_weight_bytes=parts.packed_bytes - parts.unread_bytes,
        keys_per_token_of_work=loaded.config.keys_per_token_of_work,
        max_loras=settings.max_loras if loaded.adapters else 0,
        kv_bytes_per_token=loaded.kv_bytes_per_token + (draft.kv_bytes_per_token if draft else 0),
        speculation="a draft model" if settings.draft_model else settings.speculative_model or "",
        max_drafts=_MAX_DRAFTS if settings.speculative_model else 0,
        step_timings=measure_step_cost(loaded, may_replay) if settings.speculative_model else None,
        draft_timings=measure_step_cost(draft, not is_eager) if draft else None,
    )
