"""Fixes everything that can move before a run begins: files, commits, versions, and where each step goes."""

import functools

from pydantic import BaseModel

from tunelathe.data.fetch import pin_data
from tunelathe.engines.protocol import ModelFacts
from tunelathe.models.fetch import address_of, pin_model
from tunelathe.models.skeleton.read import read_config
from tunelathe.models.source import pinned_files
from tunelathe.models.text_model import engine_config
from tunelathe.pipeline.engine_steps import PlacedEngine, place_engines
from tunelathe.pipeline.problems import Problems
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.site.placement import place
from tunelathe.store.store import Store
from tunelathe.work.base import Stage
from tunelathe.work.data import FetchData
from tunelathe.work.model import FetchModel


class Pins(BaseModel):
    """What could not be pinned stays empty, and a problem says why."""

    access: Access
    data: FetchData = FetchData(files={})
    model: FetchModel = FetchModel()
    finetune: Place = Place()
    merge: Place = Place()
    scoring: Place = Place()
    engines: list[PlacedEngine] = []

    @property
    def has_data(self) -> bool:
        return bool(self.data.sources)

    @property
    def has_model(self) -> bool:
        return self.model != FetchModel()


def pin(
    recipe: Recipe,
    site: Site,
    store: Store | None,
    access: Access,
    notices: list[str],
    problems: Problems,
    until: Stage | None = None,
) -> Pins:
    pins, training = Pins(access=access), recipe.train.labels
    if training is None:
        training = ["gpu"] if any("gpu" in pool.labels for pool in site.pools.values()) else []
    with problems.noted():
        pins.merge = place(site, recipe.convert.labels, "Converting")
    with problems.noted():
        pins.finetune = pins.scoring = place(site, training, "Fine-tuning")
    with problems.noted():
        if recipe.benchmark.labels is not None:
            pins.scoring = place(site, recipe.benchmark.labels, "Scoring")
    with problems.noted():
        pins.data = pin_data(recipe.data, access, notices)
    with problems.noted():
        access.check(recipe.model.source, address_of(recipe.model.source))
        model = pin_model(recipe.model, notices, store)
        files = pinned_files(model, store)
        read_file = functools.cache(lambda name: files[name].read() if name in files else None)
        facts = ModelFacts(engine_config(read_config(files)), recipe.data.max_length, read_file)
        pins.model = model
        pins.engines, found = place_engines(recipe, facts, site, notices, until)
        problems += found
    return pins
