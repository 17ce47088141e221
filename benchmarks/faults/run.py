"""Runs one part of the chaos: one set-up's server, its streams, and a seed's faults."""

import os
import random
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

from benchmarks.faults.ledger import LEDGER_VARIABLE, Ledger, Moment, Order, Strike
from benchmarks.faults.server import COLD_VARIABLE
from benchmarks.faults.setups import ADAPTERS, REPLACED_ADAPTER, SETUPS
from benchmarks.faults.streams import GIVE_UP_SECONDS, SeededStreams
from benchmarks.faults.tripwires import ALWAYS_DRAFTS_VARIABLE
from benchmarks.support.cluster import Cluster

# A stream that is in four crashes without a new token is taken for their cause, and fails.
_MAX_FAULTS_IN_A_ROW = 3
# A freeze costs `heartbeat_timeout` of waiting, and twelve times that while a service loads.
_FROZEN_SHARE = 1 / 3
_FROZEN_SHARE_IN_START_UP = 1 / 6
_REPLACEMENT_SECONDS = 0.3
_FLAGS = "--max-num-batched-tokens", 64, "--max-seq-len", 512, "--num-threads", 1


@dataclass(frozen=True)
class Part:
    """What to run. The parts of a run are independent."""

    setup: str
    seed: int
    num_faults: int
    heartbeat_timeout: float = 1
    is_cold: bool = False
    model: str | None = None  # in place of the set-up's tiny checkpoint


@dataclass
class PartReport:
    """What happened in one part. It can be saved as JSON."""

    setup: str
    seed: int
    seconds: float = 0
    strikes: list[Strike] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    # For each kind of fault, the seconds from each until every stream had a new token.
    pauses: dict[str, list[float]] = field(default_factory=dict)


class _Faults:
    """Orders faults in bursts, and waits for the streams to resume after each."""

    def __init__(self, part: Part, ledger: Ledger, rng: random.Random) -> None:
        self._setup = SETUPS[part.setup]
        self._workers = [f"worker {rank}" for rank in range(self._setup.num_ranks)]
        self._ledger = ledger
        self._rng = rng

    def ready_router(self) -> int | None:
        router = self._ledger.life("router")
        if router is None or router.ready_at is None or router.pid in self._struck_pids():
            return None
        return router.pid

    def run_burst(self, max_faults: int, streams: SeededStreams) -> list[Strike]:
        """Returns the faults that landed. A recovery may be over before a later one's moment."""
        ledger = self._ledger
        num_before = len(ledger.strikes())
        orders = self._random_burst()[:max_faults]
        with ledger.locked():
            ledger.set_orders(orders)
        ordered_at = time.monotonic()
        strikes: list[Strike] = []
        while time.monotonic() < (strikes[-1].time if strikes else ordered_at) + GIVE_UP_SECONDS:
            time.sleep(0.02)
            with ledger.locked():
                strikes = ledger.strikes()[num_before:]
                awaited = self._awaited(streams)
                if strikes and not awaited:
                    ledger.set_orders([])
                    return strikes
        if strikes:
            raise TimeoutError(f"{awaited} did not come back after {strikes}")
        raise TimeoutError(f"the moment never came for {orders[0]}")

    def _random_burst(self) -> list[Order]:
        """The first fault finds a healthy cluster, and each other one the effects of the last."""
        rng = self._rng
        first = self._order(rng.choice([Moment.PREFILL, Moment.DECODE]), self._random_victim())
        orders = [first._replace(feature=self._setup.feature)]
        for _ in range(rng.randrange(_MAX_FAULTS_IN_A_ROW)):
            last = orders[-1]
            moments = [Moment.RESUBMIT, Moment.RECOMPUTE]
            if last.victim != "router":  # the loss of a router starts no new epoch
                moments.append(Moment.REJOIN)
            if rng.random() < 0.5:
                orders.append(self._order(Moment.START_UP, last.victim))
            else:
                orders.append(self._order(rng.choice(moments), self._random_victim()))
        return orders

    def _random_victim(self) -> str:
        return self._rng.choice(["router", "scheduler", self._rng.choice(self._workers)])

    def _order(self, moment: Moment, victim: str) -> Order:
        share = _FROZEN_SHARE_IN_START_UP if moment is Moment.START_UP else _FROZEN_SHARE
        how = "frozen" if self._rng.random() < share else "killed"
        return Order(moment, victim, how, offset=self._rng.random())

    def _awaited(self, streams: SeededStreams) -> str | None:
        """Names a service that is not back, or else a stream that has had no token since."""
        struck_pids = self._struck_pids()
        ready_at = 0.0
        for service in "router", "scheduler", *self._workers:
            life = self._ledger.life(service)
            if life is None or life.ready_at is None or life.pid in struck_pids:
                return service
            ready_at = max(ready_at, life.ready_at)
        for stream, last_token_at in enumerate(streams.last_token_times):
            if last_token_at < ready_at:
                return f"stream {stream}"
        return None

    def _struck_pids(self) -> set[int]:
        """Only the latest count, because the system uses process ids again."""
        return {strike.pid for strike in self._ledger.strikes()[-_MAX_FAULTS_IN_A_ROW:]}


