"""`compare`: what differs between two models in how they were made, in their scores, and row by row."""

import statistics
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from tunelathe.errors import DamagedStoreError
from tunelathe.intervals import Difference
from tunelathe.metrics.prediction import Pair, distinct_pairs, paired_values
from tunelathe.pipeline.figures import ScoreChange
from tunelathe.pipeline.records import predictions_of
from tunelathe.pipeline.run import Run
from tunelathe.recipe.model import Recipe
from tunelathe.registry.lineage import lineage_of
from tunelathe.registry.row_changes import RowChanges, row_changes
from tunelathe.report.explanation import Explanation
from tunelathe.runs.evaluation import EvaluatedModel, account, learned_by
from tunelathe.store.store import Store
from tunelathe.work.step import TOKENIZE

FILE_VERSIONS = "data.files."
"""Begins the key of each change whose values are a file's hashes."""


class SettingChange(BaseModel):
    key: str
    before: Any
    after: Any


class Comparison(Explanation):
    """Its fields are the keys of `compare --json`, but for those of every evaluation."""

    before: str
    after: str
    changes: list[SettingChange]
    quality: dict[str, ScoreChange]


def comparison(run: Run, before: EvaluatedModel, after: EvaluatedModel) -> dict[str, Any]:
    """Compare two models that `run` has scored on the same rows, less those that either was trained on."""
    theirs = predictions_of(run.store, run.record.done[before.respondent.step_id("scores")])
    scored = run.record.done[after.respondent.step_id("scores")]
    ours = predictions_of(run.store, scored)
    metrics = list(ours[0].scores) if ours else []
    learned = learned_by(run, before) | learned_by(run, after)
    explanation = Explanation.of(
        ours,
        theirs,
        learned=learned,
        metric=_leading_metric(metrics, after),
        has_labels=bool(scored.metrics.get("labels")),
        data=_data_changes(run, before, after),
    )
    pairs = distinct_pairs(ours, theirs, learned)
    result = Comparison(
        **dict(explanation),
        before=before.reference,
        after=after.reference,
        changes=_setting_changes(run.store, before, after),
        quality={metric: _difference(pairs, metric) for metric in metrics},
    )
    return result.model_dump() | account(run)


def _leading_metric(metrics: list[str], model: EvaluatedModel) -> str:
    """The one that the model's gate went by, or else the first."""
    gate = model.record.gate if model.record else None
    return gate.metric if gate and gate.metric in metrics else next(iter(metrics), "")


def _data_changes(run: Run, before: EvaluatedModel, after: EvaluatedModel) -> RowChanges | None:
    try:
        return row_changes(run.store, before.trained_in, after.trained_in)
    except DamagedStoreError as error:
        run.record.notices.append(f"Their data could not be compared. {error}")
        return None


def _setting_changes(store: Store, before: EvaluatedModel, after: EvaluatedModel) -> list[SettingChange]:
    both_trained = bool(before.record and after.record)
    old, new = (dict(_flat(_making(store, each, both_trained), "")) for each in (before, after))
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    return [SettingChange(key=key, before=old.get(key), after=new.get(key)) for key in changed]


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


def _difference(pairs: list[Pair], metric: str) -> ScoreChange:
    values = paired_values(pairs, metric)
    if not values:
        return ScoreChange(before=None, after=None, interval=None, rows=0)
    after, before = map(statistics.fmean, zip(*values, strict=True))
    interval = Difference.of([new - old for new, old in values]).interval()
    return ScoreChange(before=before, after=after, interval=list(interval), rows=len(values))
