"""Fixes everything that can move before a run begins: files, commits, versions, and where each step goes."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from tunelathe import hardware
from tunelathe.backends.protocol import ModelFacts, backend_of
from tunelathe.data.fetch import for_store, pin_data, with_other_eval
from tunelathe.errors import InputError, Problems
from tunelathe.model_kinds import kind_of
from tunelathe.models.fetch import address_of, pin_model
from tunelathe.models.portable import text_config
from tunelathe.models.skeleton.read import read_config
from tunelathe.models.source import pinned_files
from tunelathe.models.text_model import engine_config
from tunelathe.pipeline.merging import restore_named
from tunelathe.pipeline.scoring import Pinner, Scoring
from tunelathe.pipeline.teachers import PinnedTeacher, pin_teachers
from tunelathe.pipeline.widenings import pin_widening
from tunelathe.recipe.engines import AUTO, AnyEngine
from tunelathe.recipe.model import Model, Recipe
from tunelathe.recipe.search import MODEL, automatic, grid, marked, trial_count, trial_name, with_settings
from tunelathe.recipe.train import Train
from tunelathe.site.access import Access
from tunelathe.site.machine import Place
from tunelathe.site.model import Site, place, training_labels
from tunelathe.store.store import Store
from tunelathe.work.base import is_reached
from tunelathe.work.kinds import FetchData, FetchModel, Toolchain

PinnedBases = dict[Model, FetchModel]
"""Base models that this run has pinned already, so that the Hub is asked once."""


class PlacedEngine(BaseModel):
    engine: AnyEngine
    build: Place
    benchmark: Place
    toolchain: Toolchain | None = None


class ModelPins(BaseModel):
    """The pins that follow from the base model."""

    model: FetchModel = FetchModel()
    width: int | None = None
    """The model's hidden size, which the default rate follows."""
    engines: list[PlacedEngine] = []


class Candidate(BaseModel):
    """One training of a search."""

    name: str
    settings: dict[str, Any]
    follows: str | None
    """The candidate that must win the first round for this one to be trained."""
    model: Model
    train: Train
    pins: ModelPins

    def applied(self, recipe: Recipe, pins: "Pins") -> tuple[Recipe, "Pins"]:
        """The recipe and the pins of a run that this candidate wins."""
        own = {"model": self.model, "train": self.train}
        return recipe.model_copy(update=own), pins.model_copy(update=dict(self.pins))


class Pins(ModelPins):
    """All that is fixed for one run. What could not be pinned stays empty, and a problem says why."""

    access: Access
    data: FetchData = FetchData(files={})
    calibration: FetchData | None = None
    """The training files again, with those of defer.data."""
    finetune: Place = Place()
    merge: Place = Place()
    scoring: Place = Place()
    teachers: dict[str, PinnedTeacher] = {}
    widening: str | None = None
    """The digest of the folder with the prompts that earlier runs held out beyond the usual share."""
    candidates: list[Candidate] = []
    metrics: Scoring = Scoring()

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
    until: str | None = None,
    pinned: PinnedBases | None = None,
) -> Pins:
    kind = kind_of(recipe.train.objective)
    problems += kind.check(recipe)
    pins = Pins(access=access)
    pinner = Pinner(site, store, access, notices)
    training = training_labels(site) if recipe.train.labels is None else recipe.train.labels
    with problems.noted():
        pins.merge = place(site, recipe.convert.labels, "Converting")
    with problems.noted():
        pins.finetune = pins.scoring = place(site, training, "Fine-tuning")
        _check_nodes(recipe.train.nodes, site, pins.finetune.pool)
    with problems.noted():
        if recipe.benchmark.labels is not None:
            pins.scoring = place(site, recipe.benchmark.labels, "Scoring")
    with problems.noted():
        pins.metrics = pinner.scoring(kind.metrics(recipe), recipe.benchmark.judge, pins.scoring)
    with problems.noted():
        pins.data = for_store(pin_data(recipe.data, access, notices), recipe.data, store)
        if data := recipe.calibration_data:
            pins.calibration = for_store(with_other_eval(pins.data, data, access, notices), data, store)
    with problems.noted():
        pins.teachers = pin_teachers(recipe.data, pins.scoring, pinner)
    if store and pins.has_data and recipe.data.widens:
        with problems.noted():
            pins.widening = pin_widening(recipe, pins.data, pins.teachers, store)

    @functools.cache
    def pin_base(source: Model) -> ModelPins:
        access.check(source.source, address_of(source.source))
        restore_named(store, source.source)
        model = (pinned or {}).get(source) or pin_model(source, notices, store, access)
        files = pinned_files(model, store)
        read_file = functools.cache(lambda name: files[name].read() if name in files else None)
        config = read_config(files)
        facts = ModelFacts(engine_config(config), recipe.data.max_length, read_file)
        engines, found = _place_engines(recipe, facts, site, notices, until) if kind.has_engines else ([], [])
        problems.extend([*kind.check_model(config, files), *found])
        for engine in (each.engine for each in engines if recipe.defer):
            if not backend_of(engine).has_probabilities:
                problems.append(
                    f"defer: {engine.title} tells no probabilities. List other `engines`, or remove `defer`."
                )
        return ModelPins(model=model, width=_width(config), engines=engines)

    with problems.noted():
        pins.candidates = _candidates(recipe, site, pin_base)
        for train in [each.train for each in pins.candidates] or [recipe.train]:
            problems += kind.check_training(train)
        if pins.candidates and all(each.model.source != recipe.model.source for each in pins.candidates):
            notices.append(f"{recipe.model.source} is not tried, since search.model does not list it.")
        return pins.model_copy(update=dict(pins.candidates[0].pins if pins.candidates else pin_base(recipe.model)))
    return pins


