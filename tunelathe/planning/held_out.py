"""Says whether the held-out rows will do for what a recipe asks of them."""

from collections.abc import Mapping
from typing import Any

from tunelathe.data.answer_kinds import answer_problems
from tunelathe.data.log_files import is_log
from tunelathe.data.report import why_none_is_scored
from tunelathe.data.stored_rows import StoredRows
from tunelathe.errors import InputError
from tunelathe.intervals import Difference
from tunelathe.model_kinds import kind_of
from tunelathe.recipe.defer import calibration_rows, fewest_rows
from tunelathe.recipe.model import Recipe

_FEWEST_ROWS = 50
"""With fewer, chance hides a loss of ten points."""


def held_out_problems(recipe: Recipe, report: Mapping[str, Any]) -> list[str]:
    """`report` is the data's. It proves these problems only if it accounts for every row."""
    if not report["eval_rows"]:
        needs = "The gate" if recipe.gate else "train.eval_steps" if recipe.watches_held_out else None
        cause = why_none_is_scored(recipe.data, report["overlap"]["count"], report["eval_rows_unusable"])
        return [f"{needs} needs held-out rows, and there are none. {cause}"] if needs else []
    if not kind_of(recipe.train.objective).writes_replies(recipe.train.objective):
        return []
    return answer_problems(report["answers"], recipe.metrics, recipe.limits_label_drop)


def wait_for_traffic(recipe: Recipe, rows: StoredRows) -> None:
    """Stop a run that learns only a log, of which too little is a random sample to certify any threshold."""
    training = [source for source in rows.sources if source.split == "train"]
    is_log_alone = all(source.has_teacher and all(map(is_log, source.files)) for source in training)
    if recipe.defer is None or recipe.defer.data or not is_log_alone:
        return
    only_teach = [example.only_teaches for example in rows.examples("training")]
    found = calibration_rows(len(only_teach), sum(only_teach))
    needed = fewest_rows(recipe.defer.max_error)
    has_changed = any(source.traffic and source.traffic["changed"] for source in training)
    since = " now that the fallback's answers have changed" if has_changed else ""
    if found < needed:
        raise InputError(
            f"The log has {len(only_teach):,} requests to train on{since}, of which {found:,} can calibrate, and "
            f"defer.max_error takes {needed:,}. Run again when the server has passed more on."
        )


def too_few_notices(recipe: Recipe, report: Mapping[str, Any]) -> list[str]:
    """`report` must account for every held-out row."""
    gate = recipe.gate
    rows = report["different_eval_rows"]
    if gate is None or not rows:
        return []
    needed = _FEWEST_ROWS
    risk = "a loss of ten points could pass, or a good retrain stay undecided"
    other_way = ""
    if gate.strict:
        proven_at = Difference(1, 0, 0).rows_to_clear(-gate.margin) if gate.margin else None
        if proven_at is None:
            return [
                f"With gate.strict and a gate.margin of {gate.margin:g}, no number of held-out rows lets a retrain "
                "pass that only equals production. Raise gate.margin, or remove gate.strict."
            ]
        if proven_at > max(rows, _FEWEST_ROWS):
            needed = proven_at
            risk = "under gate.strict, even a retrain with production's very scores is not proven within gate.margin"
            other_way = " Or raise gate.margin, or remove gate.strict."
    if rows >= needed:
        return []
    count = "1 different row is" if rows == 1 else f"{rows:,} different rows are"
    return [
        f"Only {count} held out, too few for the gate: {risk}. It takes about {needed:,}. "
        f"{_remedy(recipe, report, needed)}{other_way}"
    ]


def _remedy(recipe: Recipe, report: Mapping[str, Any], needed: int) -> str:
    data = recipe.data
    rows = report["different_eval_rows"]
    if any(source.samples or source.max_samples for source in data.eval or data.train):
        return f"Raise `samples` or `max_samples` in data.{'eval' if data.eval else 'train'}, or add rows."
    if data.eval:
        return f"Add {needed - rows:,} more to data.eval."
    if report["has_own_split"]:
        return f"Mark {needed - rows:,} more as held out in the file's own split."
    wider = "" if data.holdout is None else "raise or remove data.holdout, "
    return f"Add rows to data.train, {wider}or set data.eval to a file of {needed:,} other rows."
