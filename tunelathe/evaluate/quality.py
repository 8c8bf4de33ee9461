"""The step that scores stored replies, and the step that selects the candidate with the best scores."""

import statistics
from collections.abc import Sequence
from typing import Any

from tunelathe.data.predictions import PREDICTIONS, REPLIES, parse_rows, write_rows
from tunelathe.errors import TunelatheError
from tunelathe.evaluate.metrics import METRICS, Answer
from tunelathe.intervals import mean_interval
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Quality, Select


def score_replies(work: Quality, inputs: Inputs, context: Context) -> Result:
    rows = parse_rows((inputs["replies"] / REPLIES).read_bytes())
    if not rows:
        return Result({}, {"quality": None, "rows": 0})
    pairs = [[Answer(**each) for each in row.pop("answers")] for row in rows]
    # Where no answer calls a tool, any model that cannot call one would be perfect.
    unfit = () if any(answer.calls for _, answer in pairs) else ("tool_call",)
    for row, pair in zip(rows, pairs, strict=True):
        row["scores"] = {metric: None if metric in unfit else METRICS[metric](*pair) for metric in work.metrics}
    figures = _figures(rows, work.metrics)
    figures["sources"] = [
        {"source": source} | _figures([row for row in rows if row["source"] == source], work.metrics)
        for source in sorted({row["source"] for row in rows})
    ]
    return Result({"predictions": write_rows(context.folder("predictions"), PREDICTIONS, rows)}, figures)


def select_best(work: Select, inputs: Inputs, context: Context) -> Result:
    """Choose by the mean of one metric. A candidate that failed is not among the inputs, and loses."""
    scores: dict[str, float | None] = dict.fromkeys(work.candidates)
    for name, folder in inputs.items():
        scores[name] = _figures(parse_rows((folder / PREDICTIONS).read_bytes()), [work.metric])["quality"][work.metric]
    if not (scored := {name: score for name, score in scores.items() if score is not None}):
        raise TunelatheError(f"No candidate has a {work.metric} score. `tunelathe show` lists the steps that failed.")
    return Result({}, {"chosen": max(scored, key=scored.__getitem__), "scores": scores})


def _figures(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
    scores = {name: [row["scores"][name] for row in rows if row["scores"][name] is not None] for name in metrics}
    return {
        "quality": {name: statistics.fmean(values) if values else None for name, values in scores.items()},
        "intervals": {name: mean_interval(values) if values else None for name, values in scores.items()},
        "stopped": statistics.fmean(row["stopped"] for row in rows),
        "rows": len(rows),
    }
