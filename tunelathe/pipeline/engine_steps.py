"""One engine's branch of the graph: whether and where it can be built, and its steps."""

from typing import Any

from pydantic import BaseModel

from tunelathe.engines.protocol import backend_of
from tunelathe.errors import InputError
from tunelathe.pipeline.step import HELD_OUT, TUNED, Output, Step
from tunelathe.recipe.engines import Engine, Onnx
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.site.placement import place
from tunelathe.work.benchmark import Fidelity, Load, Quality, Scoring, Speed
from tunelathe.work.engines import Build


class PlacedEngine(BaseModel):
    engine: Engine
    build: Place
    benchmark: Place


def place_engines(recipe: Recipe, config: dict[str, Any], site: Site, notices: list[str]) -> list[PlacedEngine]:
    """The recipe's engines, or the default one, refusing those that cannot be built from this config.json."""
    placed = [_place(engine, recipe, site) for engine in ([Onnx()] if recipe.engines is None else recipe.engines)]
    problems = [
        f"{each.engine.title}: {problem}"
        for each in placed
        for problem in backend_of(each.engine).problems(each.engine, config, each.build.machine)
    ]
    if not problems:
        return placed
    if recipe.engines is not None:
        raise InputError("\n".join(problems))
    notices.append(f"No engine is built. {problems[0]}")
    return []


def engine_steps(placed: PlacedEngine, recipe: Recipe, scoring: Scoring | None) -> list[Step]:
    engine, name, bench = placed.engine, placed.engine.title, placed.benchmark
    built = HELD_OUT | {"engine": Output(name, "engine")}
    steps = [Step(name, Build(engine=engine), {"model": TUNED}, placed.build, name)]
    if scoring:
        steps.append(Step(f"{name}:quality", Quality(engine=engine, benchmark=scoring), built, bench, name))
        steps.append(Step(f"{name}:fidelity", Fidelity(engine=engine), built | {"weights": TUNED}, bench, name))
    if concurrency := recipe.benchmark.concurrency:
        speed = Speed(engine=engine, benchmark=Load(concurrency=concurrency), hardware=bench.cpu)
        steps.append(Step(f"{name}:speed", speed, built, bench, name))
    return steps


def _place(engine: Engine, recipe: Recipe, site: Site) -> PlacedEngine:
    """An engine is measured where it is built, or on another pool with the same kind of GPU."""
    build = place(site, engine.needed_labels, f"The engine {engine.title}")
    if not recipe.benchmark.labels:
        return PlacedEngine(engine=engine, build=build, benchmark=build)
    labels, gpu = [*engine.needed_labels, *recipe.benchmark.labels], build.machine.gpu if build.pool else None
    return PlacedEngine(engine=engine, build=build, benchmark=place(site, labels, f"Measuring {engine.title}", gpu=gpu))
