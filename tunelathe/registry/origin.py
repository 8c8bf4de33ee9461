"""Finds a version's origin: in the record of the run that made it, or in the export that it came from."""

from tunelathe.metrics.built_in import METRICS
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.recipe.model import Recipe
from tunelathe.store.store import Store
from tunelathe.store.version import Origin, Version


def origin_of(store: Store, version: Version) -> Origin | None:
    """None for a model that was made elsewhere."""
    record = made_by(store, version)
    return origin_in(record) if record else version.origin


def origin_in(record: RunRecord) -> Origin:
    recipe = Recipe.model_validate(record.recipe)
    columns = (recipe.data.sources("eval") or recipe.data.sources("train"))[0].columns
    teacher = next(iter(Pins.model_validate(record.pins).teachers.values()), None)
    return Origin(
        metrics=[name for name in recipe.metrics if name in METRICS],
        gate_metric=record.kind.gate_metric(recipe),
        reply_limit=recipe.reply_limit if recipe.rewards else None,
        columns=columns if columns.names else None,
        teachers_system=teacher.teaching.system if teacher else None,
        teachers_answers=teacher.teaching.answers if teacher else [],
    )