def _width(config: dict[str, Any]) -> int | None:
    sizes = map(text_config(config).get, ("hidden_size", "n_embd", "n_embed", "d_model", "model_dim"))
    return next((size for size in sizes if isinstance(size, int)), None)


def _candidates(recipe: Recipe, site: Site, pin_base: Callable[[Model], ModelPins]) -> list[Candidate]:
    if not (search := recipe.search):
        return []
    if (count := trial_count(search)) > site.max_candidates:
        raise InputError(
            f"The search has {count:,} candidates, and the most is {site.max_candidates:,}. "
            "List fewer values, or raise `max_candidates` in the site file."
        )
    trials = (
        grid(search) if isinstance(search, dict) else [*automatic(recipe.train.resolved(pin_base(recipe.model).width))]
    )
    names, candidates = Counter(trial_name(trial.settings) for trial in trials), []
    for settings, follows in trials:
        name, model = trial_name(settings), Model.model_validate(settings.get(MODEL, recipe.model))
        model = model.model_copy(update={"chat_template": model.chat_template or recipe.model.chat_template})
        candidates.append(
            Candidate(
                name=marked(name, settings) if names[name] > 1 else name,
                settings=settings | ({MODEL: model.source} if MODEL in settings else {}),
                follows=follows and trial_name(follows),
                model=model,
                train=with_settings(recipe.train, settings).resolved(pin_base(model).width),
                pins=pin_base(model),
            )
        )
    return candidates


def _place_engines(
    recipe: Recipe, facts: ModelFacts, site: Site, notices: list[str], until: str | None = None
) -> tuple[list[PlacedEngine], list[str]]:
    """The recipe's engines, the default one or `auto`'s, and why any of them can already be seen to fail."""
    if recipe.engines != AUTO:
        placed, problems = _place_each(recipe.listed_engines, recipe, facts, site, until)
    else:
        placed, problems = [], []
        kind = kind_of(recipe.train.objective)
        for candidates in (kind.gpu_engines, kind.cpu_engines)[0 if _has_gpu(site) else 1 :]:
            if not placed:
                placed, found = _place_each(candidates, recipe, facts, site, until)
                problems += found
        if placed:
            notices += [f"Not tried: {problem}" for problem in problems]
            return placed, []
    if problems and recipe.engines is None and not (recipe.gate and recipe.gate.is_about_an_engine):
        notices.append(f"No engine is built. {problems[0]}")
        return [], []
    return placed, problems


def _has_gpu(site: Site) -> bool:
    labels = {label for pool in site.pools.values() for label in pool.labels}
    return "tensorrt-llm" in labels if site.pools else hardware.gpu() is not None


def _place_each(
    engines: Sequence[AnyEngine], recipe: Recipe, facts: ModelFacts, site: Site, until: str | None
) -> tuple[list[PlacedEngine], list[str]]:
    measured = (recipe.holds_out or bool(recipe.benchmark.concurrency)) and is_reached("benchmark", until)
    placed: list[PlacedEngine] = []
    problems: list[str] = []
    for engine in engines:
        try:
            backend, (build, benchmark) = backend_of(engine), _places(engine, recipe, site)
        except InputError as error:
            problems.append(str(error))
            continue
        checked = kind_of(recipe.train.objective).check_engine(engine, facts, build)
        found = checked.problems + (backend.running_problems(benchmark, build) if measured else [])
        problems += [f"{engine.title}: {problem}" for problem in found]
        if not found:
            toolchain = checked.toolchain
            placed.append(PlacedEngine(engine=checked.engine, build=build, benchmark=benchmark, toolchain=toolchain))
    return placed, problems


def _places(engine: AnyEngine, recipe: Recipe, site: Site) -> tuple[Place, Place]:
    """Where an engine is built, and where it is measured: there too, or on another pool with the same kind of GPU."""
    build = place(site, engine.needed_labels, f"The engine {engine.title}")
    if not recipe.benchmark.labels:
        return build, build
    labels, gpu = [*engine.needed_labels, *recipe.benchmark.labels], build.machine.gpu if build.pool else None
    return build, place(site, labels, f"Measuring {engine.title}", gpu=gpu)


def _check_nodes(nodes: int, site: Site, pool: str | None) -> None:
    if nodes > 1 and pool is None:
        raise InputError(
            f"train.nodes is {nodes}, but training runs on no pool here. "
            "Give a --site that has a pool labelled `gpu`, or set train.nodes to 1."
        )
    if pool and nodes > (most := site.pools[pool].concurrency or nodes):
        raise InputError(
            f"train.nodes is {nodes}, but the pool {pool} runs at most {most} at once. "
            "Lower train.nodes, or raise the pool's `concurrency`."
        )
