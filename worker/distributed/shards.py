"""Which part of a tensor a rank holds."""

from dataclasses import dataclass

from nanoserve.worker.distributed.rank_group import split


@dataclass(frozen=True)
class Shard:
    """The part of a dimension that this rank holds."""

    part: range
    total: int

    @classmethod
    def whole(cls, total: int) -> "Shard":
        return cls(range(total), total)

    def times(self, factor: int) -> "Shard":
        return Shard(range(self.part.start * factor, self.part.stop * factor), self.total * factor)


def fused(name: str, *shards: Shard) -> list[tuple[str, Shard]]:
    """For projections that a checkpoint stores end to end, as one tensor."""
    places, offset, total = [], 0, sum(each.total for each in shards)
    for each in shards:
        places.append(
            (name, Shard(range(offset + each.part.start, offset + each.part.stop), total))
        )
        offset += each.total
    return places


def shard_heads(num_heads: int, num_kv_heads: int, rank: int, size: int) -> tuple[Shard, Shard]:
    """A rank's query heads, and the KV heads that they read."""
    group = num_heads // num_kv_heads
    if size <= num_kv_heads:
        kv = Shard(split(num_kv_heads, size, rank), num_kv_heads)
        return kv.times(group), kv
    # Several ranks hold a copy of one KV head, and share out its queries.
    head = rank * num_kv_heads // size
    copies = split(size, num_kv_heads, head)
    queries = split(group, len(copies), rank - copies.start)
    held = range(head * group + queries.start, head * group + queries.stop)
    return Shard(held, num_heads), Shard(range(head, head + 1), num_kv_heads)
