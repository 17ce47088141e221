"""A cluster's share of the machine's limits, and its memory. Other flags go to the server."""

import argparse
import re
from pathlib import Path

from benchmarks.cluster import Cluster
from benchmarks.contenders import MODEL, Contender
from benchmarks.limits import Probe, Work
from benchmarks.turns import spread
from nanoserve import Client
from nanoserve.bench.streams import GrpcStream
from nanoserve.bench.workloads import Shape
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.config import ModelConfig
from nanoserve.worker.models.registry import load_config

_DECODE, _PREFILL = Shape(1, (8, 8), (64, 64)), Shape(1, (512, 512), (1, 1))
_MIB = 2**20


def report_shares(
    cluster: Contender, config: ModelConfig, bits: int, rounds: int, probe: Probe
) -> None:
    reading, multiplying = [], []
    for number in range(rounds):
        decode, prefill = _DECODE.draw(number), _PREFILL.draw(number)
        # Each beside the probe's measurement of its own limit, as the limits drift.
        prefill_seconds = cluster.run(prefill.jobs).seconds
        work = Work(config, bits, probe.measure())
        figures = cluster.run(decode.jobs)
        decode_seconds = (figures.request_ms["max"] - figures.first_token_ms["max"]) / 1000
        reading.append(100 * work.decode(decode) / decode_seconds)
        multiplying.append(100 * work.prefill(prefill) / prefill_seconds)
    print(f"decode at batch 1 reads at {spread(reading, '.0f')}% of the bandwidth")
    print(f"prefill multiplies at {spread(multiplying, '.0f')}% of the multiply rate")


def report_memory(cluster: Contender, config: ModelConfig, bits: int, rounds: int) -> None:
    """The sum of each process's own peak resident set."""
    statuses = [
        Path(f"/proc/{each.pid}/status") for each in (cluster.process, *cluster.process.children())
    ]
    peak = sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", s.read_text())[0]) for s in statuses)
    tokens = rounds * sum(s.input_tokens[0] + s.output_tokens[0] for s in (_DECODE, _PREFILL))
    weights = config.num_parameters * bits // 8
    cache = tokens * 4 * config.num_layers * config.num_kv_heads * config.head_size
    print(
        f"peak memory {peak / _MIB:.0f} MiB = weights {weights / _MIB:.0f}"
        f" + KV written {cache / _MIB:.0f} + the rest {(peak - weights - cache) / _MIB:.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    arguments, flags = parser.parse_known_args()
    config, probe = load_config(open_checkpoint(arguments.model)), Probe("avx2" in flags)
    for bits, own in (16, []), (8, ["--quantization", "int8"]):
        with Cluster(arguments.model, *own, *flags) as server, Client(server.address) as client:
            print(f"{bits} bits: ready in {server.seconds_to_ready:.1f} s")
            cluster = Contender(GrpcStream(client), server.process).warmed_up()
            report_shares(cluster, config, bits, arguments.rounds, probe)
            report_memory(cluster, config, bits, arguments.rounds)


if __name__ == "__main__":
    main()
