"""Reads a training's losses for signs that it diverged, or that it ended while it was still learning fast."""

import statistics
from typing import Any

from tunelathe.model_kinds import ModelKind
from tunelathe.pipeline.figures import Training
from tunelathe.train.trend import LEAST_STEPS, exceeds, is_falling_fast, thirds

_FEWEST_JUDGED_STEPS = 6
_COLLAPSE = 0.25
"""A fall in the mean reward that the choice of prompts hardly explains."""


def learning_notices(training: Training, train: dict[str, Any], kind: ModelKind) -> list[str]:
    """`train` is the recipe's block, with the rate written out."""
    losses = training.losses
    if diverged := divergence(training, train.get("learning_rate", 0)):
        return [diverged]
    loss_shows_progress = not (kind.memorizes or training.rewards)
    if loss_shows_progress and is_falling_fast(losses) and not _is_cut_back(training):
        _, middle, last = thirds(losses)
        longer = "train.max_steps" if train["max_steps"] else "train.epochs"
        return [
            f"Training ended while it was still learning fast: its loss fell from {statistics.fmean(middle):.2f} to "
            f"{statistics.fmean(last):.2f} over the last third of its steps. Raise {longer}, or "
            f"train.learning_rate from {train['learning_rate']:g}, or set `search: auto`."
        ]
    return []


def divergence(training: Training, learning_rate: float) -> str | None:
    """What shows that a training diverged, with the remedy. None if it did not."""
    losses = training.losses
    if len(losses) < _FEWEST_JUDGED_STEPS or _is_cut_back(training):
        return None
    if training.rewards:  # whose loss says nothing of how it goes
        return _collapse([each.reward or 0 for each in training.rewards], learning_rate)
    first, middle, last = thirds(losses)
    lowest = min(first, middle, last, key=statistics.fmean)
    has_risen = len(losses) >= LEAST_STEPS and exceeds(last, lowest)
    # The first step's loss is the base model's. One row may be hard by chance, so it counts only if far exceeded.
    # A loss that falls again after that has still wiped out what the base model knew.
    highest = max(first, middle, last, key=statistics.median)
    has_blown_up = statistics.median(highest) > 1.5 * losses[0] + 1
    if not (has_risen or has_blown_up):
        return None
    start, peak = (losses[:1], highest) if has_blown_up else (lowest, last)
    return (
        f"Training diverged: its loss rose from {statistics.fmean(start):.2f} to {statistics.fmean(peak):.2f}. "
        f"Lower train.learning_rate from {learning_rate:g}, or set `search: auto`."
    )


def _collapse(rewards: list[float], learning_rate: float) -> str | None:
    *earlier, last = map(statistics.fmean, thirds(rewards))
    if max(earlier) - last < _COLLAPSE:
        return None
    return (
        f"Training diverged: its reward fell from {max(earlier):.2f} to {last:.2f}. "
        f"Lower train.learning_rate from {learning_rate:g}, or set train.beta or `search: auto`."
    )


def _is_cut_back(training: Training) -> bool:
    """Whether earlier weights were kept, because the validation loss had risen."""
    return training.kept_step is not None and training.kept_step < len(training.losses)
