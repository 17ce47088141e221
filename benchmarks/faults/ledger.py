"""The files through which a chaos run and the services under it talk. They outlive every fault."""

import fcntl
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

LEDGER_VARIABLE = "CHAOS_LEDGER"


class Moment(StrEnum):
    """When a fault lands. tripwires.py says how each is recognized."""

    START_UP = "start-up"
    PREFILL = "prefill"
    DECODE = "decode"
    # These are the three parts of a recovery from an earlier fault.
    REJOIN = "recovery: rejoin"
    RESUBMIT = "recovery: resubmit"
    RECOMPUTE = "recovery: recompute"


class Order(NamedTuple):
    """A fault that waits for its moment."""

    moment: str
    victim: str  # "router", "scheduler", or a worker such as "worker 1"
    how: str  # "killed" or "frozen"
    offset: float  # from 0 to 1: how far into its moment the fault lands
    feature: str = ""  # in prefill and decode, the step must have this


class Strike(NamedTuple):
    """A fault that has landed, as the process that sent the signal recorded it."""

    moment: str
    victim: str
    how: str
    pid: int
    time: float  # all the processes of a machine share `time.monotonic()`
    evidence: str  # what that process was in the middle of


class Life(NamedTuple):
    """The latest process of a service."""

    pid: int
    seconds_to_start: float  # as of the service's last complete start
    ready_at: float | None = None  # when it last reported that it was ready


class Ledger:
    """A folder with the orders, the strikes, each service's life, and the audits of the blocks."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Whoever changes the orders holds this lock."""
        with (self.folder / "lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def orders(self) -> list[Order]:
        """They are carried out in turn, so only the first is armed."""
        return [Order(*fields) for fields in self._read("orders") or []]

    def set_orders(self, orders: Sequence[Order]) -> None:
        self._write("orders", orders)

    def life(self, service: str) -> Life | None:
        fields = self._read(service)
        return Life(*fields) if fields else None

    def set_life(self, service: str, life: Life) -> None:
        self._write(service, life)

    def strikes(self) -> list[Strike]:
        return [Strike(*fields) for fields in self._read_lines("strikes")]

    def add_strike(self, order: Order, pid: int, evidence: str) -> None:
        strike = Strike(order.moment, order.victim, order.how, pid, time.monotonic(), evidence)
        self._append("strikes", strike)

    def audits(self) -> list[int]:
        """The blocks that were still in use, each time that the last sequence was cancelled."""
        return self._read_lines("audits")

    def add_audit(self, num_blocks_in_use: int) -> None:
        self._append("audits", num_blocks_in_use)

    def _read(self, name: str) -> Any:
        path = self.folder / name
        return json.loads(path.read_text()) if path.exists() else None

    def _write(self, name: str, value: object) -> None:
        # The writer may be killed at any point, so a file appears whole or not at all.
        draft = self.folder / f"{name}.new"
        draft.write_text(json.dumps(value))
        draft.replace(self.folder / name)

    def _read_lines(self, name: str) -> list[Any]:
        path = self.folder / name
        *lines, _ = path.read_text().split("\n") if path.exists() else [""]
        return [json.loads(line) for line in lines]

    def _append(self, name: str, value: object) -> None:
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value) + "\n")
