"""Student's t interval for a mean. Its distribution has a closed form for whole degrees of freedom."""

import math
import statistics
from collections.abc import Sequence


def interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """Of two or more values."""
    mean, error = statistics.fmean(values), statistics.stdev(values) / math.sqrt(len(values))
    margin = critical_value(confidence, len(values) - 1) * error
    return mean - margin, mean + margin


def critical_value(confidence: float, freedom: int) -> float:
    """The t that `confidence` of the distribution lies within, on either side."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """The share within t = sqrt(freedom) * tan(angle), as a sum over powers of the cosine."""
    cosine, total = math.cos(angle), 0.0
    term = cosine if freedom % 2 else 1.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if freedom % 2 else math.sin(angle) * total
