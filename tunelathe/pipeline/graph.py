"""The steps of a recipe, and which outputs each one reads. The branch for each engine is in `engine_steps`."""

from collections.abc import Iterator

from tunelathe.pipeline.engine_steps import engine_steps, torch_speed_steps
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.step import BASE, HELD_OUT, TOKENIZER, TRAINING_ROWS, TUNED, Output, Step
from tunelathe.recipe.model import Recipe
from tunelathe.work.base import comes_by
from tunelathe.work.benchmark import Quality, Scoring
from tunelathe.work.data import Tokenize
from tunelathe.work.model import Finetune, Likelihood, Merge


def steps_of(recipe: Recipe, pins: Pins, until: str | None = None) -> list[Step]:
    """Each step comes after those that it reads."""
    train, scoring = recipe.train, scoring_of(recipe)
    generates = train.objective not in ("pt", "rm") and comes_by("benchmark", until)
    tokenize = Tokenize(
        data=recipe.data,
        objective=train.objective,
        chat_template=recipe.model.chat_template,
        added_tokens=train.added_tokens,
        metrics=scoring.metrics if scoring and generates else [],
    )
    to_train = {"weights": BASE, "train": TRAINING_ROWS, "tokenizer": TOKENIZER} | (HELD_OUT if train.evaluates else {})
    to_merge = {"weights": BASE, "adapter": Output("adapter", "adapter"), "tokenizer": TOKENIZER}
    steps = [
        Step("data", pins.data),
        Step("base", pins.model, given={"model": pins.model.stored} if pins.model.stored else {}),
        Step("tokens", tokenize, {"files": Output("data", "files"), "tokenizer": Output("base", "tokenizer")}),
        Step(
            "adapter",
            Finetune(train=train.resolved()),
            to_train,
            pins.finetune,
            aids={"report": Output("tokens", "report")},
        ),
        Step("model", Merge(), to_merge, pins.merge),
    ]
    if scoring:
        steps += _scoring_steps(recipe, scoring, pins)
    for placed in pins.engines:
        steps += engine_steps(placed, recipe, scoring)
    steps += torch_speed_steps(pins.engines, recipe)
    return [step for step in steps if comes_by(step.stage, until)]


def scoring_of(recipe: Recipe) -> Scoring | None:
    if not (recipe.data.eval or recipe.data.holdout):
        return None
    judged = (
        [recipe.gate.metric] if recipe.gate and recipe.gate.metric and recipe.gate.metric != "pair_accuracy" else []
    )
    metrics = list(dict.fromkeys([*recipe.benchmark.metrics, *judged]))
    return Scoring(metrics=metrics, max_new_tokens=recipe.benchmark.max_new_tokens)


def _scoring_steps(recipe: Recipe, scoring: Scoring, pins: Pins) -> Iterator[Step]:
    objective = recipe.train.objective
    # A base model gives no rewards, and cannot read tokens that were added after it.
    models = {"tuned": TUNED} if objective == "rm" or recipe.train.added_tokens else {"base": BASE, "tuned": TUNED}
    for name, weights in models.items():
        reads = HELD_OUT | {"weights": weights}
        if objective not in ("pt", "rm"):
            yield Step(f"{name}:quality", Quality(engine=None, benchmark=scoring), reads, pins.scoring)
        yield Step(f"{name}:likelihood", Likelihood(objective=objective), reads, pins.scoring)
