"""What the profiler adds to a step, when it is on and when it is off."""

import argparse
import statistics
import time
import timeit
from pathlib import Path

from benchmarks.contenders import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.common.telemetry.spans import Recorder

_TINY = Path(__file__).parent / "configs/tiny"  # whose steps are short enough to show microseconds
_STEPS = 128
_SPANS_IN_A_STEP = 3  # planning, committing and detokenizing


def _step_seconds(llm: LLM) -> float:
    params = SamplingParams(temperature=0, max_tokens=_STEPS, ignore_eos=True)
    start = time.perf_counter()
    llm.generate([1], params, use_tqdm=False)
    return (time.perf_counter() - start) / _STEPS


def _hooks_when_off(recorder: Recorder) -> bool:
    for _ in range(_SPANS_IN_A_STEP):
        with recorder.span("scheduler", "schedule"):
            pass
    return recorder.is_on


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    off, on = (LLM(_TINY, load_format="dummy", profile=each) for each in (False, True))
    pairs = [(_step_seconds(off), _step_seconds(on)) for _ in range(100)]
    recorder, repeats = Recorder(), 100_000
    costs = {
        "off": timeit.timeit(lambda: _hooks_when_off(recorder), number=repeats) / repeats,
        "on": statistics.median(b - a for a, b in pairs),
    }
    with LLM(model) as llm:
        real = statistics.median(_step_seconds(llm) for _ in range(3))
    for state, seconds in costs.items():
        print(
            f"{state}: {seconds * 1e6:.1f} us a step, {seconds / real:.3%}"
            f" of this model's {real * 1e3:.1f} ms"
        )


if __name__ == "__main__":
    main()
