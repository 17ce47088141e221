"""Compares what the CPU kernels make of quantized weights, a second thread, and top-k with top-p.

Each part is a ratio between two clusters of one checkout. To see what a change did to a ratio, run
it again with --python.
"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from benchmarks.support.comparison import compare
from benchmarks.support.limits import LimitsProbe
from benchmarks.support.models import CONFIGS
from benchmarks.support.summaries import median_and_range
from benchmarks.support.targets import NanoserveTarget, serve_nanoserve
from nanoserve.bench.workloads import Shape

TAKES_SERVER_FLAGS = True

Serve = Callable[..., AbstractContextManager[NanoserveTarget]]

_DUMMY_WEIGHTS = "--load-format", "dummy"
# A small KV cache is soon reused, as a busy server's is. The first write to each page of a large
# one would cost both sides the same page faults.
_SMALL_CACHE = "--num-kvcache-blocks", 128
_PROMPT = Shape(requests=1, input_tokens=(512, 512), output_tokens=(1, 1))
_BATCH = Shape(requests=32, input_tokens=(4, 4), output_tokens=(48, 48))
_STREAM = Shape(requests=1, input_tokens=(4, 4), output_tokens=(128, 128))


def compare_int8(serve: Serve, arguments: Namespace) -> None:
    with (
        serve(arguments.model, *_SMALL_CACHE) as floats,
        serve(arguments.model, *_SMALL_CACHE, "--quantization", "int8") as int8,
    ):
        sides = [floats.as_side("16 bits"), int8.as_side("int8", baseline="16 bits")]
        for title, shape in ("a batch of 32", _BATCH), ("a prompt of 512 tokens", _PROMPT):
            compare(title, sides, [shape.make_workload(seed) for seed in range(arguments.rounds)])


def compare_int4(serve: Serve, arguments: Namespace) -> None:
    shapes = {"one stream": _STREAM, "a batch of 32": _BATCH, "a prompt of 512 tokens": _PROMPT}
    with (
        serve(arguments.model, *_SMALL_CACHE, "--quantization", "int8") as int8,
        serve(arguments.model, *_SMALL_CACHE, "--quantization", "int4") as int4,
    ):
        sides = [int8.as_side("int8"), int4.as_side("int4", baseline="int8")]
        for title, shape in shapes.items():
            compare(title, sides, [shape.make_workload(seed) for seed in range(arguments.rounds)])


def compare_threads(serve: Serve, arguments: Namespace) -> None:
    """The context is a cached prefix, so the clock sees only the decode steps."""
    shape = Shape(1, _STREAM.input_tokens, _STREAM.output_tokens, shared_tokens=arguments.context)
    with (
        serve(arguments.long_model, *_DUMMY_WEIGHTS, "--num-threads", 1) as one,
        serve(arguments.long_model, *_DUMMY_WEIGHTS, "--num-threads", arguments.threads) as many,
    ):
        sides = [one.as_side("1 thread"), many.as_side(f"{arguments.threads} threads", "1 thread")]
        title = f"one stream after {arguments.context:,} tokens"
        compare(title, sides, [shape.make_workload(seed=0)] * arguments.rounds)

    # Decoding is bound by memory, so a machine whose bandwidth does not scale sets a lower ratio.
    probe = LimitsProbe()
    gains = [
        probe.measure(arguments.threads).bandwidth / probe.measure(1).bandwidth
        for _ in range(arguments.rounds)
    ]
    print(f"  memory bandwidth: {median_and_range(gains, '.2f')} times that of 1 thread")


def compare_sampling(serve: Serve, arguments: Namespace) -> None:
    model = arguments.wide_model, *_DUMMY_WEIGHTS, *_SMALL_CACHE
    with serve(*model) as greedy, serve(*model, temperature=0.7, top_k=20, top_p=0.8) as sampling:
        sides = [greedy.as_side("greedy"), sampling.as_side("top-k and top-p", baseline="greedy")]
        for title, shape in ("one stream", _STREAM), ("a batch of 32", _BATCH):
            compare(title, sides, [shape.make_workload(seed) for seed in range(arguments.rounds)])


_PARTS = {
    "int8": compare_int8,
    "int4": compare_int4,
    "threads": compare_threads,
    "sampling": compare_sampling,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--python", default=sys.executable, help="another checkout's Python")
    parser.add_argument("--threads", type=int, default=2, help="how many to compare with one")
    parser.add_argument("--context", type=int, default=8000, help="in tokens, for `threads`")
    parser.add_argument("--long-model", default=CONFIGS / "one-kv-head", help="for `threads`")
    parser.add_argument("--wide-model", default=CONFIGS / "qwen3-0.6b", help="for `sampling`")


def run(arguments: Namespace) -> None:
    def serve(
        model: str, *flags: object, **sampling: Any
    ) -> AbstractContextManager[NanoserveTarget]:
        all_flags = *flags, *arguments.server_flags
        return serve_nanoserve(model, *all_flags, python=arguments.python, **sampling)

    for name in arguments.parts:
        _PARTS[name](serve, arguments)
