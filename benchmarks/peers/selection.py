"""The flags that choose which engines `throughput` and `latency` run, and their start-up."""

from argparse import ArgumentParser, Namespace
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass

import psutil

from benchmarks.peers import servers
from benchmarks.peers.precisions import BITS, serve_arguments
from benchmarks.support.comparison import Side
from benchmarks.support.models import MODEL
from benchmarks.support.targets import TIMEOUT_SECONDS, LoadTarget, serve_nanoserve
from nanoserve.bench.streams import OpenAiStream
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES, Workload

OURS = "nanoserve"
# The bits of the weights with which each peer is run.
_PEERS = {"openvino": (16, 8, 4), "llama.cpp": (16, 8, 4), "transformers": (16,)}

# One workload's tokens/s in each round, by the bits of the weights and then by the engine's name.
EngineSpeeds = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class SelectedEngine:
    """A running engine, nanoserve or a peer, with weights of one precision."""

    name: str
    bits: int
    target: LoadTarget

    @property
    def label(self) -> str:
        return f"{self.name}, {self.bits} bits"

    def as_side(self) -> Side[Workload]:
        return self.target.as_side(self.label)


def make_parser(
    description: str | None, default_bits: list[int], has_gap_limit: bool = False
) -> ArgumentParser:
    epilog = "Other flags go to `nanoserve serve`. Run it on a machine that is otherwise idle."
    parser = ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bits", type=int, nargs="+", choices=BITS, default=default_bits)
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS))
    parser.add_argument(
        "--url",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME URL", "PID"),
        help="adds a 16-bit peer that is already running. Given its process id, it takes short "
        "turns like the others, and is suspended between them",
    )
    parser.add_argument("--avx2", action="store_true", help="limit nanoserve and llama.cpp to AVX2")
    parser.set_defaults(has_gap_limit=has_gap_limit)
    return parser


def start_engines(
    stack: ExitStack, arguments: Namespace, server_flags: list[str], workload: str
) -> list[SelectedEngine]:
    """Starts every selected engine that can run the workload. Closing `stack` stops them."""
    names = [OURS, *arguments.peers, *(words[0] for words in arguments.url)]
    has_duplicate_name = len(set(names)) < len(names)
    if has_duplicate_name or (arguments.url and 16 not in arguments.bits):
        raise SystemExit("each --url needs a name of its own, and 16 among --bits")

    engines = [_connect_to_url(*words) for words in arguments.url]
    for bits in arguments.bits:
        for name in OURS, *arguments.peers:
            if _can_run(name, bits, workload):
                server = _serve(name, bits, workload, arguments, server_flags)
                engines.append(SelectedEngine(name, bits, stack.enter_context(server)))
    return engines


def _connect_to_url(name: str, url: str, pid: str | None = None) -> SelectedEngine:
    process = psutil.Process(int(pid)) if pid else None
    target = LoadTarget(OpenAiStream(url, silence_seconds=TIMEOUT_SECONDS), process)
    target.warm_up()
    return SelectedEngine(name, 16, target)


def _can_run(name: str, bits: int, workload: str) -> bool:
    if name in _PEERS and bits not in _PEERS[name]:
        return False
    # These peers would compute the shared prefix for every request, which takes many minutes.
    return not (workload == "prefix" and name in ("transformers", "llama.cpp"))


def _serve(
    name: str, bits: int, workload: str, arguments: Namespace, server_flags: list[str]
) -> AbstractContextManager[LoadTarget]:
    if name == "openvino":
        return servers.openvino(arguments.model, bits)
    if name == "llama.cpp":
        concurrency = min(SHAPES[workload].requests, MAX_IN_FLIGHT)
        return servers.llama_cpp(arguments.model, bits, arguments.avx2, concurrency)
    if name == "transformers":
        return servers.transformers(arguments.model)
    model, *quantization = serve_arguments(arguments.model, bits)
    kernels = ["--cpu-kernels", "avx2"] if arguments.avx2 else []
    flags = *quantization, *server_flags, *kernels
    return serve_nanoserve(model, *flags, has_gap_limit=arguments.has_gap_limit)
