"""Turns figures into places on a chart. The page draws them."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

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


def quality_against_speed(models: list[dict[str, Any]], metric: str) -> list[dict[str, Any]]:
    """One chart for each kind of hardware, of the held-out requests. Runs of release 0.1 replayed none."""
    timed = [model for model in models if model.get("replay") and (model["quality"] or {}).get(metric) is not None]
    kinds = dict.fromkeys(model["hardware"] for model in timed)
    return [_scatter([model for model in timed if model["hardware"] == kind], metric) for kind in kinds]


def loss_curve(training: dict[str, Any]) -> dict[str, Any] | None:
    if not (losses := training.get("losses")):
        return None
    each = math.ceil(len(losses) / _MOST_POINTS)
    line = [(start + 1, statistics.fmean(losses[start : start + each])) for start in range(0, len(losses), each)]
    held_out = [(point["step"], point["loss"]) for point in training.get("evaluations", [])]
    x = Axis.covering(0, len(losses), LEFT, RIGHT, 1)
    y = Axis.covering(0, max(loss for _, loss in line + held_out), BOTTOM, TOP)
    return {
        "x": x,
        "y": y,
        "line": " ".join(f"{x.at(step)},{y.at(loss)}" for step, loss in line),
        "held_out": [(x.at(step), y.at(loss)) for step, loss in held_out],
    }


def _scatter(models: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    rates = [model["replay"]["requests_per_s"] for model in models]
    scores = [100 * model["quality"][metric] for model in models]
    spans = [
        [100 * end for end in model["intervals"].get(metric) or [model["quality"][metric]] * 2] for model in models
    ]
    x = Axis.covering(0, 1.2 * max(rates), LEFT, RIGHT)
    y = Axis.covering(max(0, min(map(min, spans)) - 2), min(100, max(map(max, spans)) + 2), BOTTOM, TOP)
    points: list[dict[str, Any]] = []
    for model, rate, score, span in zip(models, rates, scores, spans, strict=True):
        left, label = x.at(rate), y.at(score) + (16 if y.at(score) < BOTTOM - 40 else -6)
        while any(abs(p["x"] - left) < _LABEL_WIDTH and abs(p["label"] - label) < _LABEL_HEIGHT for p in points):
            label += _LABEL_HEIGHT
        points.append(
            {"name": model["name"], "x": left, "y": y.at(score), "span": list(map(y.at, span)), "label": label}
        )
    return {"x": x, "y": y, "points": points, "hardware": models[0]["hardware"]}
