"""The steps of a search that try each candidate on the validation rows, and select the best."""

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.predictions import PREDICTIONS, stream_rows
from tunelathe.errors import TunelatheError
from tunelathe.files import read_json, write_json
from tunelathe.recipe.train import Train
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Generate, Likelihood, Merge, Select, Validate

_LOSS = "loss.json"


def validate_candidate(work: Validate, inputs: Inputs, context: Context) -> Result:
    """The merged weights stay in scratch, since only the winner's are worth storing."""
    from tunelathe.evaluation.generate import generate_replies
    from tunelathe.models.load import release_memory
    from tunelathe.models.merge import merge
    from tunelathe.train.likelihood import measure_likelihood

    merged = {**inputs, "weights": merge(Merge(), inputs, context).outputs["model"]}
    measured = measure_likelihood(Likelihood(objective=work.objective), merged, context)
    figures = {
        "loss": _pair_loss(measured.outputs["predictions"]) if work.objective == "rm" else measured.metrics["loss"]
    }
    write_json((folder := context.folder("loss")) / _LOSS, figures)
    outputs = measured.outputs | {"loss": folder}
    if Train(objective=work.objective).generates:
        release_memory()
        outputs |= generate_replies(Generate(engine=None, max_new_tokens=work.max_new_tokens), merged, context).outputs
    return Result(outputs, figures)


def _pair_loss(predictions: Path) -> float:
    """The loss that a reward model is trained on."""
    gaps = (row["rejected"] - row["chosen"] for row in stream_rows(predictions / PREDICTIONS))
    return statistics.fmean(np.logaddexp(0, gap) for gap in gaps)


def select_best(work: Select, inputs: Inputs, context: Context) -> Result:
    """Choose by the metric, and then by the loss. Only rows that all have a score for count: tokenizers differ."""
    names = [name for name in work.candidates if f"{name}:loss" in inputs]
    names = [name for name in names if f"{name}:scores" in inputs or not work.metric]
    if not names:
        raise TunelatheError("Every candidate of the search failed. `tunelathe show` gives the error of each.")
    rows = {name: _scores(inputs[f"{name}:scores"], work.metric) for name in names if work.metric}
    shared = set.intersection(*map(set, rows.values())) if rows else set()
    scores = {name: statistics.fmean(rows[name][row] for row in shared) if shared else None for name in names}
    losses = {name: read_json(inputs[f"{name}:loss"] / _LOSS)["loss"] for name in names}
    chosen = min(names, key=lambda name: (-(scores[name] or 0), math.inf if losses[name] is None else losses[name]))
    return Result(
        {}, {"chosen": chosen, "metric": work.metric, "scores": scores, "losses": losses, "rows": len(shared)}
    )


def _scores(folder: Path, metric: str) -> dict[Any, float]:
    """Each row's score, by its question, its answer and how often those came before."""
    seen, scores = Counter[Any](), {}
    for row in stream_rows(folder / PREDICTIONS):
        seen[key := (row.get("question"), row.get("reference"))] += 1
        if row["scores"][metric] is not None:
            scores[key, seen[key]] = row["scores"][metric]
    return scores
