"""The running sequences, and what each holds on the workers: a slot, blocks and an adapter."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.block_manager import BlockManager, CachedPrefix
from nanoserve.scheduler_svc.sequence import Sequence


class RunningSet:
    """The running sequences, in order of admission.

    A sequence gets its resources in `add`, and gives them all back in `remove`.
    """

    def __init__(self, limits: Capabilities, blocks: BlockManager) -> None:
        self._blocks = blocks
        self._sequences: dict[Sequence, None] = {}
        self._by_tenant: dict[str, dict[Sequence, None]] = {}
        # With more sequences than the steps have tokens for, decoding would leave nothing of the
        # token budget for a new request.
        max_decodes = limits.max_num_batched_tokens * limits.pipeline_parallel_size
        self.num_slots = min(limits.max_num_seqs, max_decodes)
        self._free_slots = list(reversed(range(self.num_slots)))
        self._adapters = AdapterSlots(limits.max_loras)

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def of(self, tenant: str) -> Collection[Sequence]:
        return self._by_tenant.get(tenant, ())

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    def has_room_for_adapter(self, sequence: Sequence) -> bool:
        digest = sequence.variant.adapter_digest
        return not digest or self._adapters.has_room(digest)

    def has_room(
        self, sequence: Sequence, prefix: CachedPrefix, without: list[Sequence] | None = None
    ) -> bool:
        """Whether there are a slot and blocks for it, once the sequences in `without` have left."""
        if not self._free_slots and not without:
            return False
        num_needed = self._blocks.blocks_to_allocate(sequence, prefix, without or [])
        return num_needed <= self._blocks.pool.num_free_blocks

    def add(self, sequence: Sequence, prefix: CachedPrefix, now: float) -> None:
        """Starts a sequence for which there is room."""
        self._blocks.allocate(sequence, prefix)
        self._sequences[sequence] = None
        self._by_tenant.setdefault(sequence.tenant, {})[sequence] = None
        if sequence.variant.adapter_digest:
            sequence.adapter_slot = self._adapters.take(sequence.variant.adapter_digest)
        num_cached_tokens = prefix.num_blocks * self._blocks.block_size
        sequence.start_run(self._free_slots.pop(), num_cached_tokens, now)

    def remove(self, sequence: Sequence) -> None:
        """Frees the blocks and slots of a sequence that has ended, or has been preempted."""
        del self._sequences[sequence]
        del self._by_tenant[sequence.tenant][sequence]
        self._blocks.free(sequence)
        self._free_slots.append(sequence.slot)
        if sequence.variant.adapter_digest:
            self._adapters.release(sequence.variant.adapter_digest)
        sequence.end_run()


class AdapterSlots:
    """Tracks which LoRA adapters the workers hold. An unused one stays until its slot is needed."""

    def __init__(self, num_slots: int) -> None:
        self._slot_by_digest: dict[str, int] = {}
        self._num_users: Counter[int] = Counter()  # by slot
        # The slots that no running sequence uses, least recently used first, each with the digest
        # of the adapter that it still holds.
        self._idle_slots = OrderedDict.fromkeys(range(num_slots), "")

    def has_room(self, digest: str) -> bool:
        return digest in self._slot_by_digest or bool(self._idle_slots)

    def take(self, digest: str) -> int:
        """Returns the adapter's slot. If it has none, it replaces an idle adapter."""
        if digest not in self._slot_by_digest:
            idle_slot, evicted_digest = next(iter(self._idle_slots.items()))
            self._slot_by_digest.pop(evicted_digest, None)
            self._slot_by_digest[digest] = idle_slot
        slot = self._slot_by_digest[digest]
        self._idle_slots.pop(slot, None)
        self._num_users[slot] += 1
        return slot

    def release(self, digest: str) -> None:
        slot = self._slot_by_digest[digest]
        self._num_users[slot] -= 1
        if self._num_users[slot] == 0:
            self._idle_slots[slot] = digest
