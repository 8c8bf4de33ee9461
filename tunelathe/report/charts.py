"""Turns figures into places on a chart. The page draws them."""

import math
import statistics
from dataclasses import dataclass

from tunelathe.pipeline.figures import ModelResult, Training

LEFT, RIGHT, TOP, BOTTOM = 52, 540, 14, 216
_MOST_POINTS = 400
_LABEL_HEIGHT, _LABEL_WIDTH = 14, 110


@dataclass(frozen=True)
class Axis:
    ticks: list[float]
    start: float
    end: float

    @classmethod
    def covering(cls, low: float, high: float, start: float, end: float, least_step: float = 1e-3) -> "Axis":
        rough = max((high - low) / 5, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough * 0.999)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        return cls([round(number * step, 9) for number in range(first, last + 1)], start, end)

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Point:
    name: str
    x: float
    y: float
    span: list[float]
    """The ends of its interval."""
    label: float
    """The height of its name."""


@dataclass(frozen=True)
class Scatter:
    x: Axis
    y: Axis
    points: list[Point]
    hardware: str | None


@dataclass(frozen=True)
class Curve:
    x: Axis
    y: Axis
    line: str
    held_out: list[tuple[float, float]]


def quality_against_speed(models: list[ModelResult], metric: str) -> list[Scatter]:
    """One chart for each kind of hardware, of the models whose held-out requests were timed."""
    timed = [model for model in models if model.replay and model.score(metric) is not None]
    kinds = dict.fromkeys(model.hardware for model in timed)
    return [_scatter([model for model in timed if model.hardware == kind], metric) for kind in kinds]


def loss_curve(training: Training) -> Curve | None:
    losses = training.losses
    if not losses:
        return None
    each = math.ceil(len(losses) / _MOST_POINTS)
    line = [(start + 1, statistics.fmean(losses[start : start + each])) for start in range(0, len(losses), each)]
    held_out = [(point.step, point.loss) for point in training.evaluations]
    x = Axis.covering(0, len(losses), LEFT, RIGHT, 1)
    y = Axis.covering(0, max(loss for _, loss in line + held_out), BOTTOM, TOP)
    drawn = " ".join(f"{x.at(step)},{y.at(loss)}" for step, loss in line)
    return Curve(x, y, drawn, [(x.at(step), y.at(loss)) for step, loss in held_out])


def _scatter(models: list[ModelResult], metric: str) -> Scatter:
    rates = [model.replay.requests_per_s for model in models if model.replay]
    scores = [100 * (model.score(metric) or 0) for model in models]
    intervals = [[100 * end for end in model.intervals.get(metric) or ()] for model in models]
    spans = [interval or [score, score] for interval, score in zip(intervals, scores, strict=True)]
    x = Axis.covering(0, 1.2 * max(rates), LEFT, RIGHT)
    y = Axis.covering(max(0, min(map(min, spans)) - 2), min(100, max(map(max, spans)) + 2), BOTTOM, TOP)
    points: list[Point] = []
    for model, rate, score, span in zip(models, rates, scores, spans, strict=True):
        left = x.at(rate)
        label = y.at(score) + (16 if y.at(score) < BOTTOM - 40 else -6)
        while any(abs(each.x - left) < _LABEL_WIDTH and abs(each.label - label) < _LABEL_HEIGHT for each in points):
            label += _LABEL_HEIGHT
        points.append(Point(model.name, left, y.at(score), list(map(y.at, span)), label))
    return Scatter(x, y, points, models[0].hardware)
