"""The pool of KV blocks, and the prefix cache that finds full blocks again by their content."""

from collections import Counter, OrderedDict
from typing import NamedTuple

from nanoserve.scheduler_svc.sequence import Sequence


class CachedPrefix(NamedTuple):
    """The result of looking a sequence up in the prefix cache."""

    blocks: list[int]
    # The running sequence that is computing the block after those, if there is one.
    next_block_writer: Sequence | None


class BlockManager:
    """Owns the KV blocks: `allocate` and `grow` take them, `publish` caches, and `free` frees.

    Only the sequence that took a block empty writes to it, and a block is shared only once it is
    full. So nothing is ever copied. A free block stays in the cache until it is allocated again.
    """

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.block_size = block_size
        self.ref_counts = [0] * num_blocks
        # In the order of reuse: first the uncached blocks, then the least recently used.
        self.free_blocks = OrderedDict.fromkeys(range(num_blocks))
        self.block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        # The blocks that running sequences are computing and will publish. Another sequence with
        # the same prefix waits for such a block, and does not compute it a second time.
        self.writer_by_hash: dict[bytes, Sequence] = {}

    @property
    def num_used_blocks(self) -> int:
        return len(self.ref_counts) - len(self.free_blocks)

    def cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        blocks: list[int] = []
        for index in range(sequence.max_cached_tokens // self.block_size):
            block_hash = sequence.block_hash(index, self.block_size)
            if block_hash not in self.block_by_hash:
                return CachedPrefix(blocks, self.writer_by_hash.get(block_hash))
            blocks.append(self.block_by_hash[block_hash])
        return CachedPrefix(blocks, None)

    def num_cached_tokens(self, sequence: Sequence) -> int:
        """Counts the tokens at the sequence's start that are cached, or are being computed."""
        max_blocks = sequence.max_cached_tokens // self.block_size
        for index in range(max_blocks):
            block_hash = sequence.block_hash(index, self.block_size)
            if block_hash not in self.block_by_hash and block_hash not in self.writer_by_hash:
                return index * self.block_size
        return max_blocks * self.block_size

    def can_allocate(self, sequence: Sequence, prefix: list[int], leaving: list[Sequence]) -> bool:
        """Whether all the sequence's tokens would fit, once those in `leaving` had been freed."""
        dropped_refs = Counter(block for other in leaving for block in other.block_table)
        freed = [block for block, count in dropped_refs.items() if count == self.ref_counts[block]]
        # A cached block that nobody else holds counts as free, so taking it uses up a free block.
        shared = [block for block in prefix if self.ref_counts[block] > dropped_refs.get(block, 0)]
        num_needed = self._blocks_for(len(sequence.token_ids)) - len(shared)
        return num_needed <= len(self.free_blocks) + len(freed)

    def allocate(self, sequence: Sequence, prefix: list[int]) -> None:
        """Allocates for all the sequence's tokens at once, so no prompt can get stuck half way."""
        for block in prefix:
            self._append_block(sequence, block)
        self.grow(sequence, len(sequence.token_ids))
        num_full_blocks = len(sequence.token_ids) // self.block_size
        for index in range(len(prefix), num_full_blocks):
            self.writer_by_hash.setdefault(sequence.block_hash(index, self.block_size), sequence)

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Extends the block table to hold `num_tokens`, or returns False and allocates nothing."""
        num_missing = self._blocks_for(num_tokens) - len(sequence.block_table)
        if num_missing > len(self.free_blocks):
            return False
        for _ in range(num_missing):
            block = next(iter(self.free_blocks))
            if block in self._hash_by_block:
                evicted_hash = self._hash_by_block.pop(block)
                del self.block_by_hash[evicted_hash]
            self._append_block(sequence, block)
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Adds to the prefix cache the blocks that became full when `start:end` was computed."""
        for index in range(start // self.block_size, end // self.block_size):
            block_hash = sequence.block_hash(index, self.block_size)
            self.writer_by_hash.pop(block_hash, None)
            if block_hash not in self.block_by_hash:
                block = sequence.block_table[index]
                self.block_by_hash[block_hash] = block
                self._hash_by_block[block] = block_hash

    def free(self, sequence: Sequence) -> None:
        """Gives back all the sequence's blocks. This is the only place where a block is freed.

        Its only caller is `RunningSet.remove`, however the sequence stops running.
        """
        unfinished = [each for each, writer in self.writer_by_hash.items() if writer is sequence]
        for block_hash in unfinished:
            del self.writer_by_hash[block_hash]
        # The last block goes first, so that a cached prefix is evicted from its end.
        while sequence.block_table:
            block = sequence.block_table.pop()
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                is_cached = block in self._hash_by_block
                self.free_blocks[block] = None
                self.free_blocks.move_to_end(block, last=is_cached)

    def _append_block(self, sequence: Sequence, block: int) -> None:
        self.free_blocks.pop(block, None)
        self.ref_counts[block] += 1
        sequence.block_table.append(block)

    def _blocks_for(self, num_tokens: int) -> int:
        return (num_tokens + self.block_size - 1) // self.block_size
