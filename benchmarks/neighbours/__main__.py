"""Measures what one key's expensive or abusive requests do to another key.

The server has a tiny model with a context of 8,192 tokens, and a small KV cache. The polite key
keeps one stream open, and sends 20 short streamed requests a second. The noisy key sends from
another process, and repeats its input for as long as the polite key measures.

Just before each case, the polite key measures a server that is merely full: the noisy key keeps
ordinary requests in all but 8 of the 256 slots, so that nothing has to queue. The figures are:

  first token  the 95th percentile, from the time at which the request was due
  gap          the 95th percentile by time: the stream spent 5% of its time in longer gaps
  memory       the peak of all the services together, over the first time that they were full
  refusal      the 95th percentile, from the request's last byte to the reply's first

The targets are 3 times the full server's first token and gap, 256 MiB and 0.2 s. Two keys that
both have work waiting should get tokens in the ratio of their weights, 1 and 3, within 10%.
"""

import argparse
import asyncio
import math
import multiprocessing
import resource
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.neighbours.calls import ANSWERED, call
from benchmarks.neighbours.cases import CASES, ORDINARY, SHARED_WORK, Case, SizedCall
from benchmarks.neighbours.noise import Flood, Noise, Ordinary, Repeated, Steady, Tally, make_noise
from benchmarks.neighbours.polite import GRACE_SECONDS, Delay, PoliteKey, delay_of
from benchmarks.neighbours.server import (
    HEAVY_KEY,
    HEAVY_WEIGHT,
    NOISY_KEY,
    NUM_SLOTS,
    ServiceWatch,
    Setup,
    port_of,
    serve,
)
from benchmarks.support.cluster import MIB

_MAX_SLOWDOWN = 3
_MAX_GROWTH = 256 * MIB
_MAX_REFUSAL_SECONDS = 0.2
_MAX_SHARE_ERROR = 0.1

_FULL = Steady(ORDINARY, NUM_SLOTS - 8)
# The full server's load ramps up for about as long as one of its calls takes, within these bounds.
_MIN_RAMP_SECONDS = 1
_MAX_RAMP_SECONDS = 25
# If a repeated call has no reply, neither its cost nor a slow refusal was seen. It then runs again,
# for this many times as long.
_PATIENCE = 4
# A server that has kept more than this is replaced, so that no case is blamed for an earlier one.
_MAX_KEPT = 64 * MIB
_MAX_IDLE_CPU_SHARE = 0.2
# A repeated call has this many versions, so that a cache does not answer most of the repeats.
_NUM_VERSIONS = 8
# In the search for the largest size, a call that is not refused within this time is accepted.
# If the full size was slow to be refused, the search waits longer.
_PROBE_SECONDS = 1.5
_SIZE_PRECISION = 1.1


class Period(NamedTuple):
    """What was seen during one load."""

    polite: PoliteKey
    noisy: Tally
    peak_memory: int
    num_log_lines: int


