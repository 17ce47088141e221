"""nanoserve's benchmarks. docs/benchmarks.md has their results and their method.

Run a module at this level with `python -m benchmarks.NAME`; `--help` lists its flags.

    cases/       the A/B comparisons that `benchmarks.compare` runs
    configs/     model shapes, for runs with dummy weights
    faults/      the set-ups, the streams and the fault injection of `chaos`
    gpu/         `make gpu-check`
    neighbours/  `make neighbours`
    peers/       the other engines, which `throughput`, `latency` and `embeddings` compare with
    support/     what the benchmarks share
    sweep/       the small checkpoints and the comparison of `architectures`
"""

from pathlib import Path

ROOT = Path(__file__).parents[1]
