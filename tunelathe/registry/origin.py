"""What commands need to know of the run that made a version. An export carries it, since it has no run's record."""

from typing import Self

from pydantic import BaseModel

from tunelathe.metrics.built_in import METRICS
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.recipe.data import Columns
from tunelathe.recipe.model import Recipe
from tunelathe.store.registry import Version
from tunelathe.store.store import Store


class Origin(BaseModel):
    """It holds settings, and of the rows only the labels that may leave the store."""

    metrics: list[str] = []
    """The run's built-in ones."""
    gate_metric: str = "exact_match"
    reply_limit: int | None = None
    """Only if it learned from rewards, whose rows need no answers: where its scored replies were cut off."""
    columns: Columns | None = None
    """How its data's columns were named, if they were."""
    teachers_system: str | None = None
    teachers_answers: list[str] = []
    labels: dict[str, bool] = {}
    """Only in an export. A run's are found by `labels_of`, which may have to read its rows."""

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        recipe = Recipe.model_validate(record.recipe)
        columns = (recipe.data.sources("eval") or recipe.data.sources("train"))[0].columns
        teacher = next(iter(Pins.model_validate(record.pins).teachers.values()), None)
        return cls(
            metrics=[name for name in recipe.metrics if name in METRICS],
            gate_metric=record.kind.gate_metric(recipe),
            reply_limit=recipe.reply_limit if recipe.rewards else None,
            columns=columns if columns.names else None,
            teachers_system=teacher.teaching.system if teacher else None,
            teachers_answers=teacher.teaching.answers if teacher else [],
        )


def origin_of(store: Store, version: Version) -> Origin | None:
    """None for a model that was made elsewhere."""
    if record := made_by(store, version):
        return Origin.of(record)
    return Origin.model_validate(version.origin) if version.origin else None
