"""Measures how close a cluster comes to the machine's limits, and how much memory it takes."""

import argparse

from benchmarks.peers.precisions import BITS, serve_arguments, stored_bits
from benchmarks.support.cluster import MIB, Cluster, peak_memory
from benchmarks.support.limits import LimitsProbe, Roofline
from benchmarks.support.models import MODEL, kv_bytes_per_token, model_config
from benchmarks.support.summaries import median_and_range
from benchmarks.support.targets import NO_SPECULATION, LoadTarget
from nanoserve import Client, ModelConfig
from nanoserve.bench.streams import GrpcStream
from nanoserve.bench.workloads import Shape

_DECODE = Shape(requests=1, input_tokens=(8, 8), output_tokens=(64, 64))
_PREFILL = Shape(requests=1, input_tokens=(512, 512), output_tokens=(1, 1))


def report_shares_of_limits(
    target: LoadTarget, config: ModelConfig, bits: float, num_rounds: int, probe: LimitsProbe
) -> None:
    decode_percents = []
    prefill_percents = []
    for seed in range(num_rounds):
        prefill = _PREFILL.make_workload(seed)
        decode = _DECODE.make_workload(seed)
        # The limits drift. The probe measures the multiply rate first and the bandwidth last, so
        # in this order each run is next to the measurement of its own limit.
        prefill_seconds = target.run(prefill.jobs).seconds
        roofline = Roofline(config, bits, probe.measure())
        figures = target.run(decode.jobs)
        decode_seconds = (figures.request_ms["max"] - figures.first_token_ms["max"]) / 1000
        decode_percents.append(100 * roofline.decode_seconds(decode) / decode_seconds)
        prefill_percents.append(100 * roofline.prefill_seconds(prefill) / prefill_seconds)
    decode_share = median_and_range(decode_percents, ".0f")
    prefill_share = median_and_range(prefill_percents, ".0f")
    print(f"decode at batch 1 reads at {decode_share}% of the bandwidth")
    print(f"prefill multiplies at {prefill_share}% of the multiply rate")


def report_memory(cluster: Cluster, config: ModelConfig, bits: float, num_rounds: int) -> None:
    """The peak that it reports is the sum of each process's own peak resident set."""
    processes = [cluster.process, *cluster.process.children()]
    peak = sum(peak_memory(process) for process in processes)
    weights = config.num_parameters * bits / 8
    tokens_per_round = sum(
        shape.input_tokens[0] + shape.output_tokens[0] for shape in (_DECODE, _PREFILL)
    )
    cache = num_rounds * tokens_per_round * kv_bytes_per_token(config)
    print(
        f"peak memory {peak / MIB:.0f} MiB = weights {weights / MIB:.0f}"
        f" + KV written {cache / MIB:.0f} + the rest {(peak - weights - cache) / MIB:.0f}"
    )


def main() -> None:
    epilog = "Other flags go to `nanoserve serve`."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bits", type=int, nargs="+", choices=BITS, default=[16, 8])
    arguments, server_flags = parser.parse_known_args()
    config = model_config(arguments.model)
    probe = LimitsProbe(avx2="avx2" in server_flags)
    for bits in arguments.bits:
        model, *quantization = serve_arguments(arguments.model, bits)
        bits_per_weight = stored_bits(arguments.model, bits)
        with (
            Cluster(model, *NO_SPECULATION, *quantization, *server_flags) as cluster,
            Client(cluster.address) as client,
        ):
            print(f"{bits} bits: ready in {cluster.seconds_to_ready:.1f} s")
            target = LoadTarget(GrpcStream(client), cluster.process)
            target.warm_up()
            report_shares_of_limits(target, config, bits_per_weight, arguments.rounds, probe)
            report_memory(cluster, config, bits_per_weight, arguments.rounds)


if __name__ == "__main__":
    main()
