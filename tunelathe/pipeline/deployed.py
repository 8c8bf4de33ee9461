"""What `deploy` leaves in the store for workers, and how a caller's parameters become a recipe.

Workers need only the package and the store: the site, its recipes and copies of their local files are all in it.
"""

import graphlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunelathe.data.erasing.sources import forgotten_in
from tunelathe.data.fetch import files_of
from tunelathe.data.log_files import is_log
from tunelathe.errors import InputError, Problems, suggestion
from tunelathe.files import canonical_json, sha256
from tunelathe.model_kinds import kind_of
from tunelathe.models.fetch import pin_model
from tunelathe.recipe.base import validate
from tunelathe.recipe.benchmark import metric_file
from tunelathe.recipe.data import Source
from tunelathe.recipe.load import MOST_YAML_BYTES, apply_overrides, load_recipe, parse_yaml
from tunelathe.recipe.model import Model, Recipe
from tunelathe.recipe.search import MODEL, Search
from tunelathe.site.access import Access
from tunelathe.site.model import Site, load_site
from tunelathe.store.forgotten import fingerprints_in
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.sources import fetch_file, pin_files
from tunelathe.store.store import Record, Store


class Deployed(Record):
    site: dict[str, Any]
    recipes: dict[str, dict[str, Any]]
    site_file: str | None = None
    reads_in_place: bool = False
    named_after_files: list[str] = []
    """The deployments of bare data files."""


class InUse(Record):
    """What `gc` keeps for one deployment: the last two, since the server may not have taken the newer."""

    digests: list[str] = []


def site_to_deploy(site: str | None, recipes: list[Path] | None) -> Site:
    """A site file with those recipes added. It gets a pool if it has none, and ./recipe.yaml if it is empty."""
    loaded = load_site(site)
    if not (recipes or loaded.deployments or loaded.pools):
        if not Path("recipe.yaml").exists():
            raise InputError("There is nothing to deploy. Name a recipe, or a --site that has `deployments`.")
        recipes = [Path("recipe.yaml")]
    values = loaded.model_dump()
    values["pools"] = values["pools"] or {"tunelathe": {}}
    values["deployments"] |= {load_recipe(path).name: str(path.absolute()) for path in recipes or []}
    return validate(Site, values, "The site").read_from(loaded.file)


def publish(site: Site, store: Store, *, reads_in_place: bool = False) -> str:
    """Check every recipe, upload their local files, and return the name under which workers find it all.

    With `reads_in_place` the runs start on this machine, so they read those files where they are, as they then are.
    """
    recipes = {name: load_recipe(Path(deployment.recipe)) for name, deployment in site.deployments.items()}
    for recipe in recipes.values():
        Problems(kind_of(recipe.train.objective).check(recipe)).raise_any()
    scheduled = {name: recipe for name, recipe in recipes.items() if site.deployments[name].cron}
    _refuse_circles(scheduled)
    if not reads_in_place:
        _refuse_copies_of_logs(scheduled)
    # Job settings stay with Prefect: they are where operators put credentials.
    settings = site.model_dump(mode="json", exclude={"pools": {"__all__": {"job", "template"}}})
    del settings["notify"]  # the server sends the messages
    if reads_in_place and not site.allow.sources:
        settings["allow"]["sources"] = sorted({str(_folder_of(each.recipe)) for each in site.deployments.values()})
    store.mark_format()
    with apart_from_gc(store):
        uploaded = {
            name: _in_place(recipe) if reads_in_place else _uploaded(recipe, store) for name, recipe in recipes.items()
        }
        deployed = Deployed(site=settings, recipes=uploaded, site_file=site.file, reads_in_place=reads_in_place)
        deployed.named_after_files = [name for name, recipe in recipes.items() if recipe.is_named_after_file]
        digest = sha256(canonical_json(deployed.model_dump()))
        store.write(f"deployed/{digest}.json", deployed)
        for name in recipes:
            earlier = (store.read(InUse, f"deployments/{name}.json") or InUse()).digests
            store.write(f"deployments/{name}.json", InUse(digests=list(dict.fromkeys([digest, *earlier]))[:2]))
    return digest


def read_deployed(store: Store, digest: str) -> Deployed:
    deployed = store.read(Deployed, f"deployed/{digest}.json")
    if deployed is None:
        raise InputError(f"{store.url} does not hold this deployment's recipes. Run `tunelathe deploy` again.")
    return deployed


