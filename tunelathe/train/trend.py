"""Reads the trend of a training's losses."""

import math
import statistics
from collections.abc import Sequence

LEAST_STEPS = 12
"""Fewer show no trend."""
_LEAST_CHANGE, _LEAST_SHARE, _STANDARD_ERRORS = 0.1, 0.2, 3


def is_falling_fast(losses: list[float]) -> bool:
    """Whether the last third lies well below the middle one, and much is still left to learn."""
    if len(losses) < LEAST_STEPS:
        return False
    _, middle, last = thirds(losses)
    return exceeds(middle, last) and statistics.fmean(last) > _LEAST_CHANGE


def thirds(losses: list[float]) -> tuple[list[float], list[float], list[float]]:
    size = len(losses) // 3
    return losses[:size], losses[-2 * size : -size], losses[-size:]


def exceeds(high: Sequence[float], low: Sequence[float]) -> bool:
    """Whether one run of losses lies above another by much, and by more than their noise."""
    gap = statistics.fmean(high) - statistics.fmean(low)
    error = math.sqrt(sum(statistics.variance(part) / len(part) for part in (high, low)))
    return gap > max(_LEAST_CHANGE, _LEAST_SHARE * statistics.fmean(high), _STANDARD_ERRORS * error)