def run_part(part: Part, checkpoints: Path) -> PartReport:
    setup = SETUPS[part.setup]
    rng = random.Random(f"{part.setup} {part.seed}")
    report = PartReport(part.setup, part.seed)
    start = time.monotonic()
    model = part.model or checkpoints / setup.checkpoint
    flags = [*_FLAGS, "--heartbeat-timeout", part.heartbeat_timeout]
    flags += [word.format(folder=checkpoints) for word in setup.flags.split()]
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
        ledger = Ledger(Path(folder))
        env = {LEDGER_VARIABLE: folder, COLD_VARIABLE: "1" if part.is_cold else ""}
        env[ALWAYS_DRAFTS_VARIABLE] = "1" if setup.feature == "draft tokens" else ""
        with Cluster(model, *flags, module="benchmarks.faults.server", env=env) as cluster:
            faults = _Faults(part, ledger, rng)
            streams = SeededStreams(cluster.address, setup, rng, faults.ready_router)
            try:
                with _replacing_an_adapter(setup.models, checkpoints), streams.running():
                    while (num_left := part.num_faults - len(report.strikes)) > 0:
                        _record_burst(report, faults.run_burst(num_left, streams))
                ledger.add_audit(cluster.leaked_blocks())
            except TimeoutError as error:
                report.failures.append(f"{error}; the log ends:\n{''.join(cluster.log[-20:])}")
            report.failures += streams.failures
            report.counts.update(streams.counts)
            _check_services(report, cluster.log, ledger)
    report.seconds = time.monotonic() - start
    return report


@contextmanager
def _replacing_an_adapter(models: Sequence[str], checkpoints: Path) -> Iterator[None]:
    """Points the link at another adapter several times a second, if the streams name it."""
    if REPLACED_ADAPTER not in models:
        yield
        return
    is_done = threading.Event()
    targets = cycle(ADAPTERS)
    draft = checkpoints / "adapters" / f".link-{os.getpid()}"  # parts may share the folder

    def replace_once() -> None:
        draft.symlink_to(next(targets))
        draft.replace(draft.with_name(REPLACED_ADAPTER))

    def keep_replacing() -> None:
        while not is_done.wait(_REPLACEMENT_SECONDS):
            replace_once()

    replace_once()
    thread = threading.Thread(target=keep_replacing)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def _record_burst(report: PartReport, strikes: list[Strike]) -> None:
    report.strikes += strikes
    last = strikes[-1]
    kind = f"{last.victim.split()[0]} {last.how}" if len(strikes) == 1 else "several in a row"
    report.pauses.setdefault(kind, []).append(time.monotonic() - last.time)


def _check_services(report: PartReport, log: list[str], ledger: Ledger) -> None:
    """Checks the audits, the log, and that the supervisor restarted each victim."""
    audits = ledger.audits()
    report.counts["audits of the blocks"] = len(audits)
    report.counts["blocks leaked"] = sum(audits)
    report.counts["loads of a replaced adapter"] = sum("from its copy" in line for line in log)
    for index, line in enumerate(log):
        if "Traceback" in line:
            report.failures.append("".join(log[index : index + 40]))

    seen: Counter[tuple[str, str]] = Counter()
    for line in log:
        if restart := re.search(r"restarting (?:the )?(.+?) in \S+ s: (.*)", line):
            victim, cause = restart.groups()
            how = "killed" if "signal 9" in cause else "frozen" if "silent" in cause else cause
            seen[victim, how] += 1
    ordered = Counter((strike.victim, strike.how) for strike in report.strikes)
    # Causes are not compared, because a busy machine can make a victim count as frozen first.
    restarted = Counter(victim for victim, _ in seen.elements())
    for victim, number in (Counter(strike.victim for strike in report.strikes) - restarted).items():
        report.failures.append(f"the supervisor missed {number} faults of {victim}")
    for (victim, how), number in (seen - ordered).items():
        report.counts[f"restarts that were not ordered ({victim}: {how})"] = number
        # A rank is meant to exit if it is left waiting for one that was lost.
        if how not in ("killed", "frozen") and "of an epoch that is over" not in how:
            report.failures.append(f"{victim} failed by itself {number} times: {how}")
