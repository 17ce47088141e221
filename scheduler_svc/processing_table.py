"""The logits processing of the live sequences. Sequences with the same one share a copy."""

from collections import Counter
from copy import copy

from nanoserve.protos.worker_pb2 import LogitsProcessing, Plan
from nanoserve.scheduler_svc.sequence import Sequence

# A tenant's different messages may take this much. The router and the workers hold them too.
_MAX_BYTES_PER_TENANT = 32 << 20


class SharedProcessing:
    """One LogitsProcessing message, and what is costly to read from it again and again."""

    def __init__(self, message: LogitsProcessing) -> None:
        self.message = copy(message)  # the original keeps the router's whole request in memory
        self.tenant = message.tenant
        self.num_bytes = message.ByteSize()
        self.grammar_length = len(message.grammar)
        self.num_sequences = 0
        self.is_on_workers = False


class ProcessingTable:
    """Keeps each LogitsProcessing, here and on the workers, until its last sequence has ended."""

    def __init__(self) -> None:
        self._by_id: dict[bytes, SharedProcessing] = {}
        self._bytes_by_tenant: Counter[str] = Counter()
        # The next plan tells the workers about these.
        self._dropped_ids: list[bytes] = []
        self._ended_sequence_ids: list[int] = []

    def __getitem__(self, sequence: Sequence) -> SharedProcessing:
        return self._by_id[sequence.options.logits_processing_id]

    def has_room(self, message: LogitsProcessing) -> bool:
        is_held = message.id in self._by_id
        return is_held or self._bytes_by_tenant[message.tenant] < _MAX_BYTES_PER_TENANT

    def add(self, sequence: Sequence, message: LogitsProcessing) -> None:
        if message.id not in self._by_id:
            shared = self._by_id[message.id] = SharedProcessing(message)
            self._bytes_by_tenant[shared.tenant] += shared.num_bytes
        self[sequence].num_sequences += 1

    def remove(self, sequence: Sequence) -> None:
        shared = self[sequence]
        shared.num_sequences -= 1
        if sequence.was_ever_admitted:
            self._ended_sequence_ids.append(sequence.serial_number)
        if shared.num_sequences:
            return
        del self._by_id[shared.message.id]
        self._bytes_by_tenant[shared.tenant] -= shared.num_bytes
        if shared.is_on_workers:
            self._dropped_ids.append(shared.message.id)

    def write_changes(self, plan: Plan) -> None:
        """Adds what the plan's admissions need and the workers lack, and what they may forget."""
        if self._ended_sequence_ids or self._dropped_ids:
            plan.ended_sequence_ids.extend(self._ended_sequence_ids)
            plan.dropped_logits_processing_ids.extend(self._dropped_ids)
            self._ended_sequence_ids.clear()
            self._dropped_ids.clear()
        if not self._by_id:
            return
        for admission in plan.admissions:
            shared = self._by_id.get(admission.logits_processing_id)
            if shared and not shared.is_on_workers:
                shared.is_on_workers = True
                plan.new_logits_processing.append(shared.message)
