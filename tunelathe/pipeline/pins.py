"""Fixes everything that can move before a run begins, and refuses what can already be seen to fail."""

from pathlib import Path

from pydantic import BaseModel

from tunelathe.data.fetch import pin_data
from tunelathe.models.fetch import peek_config, pin_model
from tunelathe.pipeline.engine_steps import PlacedEngine, place_engines
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.site.placement import place
from tunelathe.work.base import Stage
from tunelathe.work.data import FetchData
from tunelathe.work.model import FetchModel


class Pins(BaseModel):
    access: Access
    data: FetchData
    model: FetchModel
    finetune: Place
    merge: Place
    scoring: Place
    engines: list[PlacedEngine]


def pin(recipe: Recipe, site: Site, access: Access, notices: list[str], until: Stage | None = None) -> Pins:
    training = recipe.train.labels
    if training is None:
        training = ["gpu"] if any("gpu" in pool.labels for pool in site.pools.values()) else []
    places = {
        "finetune": place(site, training, "Fine-tuning"),
        "merge": place(site, recipe.convert.labels, "Converting"),
        "scoring": place(site, training if recipe.benchmark.labels is None else recipe.benchmark.labels, "Scoring"),
    }
    source = recipe.model.source
    access.check(source, source if "://" in source or Path(source).is_absolute() else f"hf://{source}")
    data = pin_data(recipe.data, access, notices)
    model = pin_model(recipe.model, notices)
    engines = place_engines(recipe, peek_config(model), site, notices, model=model, until=until)
    return Pins(access=access, data=data, model=model, engines=engines, **places)
