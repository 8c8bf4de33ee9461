"""Reads a training's losses for signs that it diverged, or that it ended while it was still learning fast."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from tunelathe.pipeline.figures import Training

_LEAST_STEPS = 12
_LEAST_CHANGE, _LEAST_SHARE, _STANDARD_ERRORS = 0.1, 0.2, 3


def learning_notices(training: Training, train: dict[str, Any]) -> list[str]:
    """`train` is the recipe's block, with the rate written out."""
    losses = training.losses
    is_cut_back = training.kept_step is not None and training.kept_step < len(losses)  # the held-out loss had risen
    if len(losses) < _LEAST_STEPS or is_cut_back:
        return []
    size = len(losses) // 3
    middle, last = losses[-2 * size : -size], losses[-size:]
    lowest = min(losses[:size], middle, last, key=statistics.fmean)
    said = f" from {train['learning_rate']:g}"
    # The first step's loss is the base model's. One row may be hard by chance, so it counts only if far exceeded.
    if _exceeds(last, lowest) or statistics.median(last) > 1.5 * losses[0] + 1:
        start = min(losses[0], statistics.fmean(lowest))
        return [
            f"Training diverged: its loss rose from {start:.2f} to {statistics.fmean(last):.2f}. "
            f"Lower train.learning_rate{said}, or set `search: auto`."
        ]
    if _exceeds(middle, last) and statistics.fmean(last) > _LEAST_CHANGE:  # or else little is left to learn
        longer = "train.max_steps" if train["max_steps"] else "train.epochs"
        return [
            f"Training ended while it was still learning fast: its loss fell from {statistics.fmean(middle):.2f} to "
            f"{statistics.fmean(last):.2f} over the last third of its steps. Raise {longer}, or "
            f"train.learning_rate{said}, or set `search: auto`."
        ]
    return []


def _exceeds(high: Sequence[float], low: Sequence[float]) -> bool:
    """Whether one run of losses lies above another by much, and by more than their noise."""
    gap = statistics.fmean(high) - statistics.fmean(low)
    error = math.sqrt(sum(statistics.variance(part) / len(part) for part in (high, low)))
    return gap > max(_LEAST_CHANGE, _LEAST_SHARE * statistics.fmean(high), _STANDARD_ERRORS * error)
