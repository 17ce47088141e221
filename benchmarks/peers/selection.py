"""The engines of a race, as its command line names them."""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass

import psutil

from benchmarks.contenders import MODEL, PATIENCE_SECONDS, Contender, nanoserve
from benchmarks.peers import servers
from nanoserve.bench.streams import OpenAiStream
from nanoserve.bench.workloads import MAX_IN_FLIGHT, SHAPES

OURS = "nanoserve"
_PEERS = {
    "openvino": servers.openvino,
    "llama.cpp": servers.llama_cpp,
    "transformers": servers.transformers,
}
# These would compute the shared prefix for every request, which takes many minutes a round.
_LEFT_OUT = {"prefix": {"transformers", "llama.cpp"}}


@dataclass(frozen=True)
class Entrant:
    name: str
    bits: int  # of its weights
    contender: Contender


def make_parser(description: str | None, bits: list[int]) -> argparse.ArgumentParser:
    epilog = "Other flags go to `nanoserve serve`. Run it on a machine that is otherwise idle."
    parser = argparse.ArgumentParser(description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bits", type=int, nargs="+", choices=[16, 8], default=bits)
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=list(_PEERS))
    parser.add_argument(
        "--url",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME URL", "PID"),
        help="one more 16-bit peer, already running. With its process id it takes short turns like "
        "the others, and is suspended between them",
    )
    parser.add_argument("--avx2", action="store_true", help="hold us and llama.cpp to AVX2")
    return parser


def start_all(
    stack: ExitStack, arguments: argparse.Namespace, flags: list[str], workload: str
) -> list[Entrant]:
    entrants, names = [], [OURS, *arguments.peers, *(each[0] for each in arguments.url)]
    if len(set(names)) < len(names) or (arguments.url and 16 not in arguments.bits):
        raise SystemExit("each --url needs a name of its own, and 16 among --bits")
    for name, url, *pid in arguments.url:
        process = psutil.Process(int(pid[0])) if pid else None
        stream = OpenAiStream(url, silence_seconds=PATIENCE_SECONDS)
        entrants.append(Entrant(name, 16, Contender(stream, process).warmed_up()))
    flags = [*flags, *(["--cpu-kernels", "avx2"] if arguments.avx2 else [])]
    peers = [name for name in arguments.peers if name not in _LEFT_OUT.get(workload, ())]
    options = {"avx2": arguments.avx2, "in_flight": min(SHAPES[workload].requests, MAX_IN_FLIGHT)}
    for bits in arguments.bits:
        own = ["--quantization", "int8"] if bits == 8 else []
        starts = {OURS: nanoserve(arguments.model, *own, *flags)}
        starts |= {name: _PEERS[name](arguments.model, bits, **options) for name in peers}
        entrants += [Entrant(n, bits, stack.enter_context(s)) for n, s in starts.items() if s]
    return entrants
