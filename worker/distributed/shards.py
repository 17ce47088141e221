"""Which part of a tensor a tensor-parallel rank holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """The indices `part` of a dimension of size `total`."""

    part: range
    total: int

    @classmethod
    def whole(cls, total: int) -> "Shard":
        return cls(range(total), total)

    def times(self, factor: int) -> "Shard":
        """The same shard in smaller units, such as features in place of heads."""
        return Shard(range(self.part.start * factor, self.part.stop * factor), self.total * factor)


def split(total: int, num_parts: int, index: int) -> range:
    """Cuts `range(total)` into parts whose lengths differ by one at most, and returns one."""

    def start_of(part: int) -> int:
        return (total * part + num_parts - 1) // num_parts

    return range(start_of(index), start_of(index + 1))


def fused(name: str, *shards: Shard) -> list[tuple[str, Shard]]:
    """Locates this rank's shards of projections that a checkpoint stores as one tensor."""
    total = sum(shard.total for shard in shards)
    projections = []
    offset = 0
    for shard in shards:
        rows = range(offset + shard.part.start, offset + shard.part.stop)
        projections.append((name, Shard(rows, total)))
        offset += shard.total
    return projections


def shard_heads(
    num_heads: int, num_kv_heads: int, tp_rank: int, tp_size: int
) -> tuple[Shard, Shard]:
    """Returns a rank's query heads, and the KV heads that they read."""
    queries_per_kv_head = num_heads // num_kv_heads
    if tp_size <= num_kv_heads:
        kv_heads = Shard(split(num_kv_heads, tp_size, tp_rank), num_kv_heads)
        return kv_heads.times(queries_per_kv_head), kv_heads
    # With more ranks than KV heads, several ranks replicate one KV head and split its queries.
    kv_head = tp_rank * num_kv_heads // tp_size
    replicas = split(tp_size, num_kv_heads, kv_head)
    own_queries = split(queries_per_kv_head, len(replicas), tp_rank - replicas.start)
    first_query = kv_head * queries_per_kv_head
    query_heads = range(first_query + own_queries.start, first_query + own_queries.stop)
    return Shard(query_heads, num_heads), Shard(range(kv_head, kv_head + 1), num_kv_heads)
