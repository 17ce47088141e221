"""Summarizes the figures of several rounds as text."""

import math
import statistics
from collections.abc import Sequence

# Student's t for a 95% interval, from 1 degree of freedom up. The last value also serves for more
# degrees of freedom, where it makes the interval a little too wide.
_STUDENT_T = 12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23


def median_and_range(values: Sequence[float], style: str = ".1f") -> str:
    return _with_bounds(statistics.median(values), min(values), max(values), style)


def ratio_and_interval(
    values: Sequence[float], baselines: Sequence[float], style: str = ".2f"
) -> str:
    """Returns the geometric mean of the rounds' ratios, with its 95% confidence interval."""
    logs = [math.log(value / base) for value, base in zip(values, baselines, strict=True)]
    mean = statistics.fmean(logs)
    if len(logs) == 1:
        return f"{math.exp(mean):{style}}"
    degrees_of_freedom = min(len(logs) - 1, len(_STUDENT_T))
    standard_error = statistics.stdev(logs) / math.sqrt(len(logs))
    margin = _STUDENT_T[degrees_of_freedom - 1] * standard_error
    return _with_bounds(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), style)


def _with_bounds(middle: float, low: float, high: float, style: str) -> str:
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"
