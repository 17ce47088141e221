"""Gives sequences their blocks in every cache group, and finds their prefixes in the cache."""

from collections import Counter
from typing import NamedTuple

from nanoserve.protos.worker_pb2 import Capabilities, Plan
from nanoserve.scheduler_svc.cache.attention_group import AttentionGroup
from nanoserve.scheduler_svc.cache.junctions import Junctions
from nanoserve.scheduler_svc.cache.pool import BlockPool, CacheEntry
from nanoserve.scheduler_svc.cache.state_group import StateGroup
from nanoserve.scheduler_svc.sequence import AwaitedBlock, Sequence


class CachedPrefix(NamedTuple):
    """The result of looking a sequence up in the prefix cache."""

    num_blocks: int  # the longest prefix that every group can serve
    # The prefix that it has in common with other sequences, cached or running. This can be longer.
    num_shared_blocks: int
    # The running sequence that has yet to compute the last of the shared blocks, if there is one.
    writer: Sequence | None


class BlockManager:
    """Owns the blocks: `allocate` and `grow` take them, `commit` caches, and `free` frees.

    Each call goes to all the model's cache groups. A plain transformer has one, of full attention.
    """

    def __init__(self, limits: Capabilities) -> None:
        self.block_size = limits.block_size
        # An encoder's keys and values depend on later tokens too, so no prefix can be reused.
        self._caches_prefixes = not limits.needs_whole_prompts
        self.pool = BlockPool(limits.num_blocks, limits.cache_groups)
        self.attention_groups: list[AttentionGroup] = []  # the one that sees furthest comes first
        self.state_group: StateGroup | None = None
        for index, group in enumerate(limits.cache_groups):
            if group.is_state:
                self.state_group = StateGroup(index, limits, self.pool)
            else:
                self.attention_groups.append(AttentionGroup(index, limits, self.pool))
        state_groups = [self.state_group] if self.state_group else []
        self._window_groups = [group for group in self.attention_groups if group.window]
        self.groups: list[AttentionGroup | StateGroup] = [*self.attention_groups, *state_groups]
        # These groups keep only what lies near a sequence's current position.
        self._moving_groups: list[AttentionGroup | StateGroup] = [*self._window_groups]
        self._moving_groups += state_groups
        self._junctions = Junctions(self.pool, self._moving_groups)
        # The blocks that running sequences are computing and will publish. Another sequence with
        # the same prefix waits for such a block, and does not compute it a second time.
        self.writer_by_hash: dict[bytes, Sequence] = {}

    @property
    def num_used_blocks(self) -> int:
        return self.pool.num_blocks - self.pool.num_free_blocks

    def cached_prefix(self, sequence: Sequence) -> CachedPrefix:
        if not self._caches_prefixes:
            return CachedPrefix(0, 0, None)
        max_blocks = sequence.max_cached_tokens // self.block_size
        num_blocks = self._longest_hit(sequence, max_blocks)
        cached = self.attention_groups[0].entry_by_hash
        writer = None
        for index in range(num_blocks, max_blocks):
            block_hash = sequence.block_hash(index, self.block_size)
            if block_hash not in cached and block_hash not in self.writer_by_hash:
                return CachedPrefix(num_blocks, index, writer)
            writer = self.writer_by_hash.get(block_hash)
        return CachedPrefix(num_blocks, max_blocks, writer)

    def num_cached_tokens(self, sequence: Sequence) -> int:
        """Counts the tokens at the sequence's start that are cached, or are being computed."""
        prefix = self.cached_prefix(sequence)
        return (prefix.num_shared_blocks if prefix.writer else prefix.num_blocks) * self.block_size

    def num_ready_tokens(self, sequence: Sequence) -> int:
        """Counts the tokens that a running or waiting sequence need not compute any more."""
        return sequence.num_scheduled or self.num_cached_tokens(sequence)

    def ask_writer(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        """Asks the prefix's writer to cache all the shared blocks. Returns whether it will."""
        writer = prefix.writer
        if writer is None or not self._ask_for_snapshot(writer, prefix):
            return False
        self._junctions.hold_when_computed(writer, prefix.num_shared_blocks)
        last_hash = sequence.block_hash(prefix.num_shared_blocks - 1, self.block_size)
        sequence.awaited = AwaitedBlock(last_hash, writer.serial_number, writer.run_id)
        return True

    def is_awaiting_writer(self, sequence: Sequence) -> bool:
        """Whether the writer that it last asked is still at work. This spares a look-up a step."""
        awaited = sequence.awaited
        writer = self.writer_by_hash.get(awaited.block_hash) if awaited else None
        if awaited is None or writer is None:
            return False
        return (writer.serial_number, writer.run_id) == (awaited.serial_number, awaited.run_id)

    def held_entries(self, sequence: Sequence) -> list[CacheEntry]:
        """Lists an entry once for each reference that a running sequence has to it."""
        entries = self._junctions.held_entries(sequence)
        for group in self.groups:
            entries += group.held_entries(sequence)
        return entries

    def blocks_to_allocate(
        self, sequence: Sequence, prefix: CachedPrefix, leaving: list[Sequence]
    ) -> int:
        """The free blocks that `allocate` takes, less those that the `leaving` sequences free."""
        dropped_refs = Counter(entry for other in leaving for entry in self.held_entries(other))
        freed = [entry for entry, count in dropped_refs.items() if count == entry.ref_count]
        num_needed = -sum(len(entry.block_ids) for entry in freed)
        for group in self.groups:
            # A cached entry that nobody else holds counts as free, so taking it uses up its blocks.
            hit = group.cached_entries(sequence, prefix.num_blocks)
            revived = [entry for entry in hit if entry.ref_count == dropped_refs.get(entry, 0)]
            num_needed += len(revived) * group.entry_size
            num_needed += group.blocks_to_start(sequence, prefix.num_blocks)
        return num_needed

    def allocate(self, sequence: Sequence, prefix: CachedPrefix) -> None:
        """Gives a sequence its cached prefix, and the blocks that computing the rest takes."""
        if self._is_in_use(sequence, prefix.num_shared_blocks):
            self._junctions.hold_when_computed(sequence, prefix.num_shared_blocks)
        if self._is_in_use(sequence, prefix.num_blocks):
            self._junctions.hold(sequence, prefix.num_blocks)

        # All the hits are held first, or one group's new blocks could evict another's hit.
        hits = [group.cached_entries(sequence, prefix.num_blocks) for group in self.groups]
        for hit in hits:
            for entry in hit:
                self.pool.share(entry, sequence.tenant)
        for group, hit in zip(self.groups, hits, strict=True):
            group.start(sequence, prefix.num_blocks, hit)
        self._update_capacity(sequence)
        if not self._caches_prefixes:
            return

        for index in range(prefix.num_blocks, len(sequence.token_ids) // self.block_size):
            self.writer_by_hash[sequence.block_hash(index, self.block_size)] = sequence
        # If it recomputes blocks that it shares, a snapshot saves the next such prompt that work.
        self._ask_for_snapshot(sequence, prefix)

    def grow(self, sequence: Sequence, num_tokens: int, num_drafts: int = 0) -> bool:
        """Makes room for `num_tokens` tokens and the drafts after them, or returns False."""
        length = num_tokens + num_drafts
        num_needed = sum(group.blocks_to_grow(sequence, length) for group in self.attention_groups)
        if self.state_group and num_drafts:
            num_needed += self.state_group.blocks_for_drafts(num_drafts)
        if num_needed > self.pool.num_free_blocks:
            return False
        for group in self.attention_groups:
            group.grow(sequence, length)
        if self.state_group:
            self.state_group.add_drafts(sequence, num_drafts)
        self._update_capacity(sequence)
        return True

    def grow_windows(self, sequence: Sequence, num_tokens: int) -> None:
        """Makes room for up to `num_tokens` more of a prefill, as far as the pool can spare it."""
        length = min(sequence.num_scheduled + num_tokens, len(sequence.token_ids))
        if length > sequence.capacity:
            num_spare = self.pool.num_free_blocks - self._headroom
            num_entries = num_spare // sum(group.entry_size for group in self._window_groups)
            self.grow(sequence, min(length, sequence.capacity + num_entries * self.block_size))

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """Caches what computing `start:end` completed, and frees what later tokens do not need."""
        filled = range(start // self.block_size, end // self.block_size)
        if filled and self._caches_prefixes:
            self._publish(sequence, filled)
            for group in self._window_groups:
                group.move_window(sequence, end)
                self._update_capacity(sequence)
        if self.state_group:
            self.state_group.free_passed_states(sequence, end)

    def free(self, sequence: Sequence) -> None:
        """Gives back all the sequence's blocks.

        Its only caller is `RunningSet.remove`, however the sequence stops running.
        """
        unfinished = [each for each, writer in self.writer_by_hash.items() if writer is sequence]
        for block_hash in unfinished:
            del self.writer_by_hash[block_hash]
        for group in self.groups:
            group.free(sequence)
        # A window or a state left the prompt's end long ago, but the next turn may start there.
        self._junctions.touch(sequence, sequence.blocks_before_reply(self.block_size))
        self._junctions.free(sequence)
        sequence.capacity = 0

    def write_changes(self, plan: Plan) -> None:
        """Adds to a plan all that has changed in the workers' tables since the last one."""
        for group in self.groups:
            group.write_changes(plan)
        plan.blocks_to_zero.extend(self.pool.pop_blocks_to_zero())

    @property
    def _headroom(self) -> int:
        """The blocks that all the running sequences take for their next tokens."""
        return sum(len(group.tables) * group.entry_size for group in self.attention_groups)

    def _longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """Lets each group shorten the hit in turn, until none does."""
        num_blocks = max_blocks
        # Full attention can serve any shorter prefix of its hit too, so it is asked only once.
        if not self.attention_groups[0].window:
            num_blocks = self.attention_groups[0].longest_hit(sequence, num_blocks)
        while True:
            before = num_blocks
            for group in self._moving_groups:
                num_blocks = group.longest_hit(sequence, num_blocks)
            if num_blocks == before:
                return num_blocks

    def _is_in_use(self, sequence: Sequence, num_blocks: int) -> bool:
        """Whether a running sequence has the first `num_blocks` blocks of this one."""
        if num_blocks == 0:
            return False
        block_hash = sequence.block_hash(num_blocks - 1, self.block_size)
        entry = self.attention_groups[0].entry_by_hash.get(block_hash)
        return block_hash in self.writer_by_hash or (entry is not None and entry.ref_count > 0)

    def _ask_for_snapshot(self, writer: Sequence, prefix: CachedPrefix) -> bool:
        """Returns False if the model is recurrent, and no snapshot will end the shared blocks."""
        if self.state_group is None:
            return True
        return self.state_group.ask_for_snapshot(
            writer, prefix.num_shared_blocks, prefix.num_blocks
        )

    def _publish(self, sequence: Sequence, block_indices: range) -> None:
        for index in block_indices:
            block_hash = sequence.block_hash(index, self.block_size)
            for group in self.groups:
                group.publish(sequence, index, block_hash)
            if self.writer_by_hash.get(block_hash) is sequence:
                del self.writer_by_hash[block_hash]
        self._junctions.on_published(sequence, block_indices)

    def _update_capacity(self, sequence: Sequence) -> None:
        sequence.capacity = min(group.capacity(sequence) for group in self.attention_groups)
