"""Hooks that run inside the services, and carry out the ledger's orders.

A tiny model is in prefill for a millisecond, which no outside process could aim at. So the service
that is in an order's moment sends the signal itself, and stays there until the victim has stopped.
That is also the proof that the fault landed in its phase.
"""

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakSet

import psutil

from benchmarks.faults.ledger import Ledger, Life, Moment, Order
from nanoserve.common.cluster.heartbeat import Heartbeat

_SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}
_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE
# With an offset of 1, an order lets this many of its chances pass.
_MAX_CHANCES_PASSED = {
    Moment.PREFILL: 8,
    Moment.DECODE: 8,
    Moment.REJOIN: 4,
    Moment.RESUBMIT: 6,
    Moment.RECOMPUTE: 3,
}
# The workers go on meanwhile, so a fault finds them anywhere in their work.
_MAX_DELAY_SECONDS = 0.002
ALWAYS_DRAFTS_VARIABLE = "CHAOS_ALWAYS_DRAFTS"
_DRAFTS_PER_SEQUENCE = 2
_STEPS_AFTER_PREEMPTION = 4  # these steps count as having a preemption


def install(service: str, ledger: Ledger) -> None:
    """Hooks this process, which is about to run the service of that name."""
    tripwire = _Tripwire(ledger)
    _hook_start_up(service, ledger, tripwire)
    if service == "scheduler":
        _SchedulerHooks(ledger, tripwire).install()
        if os.environ.get(ALWAYS_DRAFTS_VARIABLE):
            _always_draft()
    elif service != "router":
        _hook_worker(service, tripwire)


