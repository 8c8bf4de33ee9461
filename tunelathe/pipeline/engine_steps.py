"""One engine's branch of the graph: whether and where it can be built, and its steps."""

from pydantic import BaseModel

from tunelathe.engines.protocol import Converts, ModelFacts, backend_of
from tunelathe.errors import InputError
from tunelathe.pipeline.step import HELD_OUT, TRAINING_ROWS, TUNED, Output, Step
from tunelathe.recipe.engines import Engine, Onnx
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.site.placement import place
from tunelathe.work.base import Stage, comes_by
from tunelathe.work.benchmark import Fidelity, Load, Quality, Scoring, Speed
from tunelathe.work.engines import Build, Convert, Toolchain


class PlacedEngine(BaseModel):
    engine: Engine
    build: Place
    benchmark: Place
    toolchain: Toolchain | None = None


def place_engines(
    recipe: Recipe, facts: ModelFacts, site: Site, notices: list[str], until: Stage | None = None
) -> tuple[list[PlacedEngine], list[str]]:
    """The recipe's engines, or the default one, and why any of them can already be seen to fail."""
    measured = bool(recipe.data.eval or recipe.data.holdout or recipe.benchmark.concurrency)
    measured &= comes_by("benchmark", until)
    placed: list[PlacedEngine] = []
    problems: list[str] = []
    for engine in [Onnx()] if recipe.engines is None else recipe.engines:
        try:
            backend, (build, benchmark) = backend_of(engine), _places(engine, recipe, site)
        except InputError as error:
            problems.append(str(error))
            continue
        checked = backend.check(engine, facts, build)
        found = checked.problems + (backend.running_problems(benchmark) if measured else [])
        if checked.toolchain and build.machine.tensorrt_llm != benchmark.machine.tensorrt_llm:
            found.append(f"{build.pool} builds it and {benchmark.pool} measures it. Give both one `tensorrt_llm`.")
        problems += [f"{engine.title}: {problem}" for problem in found]
        if not found:
            placed.append(
                PlacedEngine(engine=checked.engine, build=build, benchmark=benchmark, toolchain=checked.toolchain)
            )
    if problems and recipe.engines is None and not (recipe.gate and recipe.gate.is_about_an_engine):
        notices.append(f"No engine is built. {problems[0]}")
        return [], []
    return placed, problems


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
    if recipe.benchmark.concurrency:
        hardware = backend.hardware(bench, toolchain)
        speed = Speed(engine=engine, toolchain=toolchain, benchmark=_load(recipe), hardware=hardware)
        steps.append(Step(f"{name}:speed", speed, built, bench, name))
    return steps


def torch_speed_steps(engines: list[PlacedEngine], recipe: Recipe) -> list[Step]:
    """The tuned model is timed wherever it would run on the same hardware as an engine. It may not fit there."""
    places: dict[str, Place] = {}
    for placed in engines if recipe.benchmark.concurrency else ():
        hardware = placed.benchmark.machine.gpu or placed.benchmark.cpu
        if hardware == backend_of(placed.engine).hardware(placed.benchmark, placed.toolchain):
            places.setdefault(hardware, placed.benchmark)
    return [
        Step(
            "tuned:speed" + (f"-{index + 1}" if index else ""),
            Speed(engine=None, benchmark=_load(recipe), hardware=hardware),
            HELD_OUT | {"weights": TUNED},
            where,
            optional=True,
        )
        for index, (hardware, where) in enumerate(places.items())
    ]


def _load(recipe: Recipe) -> Load:
    return Load(**recipe.benchmark.model_dump(include=set(Load.model_fields)))


def _places(engine: Engine, recipe: Recipe, site: Site) -> tuple[Place, Place]:
    """An engine is measured where it is built, or on another pool with the same kind of GPU."""
    build = place(site, engine.needed_labels, f"The engine {engine.title}")
    if not recipe.benchmark.labels:
        return build, build
    labels, gpu = [*engine.needed_labels, *recipe.benchmark.labels], build.machine.gpu if build.pool else None
    return build, place(site, labels, f"Measuring {engine.title}", gpu=gpu)