def requested_recipe(
    deployed: Deployed, recipe: str, data: str, model: str, overrides: Mapping[str, Any]
) -> tuple[Recipe, Access]:
    """The recipe that a caller's parameters ask for, and what it may read. Only the operator's sources are trusted."""
    site = Site.model_validate(deployed.site).read_from(deployed.site_file)
    if recipe in deployed.recipes:
        values = deployed.recipes[recipe]
        access = site.access(_sources(Recipe.model_validate(values)))
    else:
        access = site.access([])
        values = _callers_recipe(recipe, deployed, access)
    if model.strip():
        values = apply_overrides(values, {"model.source": model.strip(), "model.revision": None})
        if isinstance(search := values.get("search"), dict):
            search.pop(MODEL, None)
    if data.strip():  # a lone source keeps its columns and system prompt
        several = isinstance(train := (values.get("data") or {}).get("train"), list) and len(train) != 1
        values = apply_overrides(values, {"data.train" if several else "data.train.source": data.strip()})
    is_here = deployed.reads_in_place and recipe in site.deployments
    folder = _folder_of(site.deployments[recipe].recipe) if is_here else None
    requested = validate(Recipe, apply_overrides(values, overrides), "The requested recipe", folder)
    if recipe in site.deployments:
        is_named_after_it = recipe in deployed.named_after_files and "name" not in overrides
        requested.read_from(Path(site.deployments[recipe].recipe), is_named_after_it=is_named_after_it)
    return requested, access


def _folder_of(recipe: str) -> Path:
    """Where a recipe's relative paths start. It may be named by its file or by that folder."""
    return Path(recipe) if Path(recipe).is_dir() else Path(recipe).parent


def _callers_recipe(recipe: str, deployed: Deployed, access: Access) -> dict[str, Any]:
    text: str | bytes = recipe
    if recipe.startswith("s3://"):
        access.check(recipe)
        files = list(pin_files(recipe, lambda names: []).values())
        if len(files) != 1 or files[0].size > MOST_YAML_BYTES:
            raise InputError(f"{recipe} is not a recipe file of at most 1 MiB.")
        with tempfile.TemporaryDirectory() as folder:
            fetch_file(files[0], Path(folder, "recipe"))
            text = Path(folder, "recipe").read_bytes()
    values = parse_yaml(text, "The requested recipe")
    if not isinstance(values, dict):
        raise InputError(f"No recipe called '{recipe[:80]}' is deployed. {suggestion(recipe, deployed.recipes)}")
    return values


def _sources(recipe: Recipe) -> list[str]:
    sources = [recipe.model.source, *(source.source for source in recipe.data_sources)]
    sources += [each["source"] for each in _searched_models(recipe.search)]
    for asked in filter(None, [recipe.benchmark.judge, *(each.teacher for each in recipe.data.teachers.values())]):
        sources.append(asked.model or f"endpoint://{asked.endpoint}")
    return [*sources, *filter(None, map(metric_file, recipe.metrics))]


def _searched_models(search: Search | None) -> list[dict[str, Any]]:
    return search.get(MODEL, []) if isinstance(search, dict) else []


def _refuse_circles(scheduled: dict[str, Recipe]) -> None:
    """Refuse schedules that learn from an alias which they themselves move, directly or by way of each other."""
    movers = {
        f"{recipe.name}@{alias}": name
        for name, recipe in scheduled.items()
        if recipe.gate and recipe.gate.promote
        for alias in (recipe.gate.promote, "latest")
    }
    moved = {name: [each for each in _learns_from(recipe) if each in movers] for name, recipe in scheduled.items()}
    try:
        graphlib.TopologicalSorter({name: map(movers.__getitem__, moved[name]) for name in moved}).prepare()
    except graphlib.CycleError as error:
        name = error.args[1][0]
        raise InputError(
            f"The schedule '{name}' would retrain for ever: it learns from {moved[name][0]}, which its runs lead to "
            "moving. Name a version by its number, or remove the `cron`."
        ) from None


def _refuse_copies_of_logs(scheduled: dict[str, Recipe]) -> None:
    for name, recipe in scheduled.items():
        for source in recipe.data.train:
            if any(is_log(file.name) for file in files_of(source)):
                raise InputError(
                    f"The schedule '{name}' would learn nothing new: its workers get a copy of the log {source.source} "
                    "as it is now. Keep the log on s3://, or run the schedule here with `tunelathe up`."
                )


