"""A worker's cache without tensors, which fails on any read that a real one would get wrong.

The keys and values of a token, and the state after it, are both the tuple of all the tokens up to
and including it.
"""

from nanoserve.common.cluster.cache_groups import num_state_ids, zero_block
from nanoserve.common.cluster.protocol import ZERO_STATE


class SimulatedCache:
    """A pool of blocks that all the groups share, and the tables that plans have sent."""

    def __init__(self, capabilities):
        self._limits = capabilities
        self._groups = list(capabilities.cache_groups)
        self._zero_block = zero_block(capabilities.num_blocks)
        self._blocks = {}  # each is the group that wrote it, and its content; zeros are left out
        self._entries = {}  # the blocks at each (group, slot, index)
        self._states = {}  # the blocks of each id
        self._users = {}  # the slots that have read, and that have written, each block in this step

    def begin_step(self, plan):
        self._users.clear()
        for block in plan.blocks_to_zero:
            self._blocks.pop(block, None)
        for changes in plan.table_changes:
            entries = _split(changes.block_ids, self._groups[changes.group].blocks_per_entry)
            for slot, index, blocks in zip(changes.slots, changes.indices, entries, strict=True):
                self._entries[changes.group, slot, index] = blocks
        tables = _split(plan.states.new_block_ids, self._groups[-1].blocks_per_entry)
        self._states.update(zip(plan.states.new_ids, tables, strict=True))
        assert max(self._states, default=-1) < num_state_ids(self._limits, self._limits.num_blocks)

    def read_context(self, slot, start, source):
        """Returns the tokens before `start`, which every group must give alike."""
        contexts = set()
        for number, group in enumerate(self._groups):
            if group.is_state:
                contexts.add(self.read_state(slot, source))
            else:
                contexts.add(self._read_keys(number, group.window, slot, start))
        [context] = contexts
        assert len(context) == start
        return context

    def write_token(self, slot, context):
        """Caches the keys and values of the last of these tokens, in every attention group."""
        index, offset = divmod(len(context) - 1, self._limits.block_size)
        for number, group in enumerate(self._groups):
            if group.is_state:
                continue
            for block in self._entries[number, slot, index]:
                self._use(block, slot, writes=True)
                writer, cells = self._blocks.setdefault(block, (number, {}))
                assert writer == number, "attention would read another group's bytes"
                cells[offset] = context

    def read_state(self, slot, state_id):
        if state_id == ZERO_STATE:
            return ()
        for block in self._states[state_id]:
            self._use(block, slot, writes=False)
        [(writer, context)] = {self._blocks[block] for block in self._states[state_id]}
        assert self._groups[writer].is_state
        return context

    def write_state(self, slot, state_id, context):
        for block in self._states[state_id]:
            self._use(block, slot, writes=True)
            self._blocks[block] = len(self._groups) - 1, context

    def _read_keys(self, number, window, slot, start):
        first_visible = max(start - window + 1, 0) if window else 0
        context = ()
        for position in range(start):
            index, offset = divmod(position, self._limits.block_size)
            blocks = self._entries[number, slot, index]
            # A kernel may read what it masks, so that too must be zeros or this group's own.
            assert all(self._blocks.get(block, [number])[0] == number for block in blocks)
            if position < first_visible:
                continue
            for block in blocks:
                self._use(block, slot, writes=False)
            [cell] = {self._blocks[block][1][offset] for block in blocks}
            assert len(cell) == position + 1
            assert not context or cell[:-1] == context, "this KV was computed for another prefix"
            context = cell
        return context

    def _use(self, block, slot, writes):
        assert block < self._zero_block
        users, writers = self._users.setdefault(block, (set(), set()))
        users.add(slot)
        if writes:
            writers.add(slot)
        assert not writers or len(users) == 1, "a block is written while another sequence uses it"


def _split(values, size):
    return [tuple(values[start : start + size]) for start in range(0, len(values), size)]
