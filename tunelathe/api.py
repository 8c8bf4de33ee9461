"""The public Python API, which the commands use too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunelathe.environment import configure_libraries
from tunelathe.errors import InputError, suggestion
from tunelathe.pipeline.export import export_step, located_summary
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.run import Run
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import load_site
from tunelathe.store.store import open_store
from tunelathe.work.base import STAGES, Stage

_Path = str | os.PathLike[str]


def run(
    recipe: _Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    until: str | None = None,
    rerun: str | None = None,
) -> dict[str, Any]:
    """Run a recipe file and return what `tunelathe run --json` prints.

    `overrides` merge into the recipe, nested or by dotted keys. Bad input raises `InputError`.
    """
    begun = _begin(recipe, overrides, store, site, until, rerun, Observer())
    _complete(begun)
    return located_summary(begun.store, begun.record)


def export(run: str, step: str, folder: _Path, *, store: _Path | None = None, site: _Path | None = None) -> Path:
    """Copy a step's files into a new or empty folder. `step` is `model` for the merged model, or an engine's name."""
    opened = open_store(store, load_site(site))
    target = Path(folder).expanduser().absolute()
    export_step(opened, find_run(opened, run), step, target)
    return target


def _begin(
    recipe: _Path,
    overrides: Mapping[str, Any] | None,
    store: _Path | None,
    site: _Path | None,
    until: str | None,
    rerun: str | None,
    observer: Observer,
) -> Run:
    configure_libraries()
    stages = _stage(until), _stage(rerun)
    loaded = load_recipe(Path(recipe).expanduser(), overrides)
    settings = load_site(site)
    return Run.begin(loaded, settings, open_store(store, settings), observer, until=stages[0], rerun=stages[1])


def _complete(run: Run) -> None:
    with run:
        if not run.reuse_all():
            from tunelathe.flows.launch import launch

            launch(run)


def _stage(name: str | None) -> Stage | None:
    for stage in (None, *STAGES):
        if name == stage:
            return stage
    raise InputError(f"There is no stage '{name}'. {suggestion(str(name), STAGES)}")