def _learns_from(recipe: Recipe) -> list[str]:
    """The models whose change makes a recipe train again."""
    bases = [each["source"] for each in _searched_models(recipe.search)] or [recipe.model.source]
    teachers = [source.teacher.model for source in recipe.data.teachers.values() if source.teacher]
    return [*bases, *filter(None, teachers)]


def _in_place(recipe: Recipe) -> dict[str, Any]:
    for source in recipe.data_sources:
        files_of(source)  # a wrong path fails now, and not at the first tick
    return recipe.model_dump(mode="json", exclude_unset=True)


def _uploaded(recipe: Recipe, store: Store) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_unset=True)
    if "model" in values:
        values["model"]["source"] = _uploaded_model(recipe.model, store)
    for each in _searched_models(values.get("search")):
        each["source"] = _uploaded_model(Model.model_validate(each), store)
    if (judge := recipe.benchmark.judge) and judge.model:
        values["benchmark"]["judge"]["model"] = _uploaded_model(Model(source=judge.model), store)
    if "metrics" in values.get("benchmark", {}):
        values["benchmark"]["metrics"] = [_uploaded_metric(metric, store) for metric in recipe.benchmark.metrics]
    if "rewards" in values.get("train", {}):
        values["train"]["rewards"] = [_uploaded_metric(metric, store) for metric in recipe.train.rewards]
    if recipe.gate and recipe.gate.metric:
        values["gate"]["metric"] = _uploaded_metric(recipe.gate.metric, store)
    for split, sources in (("train", recipe.data.train), ("eval", recipe.data.eval)):
        for number, source in enumerate(sources):
            if source.teacher and source.teacher.model:
                teacher = _uploaded_model(Model(source=source.teacher.model), store)
                values["data"][split][number]["teacher"]["model"] = teacher
            if files := _without_forgotten_rows(source, store):
                values["data"][split][number]["source"] = _upload(source.source, files, store)
    for number, source in enumerate(recipe.defer.data if recipe.defer else ()):
        if files := _without_forgotten_rows(source, store):
            values["defer"]["data"][number]["source"] = _upload(source.source, files, store)
    return values


def _without_forgotten_rows(source: Source, store: Store) -> list[Path]:
    """A source's local files. They are uploaded as they are, so one that holds a forgotten text is refused."""
    files = files_of(source)
    fingerprints = fingerprints_in(store)
    for file in files if fingerprints else ():
        if forgotten_in(fingerprints, file, file.name, source):
            raise InputError(
                f"{file} holds a text that was forgotten, and `deploy` would copy it into the store. "
                "Remove those rows from it."
            )
    return files


def _uploaded_model(model: Model, store: Store) -> str:
    if not Path(model.source).is_absolute():
        return model.source
    pin = pin_model(model, [], store)
    pinned = [*pin.files.values(), *(pin.adapter.files.values() if pin.adapter else ())]
    # An adapter's base that lies elsewhere is found by the name in its config.
    files = [Path(file.location) for file in pinned if Path(file.location).is_relative_to(model.source)]
    return _upload(model.source, files, store)


def _uploaded_metric(metric: str, store: Store) -> str:
    file = metric_file(metric)
    return _upload(file, [Path(file)], store) + metric.removeprefix(file) if file and "://" not in file else metric


def _upload(source: str, files: list[Path], store: Store) -> str:
    """Copy the files with their layout into a folder named by their contents, and say where `source` now is."""
    source, files = os.path.normpath(source), [Path(os.path.normpath(file)) for file in files]
    root = Path(os.path.commonpath([Path(source).parent, *(file.parent for file in files)]))
    pinned = {file.relative_to(root).as_posix(): pin_files(str(file), list)[file.name] for file in files}
    folder = f"uploads/{sha256(canonical_json({name: file.version for name, file in pinned.items()}))}"
    for name, file in pinned.items():
        if not store.storage.exists(f"{folder}/{name}"):
            with tempfile.TemporaryDirectory() as scratch:  # a copy, which the user's later edits cannot reach
                fetch_file(file, Path(scratch, "file"))
                store.storage.upload(Path(scratch, "file"), f"{folder}/{name}")
    return f"{store.url}/{folder}/{Path(source).relative_to(root).as_posix()}"
