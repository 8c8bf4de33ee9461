"""One engine's branch of the graph: whether and where it can be built, and its steps."""

import functools
from typing import Any

from pydantic import BaseModel

from tunelathe.engines.protocol import Converts, ModelFacts, backend_of
from tunelathe.errors import InputError
from tunelathe.models.fetch import peek_file
from tunelathe.pipeline.step import HELD_OUT, TRAINING_ROWS, TUNED, Output, Step
from tunelathe.recipe.engines import Engine, Onnx
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.site.placement import place
from tunelathe.work.base import STAGES, Stage
from tunelathe.work.benchmark import Fidelity, Load, Quality, Scoring, Speed
from tunelathe.work.engines import Build, Convert, Toolchain
from tunelathe.work.model import FetchModel


class PlacedEngine(BaseModel):
    engine: Engine
    build: Place
    benchmark: Place
    toolchain: Toolchain | None = None


def place_engines(
    recipe: Recipe,
    config: dict[str, Any],
    site: Site,
    notices: list[str],
    *,
    model: FetchModel | None = None,
    until: Stage | None = None,
) -> list[PlacedEngine]:
    """The recipe's engines, or the default one, refusing those that can already be seen to fail."""
    facts = ModelFacts(
        config, recipe.data.max_length, functools.cache(lambda name: peek_file(model, name) if model else None)
    )
    measured = bool(recipe.data.eval or recipe.data.holdout or recipe.benchmark.concurrency)
    measured &= STAGES.index(until or STAGES[-1]) >= STAGES.index("benchmark")
    placed: list[PlacedEngine] = []
    problems: list[str] = []
    for engine in [Onnx()] if recipe.engines is None else recipe.engines:
        backend, (build, benchmark) = backend_of(engine), _places(engine, recipe, site)
        checked = backend.check(engine, facts, build)
        found = checked.problems + (backend.running_problems(benchmark) if measured else [])
        if checked.toolchain and build.machine.tensorrt_llm != benchmark.machine.tensorrt_llm:
            found.append(f"{build.pool} builds it and {benchmark.pool} measures it. Give both one `tensorrt_llm`.")
        problems += [f"{engine.title}: {problem}" for problem in found]
        placed.append(
            PlacedEngine(engine=checked.engine, build=build, benchmark=benchmark, toolchain=checked.toolchain)
        )
    if not problems:
        return placed
    if recipe.engines is not None:
        raise InputError("\n".join(problems))
    notices.append(f"No engine is built. {problems[0]}")
    return []


def engine_steps(placed: PlacedEngine, recipe: Recipe, scoring: Scoring | None) -> list[Step]:
    engine, name, toolchain = placed.engine, placed.engine.title, placed.toolchain
    backend, bench = backend_of(engine), placed.benchmark
    steps, sources = [], {"model": TUNED}
    if isinstance(backend, Converts) and (checkpoint := backend.checkpoint_of(engine)):
        reads = sources | ({"train": TRAINING_ROWS} if backend.calibrates(checkpoint) else {})
        convert = Convert(engine=checkpoint, toolchain=toolchain)
        steps.append(Step(f"{name}:checkpoint", convert, reads, placed.build, name))
        sources = sources | {"checkpoint": Output(f"{name}:checkpoint", "checkpoint")}
    steps.append(Step(name, Build(engine=engine, toolchain=toolchain), sources, placed.build, name))
    built = HELD_OUT | {"engine": Output(name, "engine")}
    if scoring:
        quality = Quality(engine=engine, toolchain=toolchain, benchmark=scoring)
        fidelity = Fidelity(engine=engine, toolchain=toolchain)
        steps.append(Step(f"{name}:quality", quality, built, bench, name))
        steps.append(Step(f"{name}:fidelity", fidelity, built | {"weights": TUNED}, bench, name))
    if concurrency := recipe.benchmark.concurrency:
        load, hardware = Load(concurrency=concurrency), backend.hardware(bench, toolchain)
        speed = Speed(engine=engine, toolchain=toolchain, benchmark=load, hardware=hardware)
        steps.append(Step(f"{name}:speed", speed, built, bench, name))
    return steps


def _places(engine: Engine, recipe: Recipe, site: Site) -> tuple[Place, Place]:
    """An engine is measured where it is built, or on another pool with the same kind of GPU."""
    build = place(site, engine.needed_labels, f"The engine {engine.title}")
    if not recipe.benchmark.labels:
        return build, build
    labels, gpu = [*engine.needed_labels, *recipe.benchmark.labels], build.machine.gpu if build.pool else None
    return build, place(site, labels, f"Measuring {engine.title}", gpu=gpu)
