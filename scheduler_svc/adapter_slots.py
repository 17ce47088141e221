"""Which LoRA adapters the workers hold. One stays until its slot is needed."""

from collections import Counter, OrderedDict


class AdapterSlots:
    def __init__(self, num_slots: int) -> None:
        self._slot_of: dict[str, int] = {}  # by digest
        self._users: Counter[int] = Counter()
        # In the order of reuse, each with the digest that it holds.
        self._idle = OrderedDict.fromkeys(range(num_slots), "")

    def has_room(self, digest: str) -> bool:
        return digest in self._slot_of or bool(self._idle)

    def take(self, digest: str) -> int:
        if digest not in self._slot_of:
            slot, evicted = next(iter(self._idle.items()))
            self._slot_of.pop(evicted, None)
            self._slot_of[digest] = slot
        self._idle.pop(slot := self._slot_of[digest], None)
        self._users[slot] += 1
        return slot

    def release(self, digest: str) -> None:
        self._users[slot := self._slot_of[digest]] -= 1
        if not self._users[slot]:
            self._idle[slot] = digest
