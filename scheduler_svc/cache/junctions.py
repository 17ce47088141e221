"""Keeps a prefix that running sequences share, such as a system prompt, in the prefix cache.

Full attention holds such a prefix for as long as any of them runs. A window or a state moves on,
and a full pool would at once evict what it left at the junction, where their prompts diverge. The
next request would then compute the whole prefix again, into blocks of its own.
"""

from collections import defaultdict

from nanoserve.scheduler_svc.cache.attention_group import AttentionGroup
from nanoserve.scheduler_svc.cache.pool import BlockPool, CacheEntry
from nanoserve.scheduler_svc.cache.state_group import StateGroup
from nanoserve.scheduler_svc.sequence import Sequence


class Junctions:
    """Pins, for each running sequence, the windows and snapshots that a hit at a junction needs.

    A junction is given as the number of blocks before it.
    """

    def __init__(self, pool: BlockPool, moving_groups: list[AttentionGroup | StateGroup]) -> None:
        self._pool = pool
        self._moving_groups = moving_groups
        self._ahead: defaultdict[Sequence, set[int]] = defaultdict(set)
        self._held: defaultdict[Sequence, list[list[CacheEntry]]] = defaultdict(list)

    def hold(self, sequence: Sequence, num_blocks: int) -> None:
        """Holds a junction that is cached. A sequence keeps only its first and its latest."""
        entries = self._cached_entries(sequence, num_blocks)
        if not entries:
            return
        for entry in entries:
            self._pool.share(entry, sequence.tenant)
        held = self._held[sequence]
        held.append(entries)
        if len(held) > 2:
            self._release(held.pop(1))

    def hold_when_computed(self, sequence: Sequence, num_blocks: int) -> None:
        self._ahead[sequence].add(num_blocks)

    def on_published(self, sequence: Sequence, block_indices: range) -> None:
        for num_blocks in sorted(self._ahead.get(sequence, ())):
            if num_blocks - 1 in block_indices:
                self.hold(sequence, num_blocks)

    def held_entries(self, sequence: Sequence) -> list[CacheEntry]:
        return [entry for entries in self._held.get(sequence, ()) for entry in entries]

    def touch(self, sequence: Sequence, num_blocks: int) -> None:
        """Makes what a hit of `num_blocks` needs the last to be evicted, without holding it."""
        for entry in self._cached_entries(sequence, num_blocks):
            self._pool.touch(entry)

    def free(self, sequence: Sequence) -> None:
        self._ahead.pop(sequence, None)
        for entries in reversed(self._held.pop(sequence, [])):
            self._release(entries)

    def _cached_entries(self, sequence: Sequence, num_blocks: int) -> list[CacheEntry]:
        by_group = [group.cached_entries(sequence, num_blocks) for group in self._moving_groups]
        return [entry for entries in by_group for entry in entries]

    def _release(self, entries: list[CacheEntry]) -> None:
        for entry in entries:
            self._pool.release(entry)