class Arena:
    """Runs loads against a server, which it replaces if a case needs another or has spoilt it."""

    def __init__(self, noisy_process: Executor, stack: ExitStack, seconds: float) -> None:
        self.seconds = seconds
        self._noisy_process = noisy_process
        self._stack = stack
        self._setup: Setup | None = None
        self._ramp_seconds: float = _MIN_RAMP_SECONDS

    def prepare(self, setup: Setup) -> None:
        if setup == self._setup and self._has_recovered():
            return
        self._stack.close()
        self._cluster = self._stack.enter_context(serve(setup))
        self._setup = setup
        self.port = port_of(self._cluster)
        self.usual_memory = self.measure_full(seconds=0.5)[0].peak_memory

    def measure_full(self, seconds: float) -> tuple[Period, float]:
        """Measures the server when it is merely full. Returns its tokens a second too."""
        period = self.measure(_FULL, seconds, self._ramp_seconds)
        capacity = max(period.noisy.num_tokens_lately, 1) / (seconds + GRACE_SECONDS)
        call_seconds = _FULL.num_sequences * ORDINARY.num_tokens / capacity
        self._ramp_seconds = min(max(call_seconds, _MIN_RAMP_SECONDS), _MAX_RAMP_SECONDS)
        return period, capacity

    def measure(self, noise: Noise, seconds: float, ramp_seconds: float = 0) -> Period:
        return asyncio.run(self._measure(noise, seconds, ramp_seconds))

    async def run(self, loads: Sequence[Noise], seconds: float, ramp_seconds: float) -> list[Tally]:
        start = time.monotonic() + ramp_seconds
        future = self._noisy_process.submit(make_noise, self.port, loads, start, start + seconds)
        return await asyncio.wrap_future(future)

    async def _measure(self, noise: Noise, seconds: float, ramp_seconds: float) -> Period:
        polite = PoliteKey(self.port)
        services = ServiceWatch(self._cluster)
        num_old_lines = len(self._cluster.log)
        watching = asyncio.create_task(services.run())
        noisy = asyncio.create_task(self.run([noise], seconds + GRACE_SECONDS, ramp_seconds))
        await asyncio.sleep(ramp_seconds)
        await polite.measure(seconds)
        [tally] = await noisy
        watching.cancel()
        return Period(polite, tally, services.peak_memory, len(self._cluster.log) - num_old_lines)

    def _has_recovered(self) -> bool:
        """Waits a moment for the services to fall idle, and then looks at their memory."""
        services = ServiceWatch(self._cluster)
        for _ in range(8):
            before = services.cpu_seconds()
            time.sleep(0.25)
            if services.cpu_seconds() - before < 0.25 * _MAX_IDLE_CPU_SHARE:
                return services.memory() - self.usual_memory < _MAX_KEPT
        return False


def run_case(arena: Arena, name: str, case: Case) -> dict[str, list[str]]:
    """Returns the targets that were missed, for the case and for its largest accepted size."""
    sized = case.noise
    if not isinstance(sized, SizedCall):
        _, missed = _compare(arena, f"{name}: {case.description}", case, sized)
        return {name: missed}

    def compare_size(label: str, size: int) -> tuple[Tally, list[str]]:
        noise = Repeated([sized.request(size) for _ in range(_NUM_VERSIONS if size < 10**6 else 1)])
        title = f"{label}: {case.description}, {size:,} {sized.unit}"
        return _compare(arena, title, case, lambda _: noise)

    tally, missed = compare_size(name, sized.size)
    results = {name: missed}
    if tally.replies and tally.replies[0].is_refusal:
        label = f"{name}, largest accepted"
        seconds = max(_PROBE_SECONDS, _PATIENCE * max(reply.seconds for reply in tally.replies))
        size = _largest_accepted(arena, case.setup, sized, seconds)
        _, results[label] = compare_size(label, size)
    return results


def _largest_accepted(arena: Arena, setup: Setup, sized: SizedCall, seconds: float) -> int:
    """Bisects on a logarithmic scale."""

    async def is_accepted(size: int) -> bool:
        try:
            reply = await asyncio.wait_for(call(arena.port, sized.request(size)), seconds)
        except TimeoutError:
            return True
        return reply.outcome == ANSWERED

    arena.prepare(setup)
    accepted, refused = 1, sized.size
    while refused > accepted * _SIZE_PRECISION + 1:
        size = math.ceil(math.sqrt(accepted * refused))
        if asyncio.run(is_accepted(size)):
            accepted = size
        else:
            refused = size
    return accepted


