"""The pool of blocks that all cache groups draw on, and the order in which it is reused."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from nanoserve.protos.worker_pb2 import CacheGroup


@dataclass(slots=True, eq=False)
class CacheEntry:
    """What one group keeps at one place in a sequence: a block of tokens, or a state."""

    group: int
    block_ids: list[int]
    holder: str = ""  # the tenant that it counts against while it has references
    ref_count: int = 1
    block_hash: bytes | None = None  # set while the entry is in the prefix cache


class BlockPool:
    """Makes entries out of free blocks. An entry that nobody holds stays cached until it must go.

    Only the sequence that took an entry writes to it, and an entry is published only once it is
    complete. So nothing is ever copied.
    """

    def __init__(self, num_blocks: int, groups: Sequence[CacheGroup]) -> None:
        self.num_blocks = num_blocks
        self.num_free_blocks = num_blocks  # this counts the blocks of evictable entries too
        # By tenant. A block that several sequences share counts once.
        self.num_held_blocks: Counter[str] = Counter()
        self.empty_blocks = list(reversed(range(num_blocks)))  # the last is used first
        # The cached entries that nobody holds, least recently used first.
        self.evictable: OrderedDict[CacheEntry, None] = OrderedDict()
        self.entry_by_hash: list[dict[bytes, CacheEntry]] = [{} for _ in groups]  # by group
        self._groups = groups
        self._last_group: dict[int, int] = {}  # by block
        self._blocks_to_zero: set[int] = set()

    def take(self, group: int, size: int, tenant: str) -> CacheEntry:
        """Returns a new entry of `size` blocks. The caller has checked `num_free_blocks`."""
        while len(self.empty_blocks) < size:
            self.evict(next(iter(self.evictable)))
        block_ids = self.empty_blocks[-size:]
        del self.empty_blocks[-size:]
        self.num_free_blocks -= size
        self.num_held_blocks[tenant] += size
        if len(self._groups) > 1:
            self._note_new_group(block_ids, group)
        return CacheEntry(group, block_ids, tenant)

    def share(self, entry: CacheEntry, tenant: str) -> None:
        """Adds a reference to a cached entry."""
        if entry.ref_count == 0:
            del self.evictable[entry]
            self.num_free_blocks -= len(entry.block_ids)
            self.num_held_blocks[tenant] += len(entry.block_ids)
            entry.holder = tenant
        entry.ref_count += 1

    def release(self, entry: CacheEntry) -> None:
        """Drops a reference. This is the only place where a block becomes free."""
        entry.ref_count -= 1
        if entry.ref_count:
            return
        self.num_free_blocks += len(entry.block_ids)
        self.num_held_blocks[entry.holder] -= len(entry.block_ids)
        if entry.block_hash is None:
            self.empty_blocks += entry.block_ids
        else:
            self.evictable[entry] = None

    def publish(self, entry: CacheEntry, block_hash: bytes) -> None:
        """Adds a complete entry to the prefix cache, unless an equal one there is in use.

        An idle one makes way. It is older, so it could be evicted before the entries that follow
        this one, which would then be of no use.
        """
        cached = self.entry_by_hash[entry.group]
        if block_hash in cached:
            self.evict(cached[block_hash])
        if block_hash not in cached:
            cached[block_hash] = entry
            entry.block_hash = block_hash

    def evict(self, entry: CacheEntry) -> None:
        """Empties an entry's blocks, if it is cached and nobody holds it."""
        if entry in self.evictable:
            assert entry.block_hash is not None
            del self.evictable[entry]
            del self.entry_by_hash[entry.group][entry.block_hash]
            self.empty_blocks += entry.block_ids

    def touch(self, entry: CacheEntry) -> None:
        """Makes an evictable entry the last to be evicted."""
        if entry in self.evictable:
            self.evictable.move_to_end(entry)

    def pop_blocks_to_zero(self) -> set[int]:
        """The blocks that the workers must zero before their next step."""
        block_ids = self._blocks_to_zero
        self._blocks_to_zero = set()
        return block_ids

    def _note_new_group(self, block_ids: list[int], group: int) -> None:
        """Attention reads the unwritten end of a block, where another group's bytes may be NaN."""
        is_attention = not self._groups[group].is_state
        for block_id in block_ids:
            if is_attention and self._last_group.get(block_id, group) != group:
                self._blocks_to_zero.add(block_id)
            self._last_group[block_id] = group
