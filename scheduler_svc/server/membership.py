"""Which workers may form a group, and what the group as a whole can do."""

from collections.abc import Mapping, Sequence

from nanoserve.common.cluster.cache_groups import blocks_per_kv_block
from nanoserve.common.cluster.protocol import (
    num_ranks,
    numerics_key,
    version_mismatch,
)
from nanoserve.common.errors import quote
from nanoserve.protos.worker_pb2 import Capabilities, Hello

# A group takes the minimum of these Capabilities over its ranks.
_LIMIT_FIELDS = "num_blocks", "max_seq_len"
# Its ranks must agree on these.
_SIZE_FIELDS = "block_size", "max_num_seqs", "max_num_batched_tokens"
_FEATURE_FIELDS = "pipeline_parallel_size", "collectives", "max_loras", "speculation"


def group_capabilities(ranks: Sequence[Capabilities]) -> Capabilities:
    """Combines the capabilities of all the ranks, which come in order of rank."""
    group = Capabilities()
    group.CopyFrom(ranks[0])
    for name in _LIMIT_FIELDS:
        setattr(group, name, min(getattr(rank, name) for rank in ranks))
    if any(rank.kernels != group.kernels for rank in ranks):
        group.kernels = ", ".join(rank.kernels for rank in ranks)
    group.batch_invariant = all(rank.batch_invariant for rank in ranks)

    # A step passes through the stages in turn, so their times add up. The ranks of one stage work
    # at the same time, so the first stands for them all.
    stages = [rank.step_timings for rank in ranks[:: group.tensor_parallel_size]]
    group.step_timings.read_seconds = sum(stage.read_seconds for stage in stages)
    group.step_timings.token_seconds = sum(stage.token_seconds for stage in stages)
    group.step_timings.stall_seconds = sum(stage.stall_seconds for stage in stages)
    return group


def objection(hello: Hello, others: Sequence[Hello]) -> str | None:
    """Says why a worker may not join those that have said hello before it, or returns None."""
    theirs = hello.capabilities
    difference = version_mismatch(theirs)
    if others and not difference:
        ours = others[0].capabilities
        difference = first_difference(_must_agree_on(ours), _must_agree_on(theirs))
    if difference:
        return f"rank {hello.rank}'s {difference}"
    if hello.rank >= num_ranks(theirs):
        return f"rank {hello.rank} is outside its tensor_parallel_size and pipeline_parallel_size"
    sizes = [getattr(theirs, name) for name in _LIMIT_FIELDS + _SIZE_FIELDS]
    sizes += [group.blocks_per_entry for group in theirs.cache_groups]
    if 0 in sizes or blocks_per_kv_block(theirs) == 0:
        return f"rank {hello.rank} reports a limit of zero"
    return None


def _must_agree_on(rank: Capabilities) -> dict[str, object]:
    values = numerics_key(rank)
    del values["kernels"]  # the ranks of one group may run on different kinds of processor
    for name in _SIZE_FIELDS + _FEATURE_FIELDS:
        values[name] = getattr(rank, name)
    groups = [(each.window, each.blocks_per_entry) for each in rank.cache_groups]
    values["list of cache groups"] = str(groups)
    return values


def first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    """Describes the first of our values that the other side does not share, if there is one."""
    for name in sorted(ours):
        if theirs.get(name) != ours[name]:
            return f"{name} differs: {quote(theirs.get(name))} against {quote(ours[name])}"
    return None
