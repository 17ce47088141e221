"""What a running sequence holds on the workers: a slot, blocks, and perhaps an adapter."""

from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.scheduler_svc.adapter_slots import AdapterSlots
from nanoserve.scheduler_svc.block_manager import BlockManager
from nanoserve.scheduler_svc.sequence import Sequence


class RunningSet:
    def __init__(self, limits: Capabilities) -> None:
        self.blocks = BlockManager(limits.num_blocks, limits.block_size)
        self.running: dict[Sequence, None] = {}  # in order of admission
        # More streams than the steps have tokens for would only stand in a newcomer's way.
        most = limits.max_num_batched_tokens * limits.pipeline_parallel_size
        self.free_slots = list(reversed(range(min(limits.max_num_seqs, most))))
        self._adapters = AdapterSlots(limits.max_loras)

    def has_adapter_slot(self, sequence: Sequence) -> bool:
        digest = sequence.variant.adapter_digest
        return not digest or self._adapters.has_room(digest)

    def has_room(
        self, sequence: Sequence, prefix: list[int], without: list[Sequence] | None = None
    ) -> bool:
        """Now, or once the sequences in `without` have left."""
        has_slot = bool(self.free_slots or without)
        return has_slot and self.blocks.has_room(sequence, prefix, without or [])

    def take(self, sequence: Sequence, prefix: list[int], now: float) -> None:
        self.blocks.admit(sequence, prefix)
        self.running[sequence] = None
        if digest := sequence.variant.adapter_digest:
            sequence.adapter_slot = self._adapters.take(digest)
        sequence.begin_turn(self.free_slots.pop(), len(prefix) * self.blocks.block_size, now)

    def leave(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.blocks.release(sequence)
        self.free_slots.append(sequence.slot)
        if digest := sequence.variant.adapter_digest:
            self._adapters.release(digest)
        sequence.end_turn()
