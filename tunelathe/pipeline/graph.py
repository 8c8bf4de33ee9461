"""The steps of a recipe, and which outputs each one reads."""

from collections.abc import Iterator
from dataclasses import replace

from tunelathe.engines.protocol import Converts, backend_of
from tunelathe.pipeline.pins import Pins, PlacedEngine
from tunelathe.pipeline.step import (
    BASE,
    BASE_WEIGHTS,
    DATA_FILES,
    DATA_REPORT,
    EVAL_COLUMNS,
    FETCH_BASE,
    FETCH_DATA,
    HELD_OUT,
    TOKENIZE,
    TOKENIZER,
    TRAINING_ROWS,
    TUNED,
    TUNED_WEIGHTS,
    Output,
    Step,
    StepId,
    Subject,
    built_engine,
)
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Train
from tunelathe.site.machine import Place
from tunelathe.work.base import is_reached
from tunelathe.work.kinds import (
    Build,
    Convert,
    Fidelity,
    Finetune,
    Generate,
    Likelihood,
    Load,
    Merge,
    Select,
    Speed,
    Tokenize,
)


def steps_of(recipe: Recipe, pins: Pins, until: str | None = None) -> list[Step]:
    """The recipe's steps up to a stage. Each comes after those that it reads."""
    train, scoring = recipe.train, pins.scoring_of(recipe)
    scores_replies = recipe.holds_out and train.generates and is_reached("benchmark", until)
    tokenize = Tokenize(
        data=recipe.data,
        objective=train.objective,
        chat_template=recipe.model.chat_template,
        added_tokens=train.added_tokens,
        metrics=scoring.built_in if scores_replies else [],
    )
    steps = [
        Step(FETCH_DATA, pins.data),
        Step(FETCH_BASE, pins.model, given={"model": pins.model.stored} if pins.model.stored else {}),
        Step(TOKENIZE, tokenize, {"files": DATA_FILES, "tokenizer": Output(FETCH_BASE, "tokenizer")}),
        *(scoring.fetching() if scores_replies else ()),
        *candidate_steps(TUNED, train, pins),
    ]
    if recipe.holds_out:
        # A base model gives no rewards, and cannot read tokens that were added after it.
        if recipe.benchmark.score_base and train.objective != "rm" and not train.added_tokens:
            steps += model_scoring_steps(BASE, BASE_WEIGHTS, recipe, pins)
        steps += model_scoring_steps(TUNED, TUNED_WEIGHTS, recipe, pins)
    for placed in pins.engines:
        # One of `auto`'s may fail, and only loses.
        steps += [replace(step, optional=recipe.engines == AUTO) for step in _engine_steps(placed, recipe, pins)]
    steps += _torch_speed_steps(pins.engines, recipe)
    return [step for step in steps if is_reached(step.stage, until)]


def candidate_steps(subject: Subject, train: Train, pins: Pins) -> list[Step]:
    """The steps that train one candidate and merge it. A plain recipe has one, which is the tuned model."""
    base, trained = {"weights": BASE_WEIGHTS, "tokenizer": TOKENIZER}, StepId(subject, "adapter")
    rows = {"train": TRAINING_ROWS} | (HELD_OUT if train.evaluates else {})
    steps = [
        Step(trained, Finetune(train=train.resolved()), base | rows, pins.finetune, {"report": DATA_REPORT}),
        Step(StepId(subject, "weights"), Merge(), base | {"adapter": Output(trained, "adapter")}, pins.merge),
    ]
    return [replace(step, optional=subject != TUNED) for step in steps]  # one of several may fail, and only loses


def select_step(subject: Subject, metric: str, offers: dict[Subject, dict[str, Output]]) -> Step:
    """The step that passes on the outputs of whichever candidate scores best, trainings and engines alike."""
    scores = {each.name: Output(StepId(each, "scores"), "predictions") for each in offers}
    work = Select(metric=metric, candidates=list(scores))
    return Step(StepId(subject, "choice"), work, scores, offers={each.name: offers[each] for each in offers})


def scoring_steps(replies: Step, recipe: Recipe, pins: Pins) -> list[Step]:
    return pins.scoring_of(recipe).steps(replies, EVAL_COLUMNS)


def model_scoring_steps(subject: Subject, weights: Output, recipe: Recipe, pins: Pins) -> Iterator[Step]:
    reads = HELD_OUT | {"weights": weights}
    if recipe.train.generates:
        work = Generate(engine=None, max_new_tokens=recipe.benchmark.max_new_tokens)
        yield from scoring_steps(Step(StepId(subject, "replies"), work, reads, pins.scoring), recipe, pins)
    yield Step(StepId(subject, "likelihood"), Likelihood(objective=recipe.train.objective), reads, pins.scoring)


def _engine_steps(placed: PlacedEngine, recipe: Recipe, pins: Pins) -> Iterator[Step]:
    engine, toolchain, bench = placed.engine, placed.toolchain, placed.benchmark
    subject, backend, sources = Subject("engine", engine.title), backend_of(engine), {"model": TUNED_WEIGHTS}
    if isinstance(backend, Converts) and (checkpoint := backend.checkpoint_of(engine)):
        reads = sources | ({"train": TRAINING_ROWS} if backend.calibrates(checkpoint) else {})
        yield Step(StepId(subject, "checkpoint"), Convert(engine=checkpoint, toolchain=toolchain), reads, placed.build)
        sources = sources | {"checkpoint": Output(StepId(subject, "checkpoint"), "checkpoint")}
    sources = sources | ({"train": TRAINING_ROWS} if backend.builds_from_rows else {})
    yield Step(StepId(subject, "engine"), Build(engine=engine, toolchain=toolchain), sources, placed.build)
    built = HELD_OUT | {"engine": built_engine(engine.title)}
    if recipe.holds_out:
        generate = Generate(engine=engine, toolchain=toolchain, max_new_tokens=recipe.benchmark.max_new_tokens)
        yield from scoring_steps(Step(StepId(subject, "replies"), generate, built, bench), recipe, pins)
        fidelity = Fidelity(engine=engine, toolchain=toolchain)
        yield Step(StepId(subject, "fidelity"), fidelity, built | {"weights": TUNED_WEIGHTS}, bench)
    if recipe.benchmark.concurrency:
        hardware = backend.hardware(bench, toolchain)
        speed = Speed(engine=engine, toolchain=toolchain, benchmark=_load(recipe), hardware=hardware)
        yield Step(StepId(subject, "speed"), speed, built, bench)


def _torch_speed_steps(engines: list[PlacedEngine], recipe: Recipe) -> Iterator[Step]:
    """Steps that time the tuned model on each kind of hardware that an engine is timed on. It may not fit there."""
    places: dict[str, Place] = {}
    for placed in engines if recipe.benchmark.concurrency else ():
        hardware = placed.benchmark.machine.gpu or placed.benchmark.cpu
        if hardware == backend_of(placed.engine).hardware(placed.benchmark, placed.toolchain):
            places.setdefault(hardware, placed.benchmark)
    for number, (hardware, where) in enumerate(places.items(), 1):
        step = StepId(TUNED, "speed", str(number) if number > 1 else "")
        work = Speed(engine=None, benchmark=_load(recipe), hardware=hardware)
        yield Step(step, work, HELD_OUT | {"weights": TUNED_WEIGHTS}, where, optional=True)


def _load(recipe: Recipe) -> Load:
    return Load(**recipe.benchmark.model_dump(include=set(Load.model_fields)))
