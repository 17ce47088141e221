"""Runs an A/B comparison: the sides do the same work in turns, and their speeds become ratios.

cases:
  commit           this checkout against another one
  gaps             the default limit on the gaps between tokens against no limit
  implementations  transformers' modules against the native code, for one model
  kernels          int8 against 16 bits, two threads against one, and top-k against greedy decoding
  lora             LoRA adapters against the base model
  margins          a cluster against LLM in one process, and sampling against greedy decoding
  profiler         the profiler on against the profiler off
  ranks            two ranks against one
  sharing          a chat model and an embedding model busy at once against each alone
  speculation      speculative decoding against plain decoding
  structured       output under a JSON schema against free output

`CASE --help` lists a case's flags.
"""

import argparse
import pkgutil
from importlib import import_module

from benchmarks import cases
from benchmarks.support.models import MODEL

CASES = [module.name for module in pkgutil.iter_modules(cases.__path__)]


def main() -> None:
    chooser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("case", choices=CASES, metavar="CASE")
    chooser.add_argument("flags", nargs=argparse.REMAINDER, help="the case's own flags")
    chosen = chooser.parse_args()
    # Only the chosen case is imported, because some import large libraries.
    case = import_module(f"benchmarks.cases.{chosen.case}")

    parser = argparse.ArgumentParser(
        prog=f"{chooser.prog} {chosen.case}", description=case.__doc__, allow_abbrev=False
    )
    parser.add_argument("--model", default=MODEL, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    case.add_arguments(parser)
    if getattr(case, "TAKES_SERVER_FLAGS", False):
        parser.epilog = "Other flags go to `nanoserve serve`, on every side."
        arguments, server_flags = parser.parse_known_args(chosen.flags)
        arguments.server_flags = server_flags
    else:
        arguments = parser.parse_args(chosen.flags)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    case.run(arguments)


if __name__ == "__main__":
    main()