class _Tripwire:
    """Carries out the armed order when its moment comes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._armed: Order | None = None
        self._num_chances = 0  # that the armed order has had in this process

    def reach(
        self,
        moment: Moment,
        evidence: str,
        features: Collection[str] = (),
        is_last_chance: bool = False,
    ) -> None:
        """Gives the armed order a chance, if this is its moment."""
        order = next(iter(self._ledger.orders()), None)
        if order is None or order.moment != moment or order.feature not in ("", *features):
            return
        if order != self._armed:
            self._armed = order
            self._num_chances = 0
        self._num_chances += 1
        if is_last_chance or self._num_chances > order.offset * _MAX_CHANCES_PASSED[moment]:
            time.sleep(order.offset * _MAX_DELAY_SECONDS)
            self.strike(order, evidence)

    def strike(self, order: Order, evidence: str) -> None:
        """Does nothing if the order has been withdrawn, or while its victim has no process."""
        ledger = self._ledger
        with ledger.locked():
            orders = ledger.orders()
            victim = ledger.life(order.victim)
            if orders[:1] != [order] or victim is None or not _is_running(victim.pid):
                return
            if any(strike.pid == victim.pid for strike in ledger.strikes()[-4:]):
                return  # it has struck itself, and is about to stop
            ledger.add_strike(order, victim.pid, evidence)
            ledger.set_orders(orders[1:])
            # No process may freeze while it holds the lock. So another one is struck while this
            # one has it, and this one after it has let go.
            if victim.pid != os.getpid():
                _stop(victim.pid, order.how)
                return
        _stop(victim.pid, order.how)


def _hook_start_up(service: str, ledger: Ledger, tripwire: _Tripwire) -> None:
    """A service is starting until it first reports that it is ready."""
    previous = ledger.life(service)
    started_at = time.monotonic()
    life = Life(os.getpid(), previous.seconds_to_start if previous else 0)
    ledger.set_life(service, life)
    lock = threading.Lock()  # keeps the service from becoming ready while it is struck

    def own_order() -> Order | None:
        order = next(iter(ledger.orders()), None)
        is_own = order and (order.moment, order.victim) == (Moment.START_UP, service)
        return order if is_own else None

    def strike_if_starting() -> None:
        with lock:
            if life.ready_at is None and (order := own_order()):
                seconds = time.monotonic() - started_at
                tripwire.strike(order, f"{seconds:.2f} s after its start, and not yet ready")

    def before_ready(*_: object, **__: object) -> None:
        nonlocal life
        strike_if_starting()  # this start may have been quicker than the timer
        with lock:
            now = time.monotonic()
            if life.ready_at is None:
                life = life._replace(seconds_to_start=now - started_at)
            life = life._replace(ready_at=now)
            ledger.set_life(service, life)

    _call_before(Heartbeat, "report_ready", before_ready)
    if order := own_order():
        threading.Timer(order.offset * life.seconds_to_start, strike_if_starting).start()


def _hook_worker(service: str, tripwire: _Tripwire) -> None:
    """A worker rejoins from the start of a new epoch until it has warmed up."""
    from nanoserve.worker.distributed.rendezvous import Rendezvous
    from nanoserve.worker.model_runner import ModelRunner

    def while_meeting(_: object, topic: str, *__: object) -> None:
        tripwire.reach(Moment.REJOIN, f"{service} meets the other ranks, at {topic!r}")

    def while_warming_up(*_: object) -> None:
        evidence = f"{service} allocates the cache of a new epoch"
        tripwire.reach(Moment.REJOIN, evidence, is_last_chance=True)

    _call_before(Rendezvous, "all_gather", while_meeting)
    _call_before(ModelRunner, "start", while_warming_up)


def _always_draft() -> None:
    """The speculator drafts only where its timings show a gain, which on a tiny model is rare."""
    from nanoserve.scheduler_svc.speculation.speculator import Speculator

    def choose_drafts(_: object, step: object, proposals: list[Any], max_drafts: int) -> float:
        for proposal in proposals:
            proposal.num_chosen = min(_DRAFTS_PER_SEQUENCE, len(proposal.token_ids), max_drafts)
            max_drafts -= proposal.num_chosen
        return math.inf  # the seconds that they save

    patch.object(Speculator, "_choose_drafts", choose_drafts).start()
    patch.object(Speculator, "_is_too_full_for_drafts", lambda *_: False).start()


class _StepInFlight(NamedTuple):
    """What a tripwire needs to know of a step. It is noted as the step is planned."""

    moments: dict[Moment, str]  # with the evidence for each
    features: set[str]


class _SchedulerHooks:
    """Recognizes the moments that the scheduler sees, and audits its blocks."""

    def __init__(self, ledger: Ledger, tripwire: _Tripwire) -> None:
        self._ledger = ledger
        self._tripwire = tripwire
        self._start_epoch()

    def install(self) -> None:
        from nanoserve.scheduler_svc.scheduler import Scheduler
        from nanoserve.scheduler_svc.server.worker_group import WorkerGroup

        _call_before(WorkerGroup, "form", self._start_epoch)
        _call_after(Scheduler, "add", self._on_added)
        _call_after(Scheduler, "plan", self._on_planned)
        _call_before(WorkerGroup, "collect", self._while_step_runs)
        _call_after(Scheduler, "cancel", self._audit)
        _call_after(Scheduler, "cancel_all", self._audit)
        _call_after(Scheduler, "fail_crashed", self._audit)

    def _start_epoch(self, *_: object) -> None:
        self._in_flight: deque[_StepInFlight] = deque()
        self._resubmitted: WeakSet[Any] = WeakSet()
        self._with_grammar: WeakSet[Any] = WeakSet()
        self._recent_preemptions: deque[int] = deque([0], _STEPS_AFTER_PREEMPTION + 1)

    def _on_added(
        self, _: object, scheduler: Any, owner: object, submission: Any, now: float, processing: Any
    ) -> None:
        num_output_tokens = len(submission.token_ids) - submission.num_prompt_tokens
        sequence = scheduler.sequences.get((owner, submission.id))
        if sequence is None:
            return
        if processing and processing.grammar:
            self._with_grammar.add(sequence)
        if submission.is_retry or num_output_tokens:
            self._resubmitted.add(sequence)
            evidence = f"a stream comes back with {num_output_tokens} tokens of its answer"
            self._tripwire.reach(Moment.RESUBMIT, evidence)

    def _on_planned(self, step: Any, scheduler: Any, *_: object) -> None:
        if step is None:
            return
        self._recent_preemptions.append(scheduler.num_preemptions)
        self._in_flight.append(_StepInFlight(self._moments(step.chunks), self._features(step)))

    def _moments(self, chunks: list[Any]) -> dict[Moment, str]:
        """Under load most steps mix prompts with decodes, and such a step may be in both phases."""
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence in self._resubmitted and sequence.report.first_token_at is None:
                span = f"tokens {chunk.start}:{chunk.end}"
                return {Moment.RECOMPUTE: f"a step recomputes {span} of a stream that came back"}
        moments = {}
        for chunk in chunks:
            num_prompt_tokens = chunk.sequence.options.num_prompt_tokens
            if chunk.start < num_prompt_tokens:
                span = f"tokens {chunk.start}:{chunk.end}"
                moments[Moment.PREFILL] = f"a step computes {span} of {num_prompt_tokens}"
        num_decodes = sum(chunk.is_decode for chunk in chunks)
        if 2 * num_decodes > len(chunks):
            moments[Moment.DECODE] = f"a step decodes {num_decodes} of its {len(chunks)} sequences"
        return moments

    def _features(self, step: Any) -> set[str]:
        sequences = [chunk.sequence for chunk in step.chunks]
        # A cache salt starts with the name of its tenant.
        tenants = {each.options.cache_salt.partition(":")[0] for each in sequences}
        has_preempted = self._recent_preemptions[0] < self._recent_preemptions[-1]
        present = {
            "an adapter": any(each.variant.adapter for each in sequences),
            "a grammar": any(each in self._with_grammar for each in sequences),
            "draft tokens": any(step.plan.draft_counts),
            "a recurrent state": step.plan.HasField("states"),
            "two keys and a preemption": len(tenants) > 1 and has_preempted,
        }
        return {feature for feature, is_present in present.items() if is_present}

    def _while_step_runs(self, *_: object) -> None:
        """The oldest step has gone to the workers, and cannot be committed until this returns."""
        step = self._in_flight.popleft()
        for moment, evidence in step.moments.items():
            self._tripwire.reach(moment, evidence, step.features)

    def _audit(self, _: object, scheduler: Any, *__: object) -> None:
        """The loss of a router or a worker cancels every sequence, which must free every block.

        A count at the end of the run would miss most leaks, as each epoch has a new pool.
        """
        if not scheduler.sequences:
            num_free = scheduler.blocks.pool.num_free_blocks
            self._ledger.add_audit(scheduler.limits.num_blocks - num_free)


def _call_before(owner: type, name: str, hook: Callable[..., None]) -> None:
    """`hook` gets the method's arguments."""
    method = getattr(owner, name)

    def hooked(*arguments: Any, **keywords: Any) -> Any:
        hook(*arguments, **keywords)
        return method(*arguments, **keywords)

    setattr(owner, name, hooked)


def _call_after(owner: type, name: str, hook: Callable[..., None]) -> None:
    """`hook` gets the method's result, and then its positional arguments."""
    method = getattr(owner, name)

    def hooked(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        hook(result, *arguments)
        return result

    setattr(owner, name, hooked)


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in _STOPPED
    return False


def _stop(pid: int, how: str) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, _SIGNALS[how])
    while _is_running(pid):
        time.sleep(0.0005)
