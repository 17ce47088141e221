"""The states of recurrent layers: a running sequence's own, and snapshots for the prefix cache.

A state cannot be cut back to an earlier position, as a block table can. So a later request can
resume only where a snapshot was saved. A state is large, so one is saved only at likely places:

- Just before the end of a prompt, for a next turn whose template drops this turn's reasoning.
- At the last block boundary of an answer, for a next turn that repeats the answer.
- Where two prompts have diverged, such as at the end of a system prompt.
- At intervals in a long prompt, to bound what the first prompt to diverge from it recomputes.

A step reads one state for each sequence, and can write the state after any token to any other. So a
snapshot is never copied. Each draft token gets a state too, and the last accepted one is kept.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from nanoserve.common.cluster.cache_groups import blocks_per_kv_block, num_state_ids
from nanoserve.common.cluster.protocol import ZERO_STATE
from nanoserve.protos.worker_pb2 import Capabilities, Plan, StatePlan
from nanoserve.scheduler_svc.cache.pool import BlockPool, CacheEntry
from nanoserve.scheduler_svc.sequence import Sequence

# A template may trim this many tokens from an answer's end, or tokenize them in another way.
_ANSWER_END_TOKENS = 4
_MIN_JUNCTION_BLOCKS = 2  # a snapshot that saves fewer blocks is not worth its memory
_MIN_INTERVAL_BLOCKS = 16
# Draft tokens take at most this share of the pool, as their states push out the prefix cache.
_DRAFT_SHARE = 1 / 8
_MIN_DRAFTS = 4


class HeldState(NamedTuple):
    """A reference to a state, with the id under which the workers know its blocks."""

    entry: CacheEntry
    id: int


@dataclass(slots=True)
class SequenceStates:
    """The states of one running sequence."""

    own: HeldState  # each step overwrites this, unless its last position is in `saved`
    num_planned: int  # the tokens whose states earlier plans have placed
    answer_start: int  # the sequence's length when this run began
    # By position: the states that steps in flight write, or that the next step reads.
    saved: dict[int, HeldState] = field(default_factory=dict)
    wanted: set[int] = field(default_factory=set)  # the positions of snapshots for other requests
    # The snapshots at the answer's last two block boundaries. It does not hold them.
    answer_snapshots: list[CacheEntry] = field(default_factory=list)


class StateGroup:
    """Gives each running sequence a state, and saves snapshots while the pool has room for them."""

    def __init__(self, index: int, limits: Capabilities, pool: BlockPool) -> None:
        self.states: dict[Sequence, SequenceStates] = {}
        self.entry_by_hash = pool.entry_by_hash[index]
        self.entry_size = limits.cache_groups[index].blocks_per_entry
        self.max_drafts = max(int(_DRAFT_SHARE * limits.num_blocks / self.entry_size), _MIN_DRAFTS)
        self._index = index
        self._pool = pool
        self._block_size = limits.block_size
        # At this interval, a prompt's snapshots take as much memory as its keys and values.
        interval_blocks = self.entry_size // blocks_per_kv_block(limits)
        self._interval = max(interval_blocks, _MIN_INTERVAL_BLOCKS) * limits.block_size
        self._free_ids = list(reversed(range(num_state_ids(limits, limits.num_blocks))))
        self._unsent: dict[int, CacheEntry] = {}  # by id

    def longest_hit(self, sequence: Sequence, max_blocks: int) -> int:
        """The most blocks, up to `max_blocks`, after which there is a snapshot."""
        for index in reversed(range(max_blocks)):
            if sequence.block_hash(index, self._block_size) in self.entry_by_hash:
                return index + 1
        return 0

    def cached_entries(self, sequence: Sequence, num_blocks: int) -> list[CacheEntry]:
        """The snapshot after `num_blocks`, if there is one."""
        if num_blocks == 0:
            return []
        snapshot = self.entry_by_hash.get(sequence.block_hash(num_blocks - 1, self._block_size))
        return [snapshot] if snapshot else []

    def blocks_to_start(self, sequence: Sequence, num_cached_blocks: int) -> int:
        """The new blocks that `start` takes."""
        return self.entry_size

    def start(self, sequence: Sequence, num_cached_blocks: int, hit: list[CacheEntry]) -> None:
        """`hit` is the result of `cached_entries`, to which the caller has added a reference."""
        position = num_cached_blocks * self._block_size
        states = SequenceStates(self._new_state(sequence), position, len(sequence.token_ids))
        if hit:
            states.saved[position] = self._give_id(hit[0])
        states.wanted.add(sequence.blocks_before_reply(self._block_size) * self._block_size)
        self.states[sequence] = states

    def held_entries(self, sequence: Sequence) -> list[CacheEntry]:
        states = self.states[sequence]
        return [state.entry for state in (states.own, *states.saved.values())]

    def ask_for_snapshot(self, writer: Sequence, num_blocks: int, num_cached_blocks: int) -> bool:
        """Requests a snapshot of `writer` after `num_blocks`. Returns whether one is expected.

        None is if the writer is already past there, or the hit of `num_cached_blocks` ends nearby.
        """
        states = self.states[writer]
        position = num_blocks * self._block_size
        if position <= states.num_planned:
            return position in states.saved
        if num_blocks - num_cached_blocks >= _MIN_JUNCTION_BLOCKS:
            states.wanted.add(position)
        return position in states.wanted

    def blocks_for_drafts(self, num_drafts: int) -> int:
        """The new blocks that `add_drafts` takes, with the headroom that it must leave."""
        return num_drafts * self.entry_size + self._headroom

    def add_drafts(self, sequence: Sequence, num_drafts: int) -> None:
        """Takes a state for each of the draft tokens that will follow the scheduled ones."""
        saved = self.states[sequence].saved
        for offset in range(1, num_drafts + 1):
            saved[sequence.num_scheduled + offset] = self._new_state(sequence)

    def write_chunk(self, plan: StatePlan, sequence: Sequence, end: int, first_row: int) -> None:
        """Says which state a chunk reads, and where the states after its tokens go.

        `end` does not count its drafts, and `first_row` is its first token's index in the step.
        """
        states = self.states[sequence]
        start = states.num_planned
        states.num_planned = end
        plan.sources.append(states.saved.get(start, states.own).id if start else ZERO_STATE)

        next_boundary = (start // self._block_size + 1) * self._block_size
        for position in range(next_boundary, end + 1, self._block_size):
            if self._should_save(states, position):
                states.saved[position] = self._new_state(sequence)

        targets = {position: state for position, state in states.saved.items() if position > start}
        targets.setdefault(end, states.own)
        for position, state in targets.items():
            plan.target_rows.append(first_row + position - start - 1)
            plan.target_ids.append(state.id)

    def write_draft_pass(self, plan: StatePlan, sequence: Sequence, start: int, row: int) -> None:
        """Has a draft model go on from `start`, up to the token at `row` of its pass.

        Its pool has a state under each id too. It keeps its own under the sequence's own id.
        """
        own_id = self.states[sequence].own.id
        plan.sources.append(own_id if start else ZERO_STATE)
        plan.target_rows.append(row)
        plan.target_ids.append(own_id)

    def publish(self, sequence: Sequence, index: int, block_hash: bytes) -> None:
        """Caches the state after the block at `index`, if it was saved."""
        states = self.states[sequence]
        position = (index + 1) * self._block_size
        if position not in states.saved:
            return
        snapshot = states.saved[position].entry
        self._pool.publish(snapshot, block_hash)
        # Nobody knows where an answer will end, so it has a snapshot at every boundary for a while.
        if position >= states.answer_start and position not in states.wanted:
            states.answer_snapshots.append(snapshot)
            if len(states.answer_snapshots) > 2:
                self._pool.evict(states.answer_snapshots.pop(0))

    def free_passed_states(self, sequence: Sequence, end: int) -> None:
        """Frees the states that no step will read, once the tokens before `end` are committed."""
        states = self.states[sequence]
        states.num_planned = max(states.num_planned, end)  # accepted drafts move it on
        for position in sorted(states.saved):
            is_rejected_draft = position > sequence.num_scheduled
            if position < end or is_rejected_draft:
                self._drop(states.saved.pop(position))

    def free(self, sequence: Sequence) -> None:
        states = self.states.pop(sequence)
        for state in states.own, *states.saved.values():
            self._drop(state)
        # The snapshot before the last is of use only if the answer ends right after the last.
        if sequence.num_committed % self._block_size >= _ANSWER_END_TOKENS:
            for snapshot in states.answer_snapshots[:-1]:
                self._pool.evict(snapshot)
        for snapshot in states.answer_snapshots:
            self._pool.touch(snapshot)

    def write_changes(self, plan: Plan) -> None:
        """Adds to a plan the blocks of the ids that the workers have not been sent yet."""
        for state_id, entry in self._unsent.items():
            plan.states.new_ids.append(state_id)
            plan.states.new_block_ids.extend(entry.block_ids)
        self._unsent.clear()

    @property
    def _headroom(self) -> int:
        """The blocks that snapshots and drafts leave free, so that they cause no preemption."""
        return len(self.states)

    def _should_save(self, states: SequenceStates, position: int) -> bool:
        """Whether a block boundary is worth a snapshot, and the pool has room for it."""
        num_states = 1
        if position < states.answer_start and position not in states.wanted:
            if position % self._interval:
                return False
            # An interval snapshot must leave room for the requested snapshots after it.
            num_states += sum(wanted > position for wanted in states.wanted)
        return self._pool.num_free_blocks >= num_states * self.entry_size + self._headroom

    def _new_state(self, sequence: Sequence) -> HeldState:
        return self._give_id(self._pool.take(self._index, self.entry_size, sequence.tenant))

    def _give_id(self, entry: CacheEntry) -> HeldState:
        state_id = self._free_ids.pop()
        self._unsent[state_id] = entry
        return HeldState(entry, state_id)

    def _drop(self, state: HeldState) -> None:
        self._free_ids.append(state.id)
        self._pool.release(state.entry)