def _compare(
    arena: Arena, title: str, case: Case, noise: Callable[[float], Noise]
) -> tuple[Tally, list[str]]:
    """Prints a case's figures. Returns what the noisy key got, and the targets that were missed."""
    seconds = case.duration * arena.seconds
    arena.prepare(case.setup)
    full, capacity = arena.measure_full(seconds)
    load = noise(capacity)
    loud = arena.measure(load, seconds)
    if isinstance(load, Repeated) and load.num_clients == 1 and not loud.noisy.replies:
        arena.prepare(case.setup)
        loud = arena.measure(load, _PATIENCE * seconds)

    growth = loud.peak_memory - arena.usual_memory
    num_failures = loud.polite.num_failures
    lines = {
        "first token": _slowdown(loud.polite.first_token, full.polite.first_token),
        "gap": _slowdown(loud.polite.gap, full.polite.gap),
        "memory": (f"{growth / MIB:+.0f} MiB", growth < _MAX_GROWTH),
    }
    # A wait is cut off when the measurement ends, so the target must be well within its length.
    if full.polite.num_failures or _MAX_SLOWDOWN * full.polite.first_token.p95 > seconds:
        lines["baseline"] = "too slow to compare with; is the machine busy? Try --seconds", False
    if num_failures:
        lines["polite key"] = f"{num_failures} calls failed", False
    if waits := [reply.seconds for reply in loud.noisy.replies if reply.is_refusal]:
        refusal = delay_of(waits)
        lines["refusal"] = _milliseconds(refusal), refusal.p95 < _MAX_REFUSAL_SECONDS

    print(title)
    for what, (figures, is_met) in lines.items():
        print(f"  {what:12} {_verdict(is_met)} {figures}")
    outcomes = Counter(reply.outcome for reply in loud.noisy.replies)
    outcomes["still open"] = loud.noisy.num_sent - len(loud.noisy.replies)
    got = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.items() if count)
    print(f"  the noisy key's calls: {got}; {loud.num_log_lines:,} lines logged", flush=True)
    if isinstance(load, Flood):
        offered = loud.noisy.num_sent * ORDINARY.num_tokens / (seconds + GRACE_SECONDS)
        print(f"  it offered {offered / capacity:.1f} times the {capacity:,.0f} tokens/s")
    return loud.noisy, [what for what, (_, is_met) in lines.items() if not is_met]


def measure_shares(arena: Arena, name: str) -> list[str]:
    """Each key has more sequences open than the server has slots, so both always have work."""
    prompt_tokens, output_tokens = SHARED_WORK[name]
    loads = [
        Steady(Ordinary(key, prompt_tokens, output_tokens), NUM_SLOTS + 64)
        for key in (NOISY_KEY, HEAVY_KEY)
    ]
    arena.prepare(Setup())
    seconds = 2 * arena.seconds
    light, heavy = asyncio.run(arena.run(loads, seconds, ramp_seconds=arena.seconds))
    ratio = heavy.num_tokens_lately / max(light.num_tokens_lately, 1)
    is_met = abs(ratio / HEAVY_WEIGHT - 1) <= _MAX_SHARE_ERROR
    rates = [f"{tally.num_tokens_lately / seconds:,.0f}" for tally in (light, heavy)]
    print(f"{name}: prompts of {prompt_tokens} tokens, and answers of about {output_tokens}")
    print(f"  {'shares':12} {_verdict(is_met)} 1 to {ratio:.2f}: {' and '.join(rates)} tokens/s")
    return [] if is_met else ["shares"]


def _slowdown(loud: Delay, full: Delay) -> tuple[str, bool]:
    ratio = loud.p95 / full.p95
    figures = f"{ratio:.1f} times: {_milliseconds(loud)} against {_milliseconds(full)}"
    return figures, ratio <= _MAX_SLOWDOWN


def _milliseconds(delay: Delay) -> str:
    return f"{1000 * delay.p95:,.0f} ms (longest {1000 * delay.longest:,.0f})"


def _verdict(is_met: bool) -> str:
    return "met   " if is_met else "MISSED"


def main() -> None:
    names = [*SHARED_WORK, *CASES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--seconds", type=float, default=3, help="that each load is measured for")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"there is no case {min(unknown)!r}; choose from {', '.join(names)}")
    # The flood has thousands of connections open.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    results: dict[str, list[str]] = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as noisy_process, ExitStack() as stack:
        noisy_process.submit(make_noise, 0, [], 0, 0)  # It starts while the server does.
        arena = Arena(noisy_process, stack, arguments.seconds)
        for name in arguments.cases or names:
            if name in SHARED_WORK:
                results[name] = measure_shares(arena, name)
            else:
                results |= run_case(arena, name, CASES[name])
    misses = [f"{name} ({', '.join(missed)})" for name, missed in results.items() if missed]
    print(f"{len(results) - len(misses)} of {len(results)} cases met every target")
    if misses:
        print(f"missed: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
