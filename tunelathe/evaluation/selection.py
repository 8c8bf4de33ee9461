"""The step that selects the best of a search's candidates, by their figures on the validation rows."""

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from tunelathe.data.predictions import PREDICTIONS, stream_rows
from tunelathe.errors import TunelatheError
from tunelathe.files import read_json
from tunelathe.metrics.prediction import Prediction, row_values
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Select

LOSS_FILE = "loss.json"


def select_best(work: Select, inputs: Inputs, context: Context) -> Result:
    """Choose by the metric, and then by the loss. Only rows that all have a score for count: tokenizers differ."""
    names = [name for name in work.candidates if f"{name}:loss" in inputs]
    names = [name for name in names if f"{name}:scores" in inputs or not work.metric]
    if not names:
        raise TunelatheError("Every candidate of the search failed. `tunelathe show` gives the error of each.")
    rows = {name: _scores(inputs[f"{name}:scores"], work.metric) for name in names if work.metric}
    shared = set.intersection(*map(set, rows.values())) if rows else set()
    scores = {name: statistics.fmean(rows[name][row] for row in shared) if shared else None for name in names}
    losses = {name: read_json(inputs[f"{name}:loss"] / LOSS_FILE)["loss"] for name in names}
    chosen = min(names, key=lambda name: (-(scores[name] or 0), math.inf if losses[name] is None else losses[name]))
    figures = {"chosen": chosen, "metric": work.metric, "scores": scores, "losses": losses, "rows": len(shared)}
    return Result({}, figures)


def _scores(folder: Path, metric: str) -> dict[Any, float]:
    """Each row's score, by its question, its answer and how often those came before."""
    predictions = [Prediction.model_validate(row) for row in stream_rows(folder / PREDICTIONS)]
    seen = Counter[Any]()
    scores = {}
    for row, value in zip(predictions, row_values(predictions, metric), strict=True):
        key = (row.question, row.reference)
        seen[key] += 1
        if value is not None:
            scores[key, seen[key]] = value
    return scores
