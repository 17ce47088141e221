"""The block tables of the layers that cache keys and values, of all tokens or of a window."""

import math
from dataclasses import dataclass

from nanoserve.common.cluster.cache_groups import lookahead_tokens, zero_block
from nanoserve.protos.worker_pb2 import Capabilities, Plan
from nanoserve.scheduler_svc.cache.pool import BlockPool, CacheEntry
from nanoserve.scheduler_svc.sequence import Sequence


@dataclass(slots=True)
class EntryTable:
    """A sequence's entries in one group, by block index. Those before `first` have been freed."""

    entries: list[CacheEntry]
    first: int


class AttentionGroup:
    """Gives each running sequence an entry for each block of the tokens that its layers can see.

    Full attention has entries for all of a prompt from the start, so that no prompt gets stuck half
    way. A window has only enough for the next steps, and trades old ones for new as it moves.
    """

    def __init__(self, index: int, limits: Capabilities, pool: BlockPool) -> None:
        self.tables: dict[Sequence, EntryTable] = {}
        self.entry_by_hash = pool.entry_by_hash[index]
        self.entry_size = limits.cache_groups[index].blocks_per_entry
        self.window = limits.cache_groups[index].window  # 0 for full attention
        self._index = index
        self._pool = pool
        self._block_size = limits.block_size
        self._lookahead = lookahead_tokens(limits)
        self._freed_entry = CacheEntry(index, [zero_block(limits.num_blocks)] * self.entry_size)
        # The indices of each sequence's entries that have changed since the last plan.
        self._unsent: dict[Sequence, list[int]] = {}

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """The longest prefix that this group can serve from its cache, up to `max_blocks`."""
        block_size = self._block_size
        if not self.window:
            for index in range(max_blocks):
                if sequence.block_hash(index, block_size) not in self.entry_by_hash:
                    return index
            return max_blocks

        # Only the window before a hit's end must be cached. So search from the back, and move
        # that end down to each block that is missing.
        num_blocks = max_blocks
        for index in reversed(range(max_blocks)):
            if index < self._first_visible(num_blocks * block_size):
                break
            if sequence.block_hash(index, block_size) not in self.entry_by_hash:
                num_blocks = index
        return num_blocks

    def cached_entries(self, sequence: Sequence, num_blocks: int) -> list[CacheEntry]:
        """The entries that a hit of `num_blocks` needs, as far as they are cached."""
        indices = range(self._first_visible(num_blocks * self._block_size), num_blocks)
        hashes = [sequence.block_hash(index, self._block_size) for index in indices]
        return [self.entry_by_hash[each] for each in hashes if each in self.entry_by_hash]

    def blocks_to_start(self, sequence: Sequence, num_cached_blocks: int) -> int:
        """The new blocks that `start` takes."""
        num_entries = self._entries_to_start(sequence, num_cached_blocks) - num_cached_blocks
        return num_entries * self.entry_size

    def start(self, sequence: Sequence, num_cached_blocks: int, hit: list[CacheEntry]) -> None:
        """`hit` is the result of `cached_entries`, to which the caller has added a reference."""
        first = num_cached_blocks - len(hit)
        self.tables[sequence] = EntryTable([self._freed_entry] * first + hit, first)
        self._unsent[sequence] = list(range(num_cached_blocks))
        self._extend(sequence, self._entries_to_start(sequence, num_cached_blocks))

    def held_entries(self, sequence: Sequence) -> list[CacheEntry]:
        table = self.tables[sequence]
        return table.entries[table.first :]

    def capacity(self, sequence: Sequence) -> int:
        """The length up to which the sequence has entries."""
        return len(self.tables[sequence].entries) * self._block_size

    def blocks_to_grow(self, sequence: Sequence, num_tokens: int) -> int:
        """The new blocks that `grow` takes."""
        num_missing = self._entries_for(num_tokens) - len(self.tables[sequence].entries)
        return max(num_missing, 0) * self.entry_size

    def grow(self, sequence: Sequence, num_tokens: int) -> None:
        self._extend(sequence, self._entries_for(num_tokens))

    def publish(self, sequence: Sequence, index: int, block_hash: bytes) -> None:
        self._pool.publish(self.tables[sequence].entries[index], block_hash)

    def move_window(self, sequence: Sequence, position: int) -> None:
        """Frees the entries that no token from `position` on can see."""
        table = self.tables[sequence]
        for index in range(table.first, self._first_visible(position)):
            self._pool.release(table.entries[index])
            table.entries[index] = self._freed_entry
            table.first = index + 1
            self._unsent.setdefault(sequence, []).append(index)

        # A prefill takes new entries at once, or a new request could be admitted into its room.
        # It may get fewer than it freed, if another sequence shares those.
        num_wanted = self._entries_for(min(position + self._lookahead, len(sequence.token_ids)))
        num_affordable = len(table.entries) + self._pool.num_free_blocks // self.entry_size
        self._extend(sequence, min(num_wanted, num_affordable))

    def free(self, sequence: Sequence) -> None:
        # The last entry goes first, so that a cached prefix is evicted from its end.
        for entry in reversed(self.held_entries(sequence)):
            self._pool.release(entry)
        del self.tables[sequence]
        self._unsent.pop(sequence, None)

    def write_changes(self, plan: Plan) -> None:
        """Adds to a plan the table entries that the workers have not been sent yet."""
        if not self._unsent:
            return
        changes = plan.table_changes.add(group=self._index)
        for sequence, indices in self._unsent.items():
            entries = self.tables[sequence].entries
            changes.slots.extend([sequence.slot] * len(indices))
            changes.indices.extend(indices)
            changes.block_ids.extend([each for i in indices for each in entries[i].block_ids])
        self._unsent.clear()

    def _extend(self, sequence: Sequence, num_entries: int) -> None:
        entries = self.tables[sequence].entries
        new_indices = range(len(entries), num_entries)
        if new_indices:
            for _ in new_indices:
                entries.append(self._pool.take(self._index, self.entry_size, sequence.tenant))
            self._unsent.setdefault(sequence, []).extend(new_indices)

    def _entries_to_start(self, sequence: Sequence, num_cached_blocks: int) -> int:
        num_tokens = len(sequence.token_ids)
        if self.window:
            # Others may share the cached window, so leaving it may free nothing. Reserve a new one.
            reach = num_cached_blocks * self._block_size + self.window + self._lookahead
            num_tokens = min(num_tokens, reach)
        return self._entries_for(num_tokens)

    def _first_visible(self, position: int) -> int:
        """The index of the first block that the token at `position` attends to."""
        return max(position - self.window + 1, 0) // self._block_size if self.window else 0

    def _entries_for(self, num_tokens: int) -> int:
        return math.ceil(num_tokens / self._block_size)
