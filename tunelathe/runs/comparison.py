"""`compare`: what differs between two models in how they were made, in their scores, and row by row."""

import statistics
from collections.abc import Iterator
from typing import Any

from tunelathe.intervals import Difference
from tunelathe.metrics.prediction import Prediction, distinct_pairs
from tunelathe.pipeline.records import predictions_of
from tunelathe.pipeline.run import Run
from tunelathe.recipe.model import Recipe
from tunelathe.registry.lineage import lineage_of
from tunelathe.runs.evaluation import EvaluatedModel, account
from tunelathe.store.store import Store
from tunelathe.work.step import TOKENIZE


def comparison(run: Run, before: EvaluatedModel, after: EvaluatedModel) -> dict[str, Any]:
    """Compare two models that `run` has scored on the same rows. As in the gate, a repeated row counts once."""
    sides = [predictions_of(run.store, run.record.done[each.respondent.step_id("scores")]) for each in (before, after)]
    pairs, metrics = distinct_pairs(sides[0], sides[1]), list(sides[0][0].scores) if sides[0] else []
    both_trained = bool(before.record and after.record)
    old, new = (dict(_flat(_making(run.store, each, both_trained), "")) for each in (before, after))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return {
        "before": before.reference,
        "after": after.reference,
        "changes": [{"key": key, "before": old.get(key), "after": new.get(key)} for key in changed],
        "quality": {metric: _difference(pairs, metric) for metric in metrics},
        "rows": [_changed(*pair) for pair in pairs if pair[0].scores != pair[1].scores],
    } | account(run)


def _making(store: Store, model: EvaluatedModel, with_recipe: bool) -> dict[str, Any]:
    """How a model was made. Files are told apart by their content, so a folder that moved is no change."""
    if not (with_recipe and (record := model.record)):
        return {"reference": model.reference}
    recipe = Recipe.model_validate(record.recipe)
    lineage = lineage_of(store, record)
    rows = record.metrics(TOKENIZE)
    return {
        "judged": model.reference.partition("/")[2],
        "engine": model.respondent.engine and model.respondent.engine.identity(),
        "model": recipe.model.identity() | lineage.model.model_dump(),
        "data": recipe.data.identity()
        | {"files": {name: file["version"] for name, file in record.pins["data"]["files"].items()}}
        | {"commits": {each.repository: each.commit for each in lineage.data_sets}}
        | {name: rows.get(name) for name in ("train_rows", "eval_rows")},
        "train": recipe.train.identity(),
        "tools": lineage.tools,
    }


def _flat(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, value


def _difference(pairs: list[tuple[Prediction, Prediction]], metric: str) -> dict[str, Any]:
    both = ((old.scores[metric], new.scores[metric]) for old, new in pairs)
    scores = [(old, new) for old, new in both if old is not None and new is not None]
    if not scores:
        return {"before": None, "after": None, "interval": None, "rows": 0}
    before, after = map(statistics.fmean, zip(*scores, strict=True))
    interval = list(Difference.of([new - old for old, new in scores]).interval())
    return {"before": before, "after": after, "interval": interval, "rows": len(scores)}


def _changed(old: Prediction, new: Prediction) -> dict[str, Any]:
    sides = {side: {"reply": row.reply, "scores": row.scores} for side, row in (("before", old), ("after", new))}
    return {"question": new.question, "reference": new.reference} | sides
