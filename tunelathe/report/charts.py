"""Turns figures into places on a chart. The page draws them.

Places across are percentages and heights are pixels, so a chart fits any width and its text keeps its size.
"""

import math
import statistics
from dataclasses import dataclass, replace

from tunelathe.pipeline.figures import Deferral, ModelResult, Training

LEFT, RIGHT = 0, 100
TOP, BOTTOM = 14, 216
_MOST_POINTS = 400
_LABEL_HEIGHT = 14
_LETTER_WIDTH = 2.6  # as a percentage of a chart on a phone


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
        return round(self.start + share * (self.end - self.start), 2)


@dataclass(frozen=True)
class Point:
    name: str
    x: float
    y: float
    span: list[float]
    """The ends of its interval."""
    label: float
    """The height of its name."""

    @property
    def is_named_on_left(self) -> bool:
        return self.x > RIGHT / 2

    @property
    def label_span(self) -> tuple[float, float]:
        width = (len(self.name) + 1) * _LETTER_WIDTH
        return (self.x - width, self.x) if self.is_named_on_left else (self.x, self.x + width)

    def covers_label_of(self, other: "Point") -> bool:
        starts, ends = zip(self.label_span, other.label_span, strict=True)
        return max(starts) < min(ends) and abs(self.label - other.label) < _LABEL_HEIGHT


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
    line: list[tuple[float, float]]
    marks: list[tuple[float, float]]


def quality_against_speed(models: list[ModelResult], metric: str) -> list[Scatter]:
    """One chart for each kind of hardware, of the models whose held-out requests were timed."""
    timed = [model for model in models if model.replay and model.score(metric) is not None]
    kinds = dict.fromkeys(model.hardware for model in timed)
    return [_scatter([model for model in timed if model.hardware == kind], metric) for kind in kinds]


def training_curves(training: Training) -> list[tuple[str, Curve]]:
    """What there is to show by step, each with its name. With rewards, the loss says nothing."""
    held_out = [(point.step, point.loss) for point in training.evaluations]
    if not training.rewards:
        return [("loss", _by_step(training.losses, held_out))] if training.losses else []
    rewards = _by_step([each.reward or 0 for each in training.rewards], [(step, 1 - loss) for step, loss in held_out])
    return [("reward", rewards), ("length", _by_step([each.length for each in training.rewards], []))]


def _by_step(values: list[float], marks: list[tuple[int, float]]) -> Curve:
    each = math.ceil(len(values) / _MOST_POINTS)
    line = [(start + 1, statistics.fmean(values[start : start + each])) for start in range(0, len(values), each)]
    x = Axis.covering(0, len(values), LEFT, RIGHT, 1)
    y = Axis.covering(0, max(value for _, value in line + marks), BOTTOM, TOP)
    drawn = [(x.at(step), y.at(value)) for step, value in line]
    return Curve(x, y, drawn, [(x.at(step), y.at(value)) for step, value in marks])


def deferral_curve(deferral: Deferral | None) -> Curve | None:
    """Error against coverage, in percent, with a mark at the threshold."""
    if not (deferral and deferral.curve):
        return None
    x = Axis.covering(0, 100, LEFT, RIGHT)
    y = Axis.covering(0, 100 * max(deferral.curve[-1][1], deferral.max_error), BOTTOM, TOP)
    points = [(0, 0), *deferral.curve, (deferral.coverage or 0, deferral.error or 0)]
    *line, mark = [(x.at(100 * coverage), y.at(100 * error)) for coverage, error in points]
    return Curve(x, y, line, [mark])


def _scatter(models: list[ModelResult], metric: str) -> Scatter:
    rates = [model.replay.requests_per_s for model in models if model.replay]
    scores = [100 * (model.score(metric) or 0) for model in models]
    intervals = [[100 * end for end in model.intervals.get(metric) or ()] for model in models]
    spans = [interval or [score, score] for interval, score in zip(intervals, scores, strict=True)]
    x = Axis.covering(0, 1.2 * max(rates), LEFT, RIGHT)
    y = Axis.covering(max(0, min(map(min, spans)) - 2), min(100, max(map(max, spans)) + 2), BOTTOM, TOP)
    points: list[Point] = []
    for model, rate, score, span in zip(models, rates, scores, spans, strict=True):
        label = y.at(score) + (16 if y.at(score) < BOTTOM - 40 else -6)
        point = Point(model.name, x.at(rate), y.at(score), list(map(y.at, span)), label)
        while any(map(point.covers_label_of, points)):
            point = replace(point, label=point.label + _LABEL_HEIGHT)
        points.append(point)
    return Scatter(x, y, points, models[0].hardware)
