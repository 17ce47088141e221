"""Kills and freezes workers and the scheduler under seeded streams, whose answers must not change.

The streams use a plain gRPC stub that never retries, so any recovery is the server's own.
"""

import argparse
import random
import signal
import statistics
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
import psutil

from benchmarks.support.cluster import Cluster
from benchmarks.support.models import SMALL_MODEL
from nanoserve.protos.inference_pb2 import GenerateRequest, SamplingParams
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

_NUM_STREAMS = 32
_HEARTBEAT_TIMEOUT_SECONDS = 2
_GIVE_UP_SECONDS = 200
# This share of the faults is followed by another before the cluster has recovered.
_OVERLAPPING_SHARE = 0.15


@dataclass
class ChaosReport:
    """What happened to the streams during one run."""

    answers: int = 0
    failures: list[str] = field(default_factory=list)
    leaked_blocks: int = 0
    # For each kind of fault, the seconds from each fault until every stream had a new token.
    pauses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class _StreamedAnswer(NamedTuple):
    """The parts of an answer that a fault must not change."""

    token_ids: list[int]
    text: str
    finish_reason: int
    completion_tokens: int


class SeededStreams:
    """Repeats a fixed set of seeded requests, and checks them against their fault-free answers."""

    def __init__(self, channel: grpc.Channel, rng: random.Random, report: ChaosReport) -> None:
        self.last_token_times = [0.0] * _NUM_STREAMS
        self.should_stop = threading.Event()
        self._stub = InferenceServiceStub(channel)
        self._report = report
        self._requests = [_random_request(rng) for _ in range(_NUM_STREAMS)]
        with ThreadPoolExecutor(_NUM_STREAMS) as threads:
            self._expected = list(threads.map(self._read_answer, range(_NUM_STREAMS)))

    def repeat(self, index: int) -> int:
        """Repeats one request until `should_stop` is set, and returns how often it was sent."""
        num_answers = 0
        while not self.should_stop.is_set():
            try:
                if self._read_answer(index) != self._expected[index]:
                    self._report.failures.append(f"stream {index} changed")
            except grpc.RpcError as error:
                self._report.failures.append(f"stream {index} failed: {error.details()}")
                time.sleep(1)
            num_answers += 1
        return num_answers

    def _read_answer(self, index: int) -> _StreamedAnswer:
        token_ids: list[int] = []
        text = ""
        call = self._stub.GenerateStream(self._requests[index], timeout=2 * _GIVE_UP_SECONDS)
        for message in call:
            self.last_token_times[index] = time.monotonic()
            token_ids += message.delta.token_ids
            text += message.delta.text
        finish_reason = message.delta.finish_reason
        return _StreamedAnswer(token_ids, text, finish_reason, message.usage.completion_tokens)


def run(model: str, num_ranks: int, num_faults: int, seed: int) -> ChaosReport:
    rng = random.Random(seed)
    report = ChaosReport()
    flags = "--tensor-parallel-size", num_ranks, "--heartbeat-timeout", _HEARTBEAT_TIMEOUT_SECONDS
    with Cluster(model, *flags) as cluster, grpc.insecure_channel(cluster.address) as channel:
        streams = SeededStreams(channel, rng, report)
        with ThreadPoolExecutor(_NUM_STREAMS) as threads:
            answer_counts = threads.map(streams.repeat, range(_NUM_STREAMS))
            try:
                is_recovering = False
                for number in range(1, num_faults + 1):
                    time.sleep(rng.uniform(0, 3 if is_recovering else 1))
                    start = time.monotonic()
                    kind, victim = _inject_fault(cluster, rng, num_ranks)
                    if is_recovering:
                        kind = "during a recovery"
                    may_overlap = not is_recovering and number < num_faults
                    is_recovering = rng.random() < _OVERLAPPING_SHARE and may_overlap
                    if not is_recovering:
                        _wait_for_recovery(streams, victim)
                        report.pauses[kind].append(time.monotonic() - start)
            finally:
                streams.should_stop.set()
            report.answers = sum(answer_counts)
        report.leaked_blocks = cluster.leaked_blocks()
        report.failures += [line for line in cluster.log if "Traceback" in line]
    return report


def _random_request(rng: random.Random) -> GenerateRequest:
    sampling = SamplingParams(
        seed=rng.getrandbits(32),
        temperature=rng.choice([0, 0.8, 1.5]),
        top_p=rng.choice([1, 0.9]),
        max_tokens=rng.randint(16, 96),
        stop=rng.choice([[], ["the end", ". "]]),
    )
    prompt = f"Story number {rng.random()}. " * rng.randint(1, 3)
    return GenerateRequest(prompt=prompt, sampling=sampling)


def _inject_fault(
    cluster: Cluster, rng: random.Random, num_ranks: int
) -> tuple[str, psutil.Process]:
    """Kills or freezes a random service. Returns the kind of fault and the service's process."""
    name = rng.choice(["scheduler", *(f"worker {rank}" for rank in range(num_ranks))])
    verb, signal_number = rng.choice([("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)])
    while True:
        try:
            victim = cluster.services()[name]
            victim.send_signal(signal_number)
        except (KeyError, psutil.NoSuchProcess):  # The service is still being restarted.
            time.sleep(0.05)
        else:
            return f"{name.split()[0]} {verb}", victim


def _wait_for_recovery(streams: SeededStreams, victim: psutil.Process) -> None:
    """Returns once the victim is gone and every stream has had a token since."""
    psutil.wait_procs([victim], _GIVE_UP_SECONDS)
    # Tokens that were already on their way do not count as a recovery.
    counts_from = time.monotonic() + 0.3
    while min(streams.last_token_times) < counts_from:
        assert time.monotonic() < counts_from + _GIVE_UP_SECONDS, "the streams did not resume"
        time.sleep(0.02)


def print_report(report: ChaosReport, num_ranks: int, num_faults: int) -> None:
    print(
        f"{num_ranks} rank(s), {num_faults} faults: {report.answers} answers,"
        f" {len(report.failures)} failed or changed, {report.leaked_blocks} blocks leaked"
    )
    for kind, pauses in sorted(report.pauses.items()):
        times = f"median {statistics.median(pauses):.1f} s, longest {max(pauses):.1f} s"
        print(f"  {kind}, {len(pauses)} times: every stream resumed after {times}", flush=True)
    for failure in report.failures[:10]:
        print(f"  {failure}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="one run for each")
    parser.add_argument("--faults", type=int, default=50, help="in each run")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    exit_status = 0
    for num_ranks in arguments.ranks:
        report = run(arguments.model, num_ranks, arguments.faults, arguments.seed + num_ranks)
        print_report(report, num_ranks, arguments.faults)
        if report.failures or report.leaked_blocks:
            exit_status = 1
    raise SystemExit(exit_status)


if __name__ == "__main__":
    main()
