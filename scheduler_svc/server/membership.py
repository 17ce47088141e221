"""Which workers may form a group, and what the group can do."""

from collections.abc import Sequence

from nanoserve.common.cluster.protocol import (
    first_difference,
    num_ranks,
    numerics_key,
    version_mismatch,
)
from nanoserve.protos.worker_pb2 import Capabilities, Hello

_LIMIT_FIELDS = "num_blocks", "max_seq_len"
_SIZE_FIELDS = "block_size", "max_num_seqs", "max_num_batched_tokens"
_OTHER_FIELDS = "pipeline_parallel_size", "collectives", "max_loras", "speculation"


def combine(ranks: Sequence[Capabilities]) -> Capabilities:
    group = Capabilities()
    group.CopyFrom(ranks[0])
    firsts = ranks[:: group.tensor_parallel_size]  # of each stage
    for name in _LIMIT_FIELDS:
        setattr(group, name, min(getattr(rank, name) for rank in ranks))
    if any(rank.kernels != group.kernels for rank in ranks):
        group.kernels = ", ".join(rank.kernels for rank in ranks)
    group.step_timings.read_seconds = sum(each.step_timings.read_seconds for each in firsts)
    group.step_timings.token_seconds = sum(each.step_timings.token_seconds for each in firsts)
    group.step_timings.stall_seconds = sum(each.step_timings.stall_seconds for each in firsts)
    group.batch_invariant = all(rank.batch_invariant for rank in ranks)
    return group


def objection(hello: Hello, others: Sequence[Hello]) -> str | None:
    def terms(rank: Capabilities) -> dict[str, object]:
        shared = {name: getattr(rank, name) for name in (*_SIZE_FIELDS, *_OTHER_FIELDS)}
        return numerics_key(rank) | shared | {"kernels": None}  # processors may differ

    ours, theirs = terms(others[0].capabilities) if others else {}, hello.capabilities
    if difference := version_mismatch(theirs) or first_difference(ours, terms(theirs)):
        return f"rank {hello.rank}'s {difference}"
    if hello.rank >= num_ranks(theirs):
        return f"rank {hello.rank} is outside its tensor_parallel_size and pipeline_parallel_size"
    if not all(getattr(theirs, name) for name in _LIMIT_FIELDS + _SIZE_FIELDS):
        return f"rank {hello.rank} reports a limit of zero"
    return None
