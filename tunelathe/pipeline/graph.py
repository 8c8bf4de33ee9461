"""The steps of a recipe, and which outputs each one reads."""

from collections.abc import Iterator
from dataclasses import replace

from tunelathe.backends.protocol import Converts, backend_of
from tunelathe.model_kinds import kind_of
from tunelathe.model_kinds.base import ModelToScore
from tunelathe.pipeline.certifying import calibration_steps, certifying_steps
from tunelathe.pipeline.merging import MERGED_FROM
from tunelathe.pipeline.pins import Pins, PlacedEngine
from tunelathe.pipeline.teachers import labelling_steps, teacher_replies
from tunelathe.pipeline.trainings import Chosen, as_chosen, search_steps, training_steps
from tunelathe.recipe.benchmark import JUDGE
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Place
from tunelathe.work.base import is_reached
from tunelathe.work.kinds import Baseline, Build, Convert, Fidelity, Load, Merge, Review, Speed
from tunelathe.work.step import (
    ABOUT_HELD_OUT,
    BASE,
    BASE_WEIGHTS,
    BASELINE,
    CHOICE,
    CONSTRAINT,
    DEFAULTS,
    EVAL_ROWS,
    FETCH_BASE,
    FETCH_DATA,
    HELD_OUT,
    MERGE,
    REVIEW,
    SPLIT_ROWS,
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


def steps_of(recipe: Recipe, pins: Pins, until: str | None = None, chosen: Chosen | None = None) -> list[Step]:
    """The recipe's steps up to a stage. Each comes after those that it reads.

    A search's candidates come first, and then the steps of a plain run of the winner, whose training is stored by then.
    """
    recipe, pins = as_chosen(recipe, pins, chosen or {})
    kind = kind_of(recipe.train.objective)
    writes_replies = kind.writes_replies(recipe.train.objective)
    scores_replies = writes_replies and recipe.holds_out and is_reached("benchmark", until)
    checked = pins.metrics.built_in if scores_replies and kind.has_template and not recipe.rewards else []
    steps = [Step(FETCH_DATA, pins.data), *labelling_steps(recipe.data, pins.teachers)]
    steps += pins.metrics.fetching() if scores_replies or recipe.rewards or (pins.candidates and writes_replies) else ()
    searching = list(search_steps(recipe, pins, chosen or {}, checked))
    after = frozenset([CHOICE] if searching else [])
    taken = {step.id for step in searching}
    own = training_steps(recipe, pins, TUNED, FETCH_BASE, TOKENIZE, checked)
    if searching and not is_reached("finetune", until):
        own = []
    steps += searching + [replace(step, after=after) for step in own if step.id not in taken]
    steps.append(Step(MERGE, Merge(), MERGED_FROM, pins.merge))
    steps += [replace(step, after=after) for step in _held_out_steps(recipe, pins)] if recipe.holds_out else ()
    if recipe.train.rows_objective == "sft":
        steps.append(replace(_review_step(recipe, pins), after=after))
    certifying = [*calibration_steps(recipe, pins), *certifying_steps(_tuned(pins), recipe, pins)]
    steps += [replace(step, after=after) for step in certifying]
    for placed in pins.engines:
        # One of `auto`'s may fail, and only loses.
        steps += [replace(step, optional=recipe.engines == AUTO) for step in _engine_steps(placed, recipe, pins)]
    steps += _torch_speed_steps(pins.engines, recipe)
    return [step for step in steps if is_reached(step.stage, until)]


def scoring_steps(model: ModelToScore, recipe: Recipe, pins: Pins) -> list[Step]:
    """The steps that score a model on the held-out rows, as its kind is scored."""
    kind = kind_of(recipe.train.objective)
    return kind.scoring(recipe, model, lambda step: pins.metrics.steps(step, ABOUT_HELD_OUT))


def _held_out_steps(recipe: Recipe, pins: Pins) -> Iterator[Step]:
    if recipe.benchmark.score_base and not recipe.train.added_tokens:  # it cannot read tokens that came after it
        yield from scoring_steps(ModelToScore(BASE, HELD_OUT | {"weights": BASE_WEIGHTS}, pins.scoring), recipe, pins)
    yield from scoring_steps(_tuned(pins), recipe, pins)
    if kind_of(recipe.train.objective).writes_replies(recipe.train.objective) and not recipe.rewards:
        yield _baseline_step(recipe, pins)
    if replies := teacher_replies(recipe.data, pins.teachers):
        yield from pins.metrics.steps(replace(replies, optional=True), ABOUT_HELD_OUT)


def _tuned(pins: Pins) -> ModelToScore:
    return ModelToScore(TUNED, HELD_OUT | {"weights": TUNED_WEIGHTS}, pins.scoring, constraint=CONSTRAINT)


def _baseline_step(recipe: Recipe, pins: Pins) -> Step:
    """It gives no figures unless the answers turn out to be labels. No judge is paid to grade it."""
    quality = pins.metrics.quality
    metrics = [name for name in quality.metrics if name != JUDGE] or ["exact_match"]
    work = Baseline(data=recipe.data, quality=quality.model_copy(update={"metrics": metrics}))
    return Step(BASELINE, work, {"rows": SPLIT_ROWS, "eval": EVAL_ROWS} | pins.metrics.needed(ABOUT_HELD_OUT))


def _review_step(recipe: Recipe, pins: Pins) -> Step:
    """It lists no rows unless the answers turn out to be labels or tags."""
    reads = {"rows": SPLIT_ROWS, "labels": Output(TOKENIZE, "labels")}
    step = Step(REVIEW, Review(data=recipe.data), reads, optional=True)
    if kind_of(recipe.train.objective).has_embeddings:
        return replace(step, reads=reads | {"weights": BASE_WEIGHTS, "tokenizer": TOKENIZER}, place=pins.scoring)
    return step


def _engine_steps(placed: PlacedEngine, recipe: Recipe, pins: Pins) -> Iterator[Step]:
    engine, toolchain, bench = placed.engine, placed.toolchain, placed.benchmark
    subject, backend, sources = Subject("engine", engine.title), backend_of(engine), {"model": TUNED_WEIGHTS}
    if isinstance(backend, Converts) and (checkpoint := backend.checkpoint_of(engine)):
        reads = sources | ({"train": TRAINING_ROWS} if backend.calibrates(checkpoint) else {})
        yield Step(StepId(subject, "checkpoint"), Convert(engine=checkpoint, toolchain=toolchain), reads, placed.build)
        sources = sources | {"checkpoint": Output(StepId(subject, "checkpoint"), "checkpoint")}
    sources = sources | ({"train": TRAINING_ROWS, "defaults": DEFAULTS} if backend.builds_from_rows else {})
    yield Step(StepId(subject, "engine"), Build(engine=engine, toolchain=toolchain), sources, placed.build)
    built = HELD_OUT | {"engine": built_engine(engine.title)}
    model = ModelToScore(subject, built, bench, engine, toolchain, constraint=CONSTRAINT)
    if recipe.holds_out:
        yield from scoring_steps(model, recipe, pins)
        fidelity = Fidelity(engine=engine, toolchain=toolchain)
        yield Step(StepId(subject, "fidelity"), fidelity, built | {"weights": TUNED_WEIGHTS}, bench)
    yield from certifying_steps(model, recipe, pins)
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
