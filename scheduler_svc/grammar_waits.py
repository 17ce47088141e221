"""The sequences that wait for their grammar. They are neither running nor in the waiting queue.

A sequence is *paused* when the workers did not have its mask in time, because its grammar is still
compiling or is slow to follow. It gives up its slot, and its blocks stay in the prefix cache. It is
queued again once the workers say that the mask is ready, so no step is spent on it in between.

A sequence is *held* before it starts, while its tenant's large grammars take all the memory that
they may have on the workers.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from nanoserve.common.cluster.protocol import compiled_grammar_bytes
from nanoserve.scheduler_svc.processing_table import ProcessingTable, SharedProcessing
from nanoserve.scheduler_svc.running_set import RunningSet
from nanoserve.scheduler_svc.sequence import Sequence
from nanoserve.scheduler_svc.waiting_queue import WaitingQueue

# A grammar of up to this length takes about a megabyte at most, and is never held.
_MAX_SMALL_GRAMMAR_LENGTH = 16 << 10
_MAX_BYTES_PER_TENANT = 96 << 20


class _LargeGrammars:
    """One tenant's sequences with large grammars, and the memory that the workers need for them."""

    def __init__(self) -> None:
        self.held: dict[Sequence, None] = {}  # in order of arrival
        self._num_bytes = 0
        self._num_sequences: Counter[SharedProcessing] = Counter()

    def has_room(self, shared: SharedProcessing) -> bool:
        return not self._num_bytes or self._num_bytes + self._cost(shared) <= _MAX_BYTES_PER_TENANT

    def reserve(self, shared: SharedProcessing) -> None:
        self._num_bytes += self._cost(shared)
        self._num_sequences[shared] += 1

    def release(self, shared: SharedProcessing) -> None:
        self._num_sequences[shared] -= 1
        if not self._num_sequences[shared]:
            del self._num_sequences[shared]
        self._num_bytes -= self._cost(shared)

    def _cost(self, shared: SharedProcessing) -> int:
        """The bytes for one more sequence. llguidance copies the grammar's text for each."""
        length = shared.grammar_length
        return length if shared in self._num_sequences else length + compiled_grammar_bytes(length)


class GrammarWaits:
    """Takes sequences out of the scheduler's two sets, and queues them again when they can run."""

    def __init__(self, waiting: WaitingQueue, running: RunningSet, table: ProcessingTable) -> None:
        self._waiting = waiting
        self._running = running
        self._table = table
        self._sequences: set[Sequence] = set()  # both the paused and the held
        self._counts: Counter[str] = Counter()  # of those, by tenant
        self._paused: dict[int, Sequence] = {}  # by serial number
        self._large: defaultdict[str, _LargeGrammars] = defaultdict(_LargeGrammars)  # by tenant

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence | None) -> bool:
        return sequence in self._sequences

    @property
    def paused(self) -> Collection[Sequence]:
        return self._paused.values()

    def count(self, tenant: str) -> int:
        return self._counts[tenant]

    def add(self, sequence: Sequence, is_suspect: bool) -> None:
        """Holds a sequence that was just queued, if there is no memory for its grammar.

        A suspect is never held, because those that it would wait for cannot run before it.
        """
        shared = self._table[sequence]
        if shared.grammar_length <= _MAX_SMALL_GRAMMAR_LENGTH:
            return
        large = self._large[shared.tenant]
        if is_suspect or (not large.held and large.has_room(shared)):
            large.reserve(shared)
        else:
            self._waiting.remove(sequence)
            large.held[sequence] = None
            self._begin_wait(sequence)

    def pause(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._paused[sequence.serial_number] = sequence
        self._begin_wait(sequence)

    def resume(self, serial_numbers: Iterable[int]) -> None:
        """Queues those of these sequences that are paused."""
        for number in serial_numbers:
            sequence = self._paused.pop(number, None)
            if sequence:
                self._end_wait(sequence)
                self._waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that has ended, and queues the held ones that now have room."""
        if sequence in self._sequences:
            self._paused.pop(sequence.serial_number, None)
            self._end_wait(sequence)
        shared = self._table[sequence]
        if shared.grammar_length <= _MAX_SMALL_GRAMMAR_LENGTH:
            return
        large = self._large[shared.tenant]
        if sequence in large.held:
            del large.held[sequence]
        else:
            large.release(shared)
        while large.held:
            first = next(iter(large.held))
            if not large.has_room(self._table[first]):
                break
            del large.held[first]
            large.reserve(self._table[first])
            self._end_wait(first)
            self._waiting.add(first)

    def _begin_wait(self, sequence: Sequence) -> None:
        self._sequences.add(sequence)
        self._counts[self._table[sequence].tenant] += 1

    def _end_wait(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        self._counts[self._table[sequence].tenant] -= 1
