"""The steps of a recipe, and which outputs each one reads. The branch for each engine is in `engine_steps`."""

from tunelathe.pipeline.engine_steps import engine_steps
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.step import BASE, HELD_OUT, TOKENIZER, TRAINING_ROWS, TUNED, Output, Step
from tunelathe.recipe.model import Recipe
from tunelathe.work.benchmark import Quality, Scoring
from tunelathe.work.data import Tokenize
from tunelathe.work.model import Finetune, Merge


def steps_of(recipe: Recipe, pins: Pins) -> list[Step]:
    """Each step comes after those that it reads."""
    tokenize = Tokenize(data=recipe.data, objective=recipe.train.objective, chat_template=recipe.model.chat_template)
    adapter = Output("adapter", "adapter")
    steps = [
        Step("data", pins.data),
        Step("base", pins.model),
        Step("tokens", tokenize, {"files": Output("data", "files"), "tokenizer": Output("base", "tokenizer")}),
        Step("adapter", Finetune(train=recipe.train), {"weights": BASE, "train": TRAINING_ROWS}, pins.finetune),
        Step("model", Merge(), {"weights": BASE, "adapter": adapter, "tokenizer": TOKENIZER}, pins.merge),
    ]
    scoring = None
    if recipe.data.eval or recipe.data.holdout:
        scoring = Scoring(metrics=recipe.benchmark.metrics, max_new_tokens=recipe.benchmark.max_new_tokens)
        for name, weights in (("base", BASE), ("tuned", TUNED)):
            quality = Quality(engine=None, benchmark=scoring)
            steps.append(Step(f"{name}:quality", quality, HELD_OUT | {"weights": weights}, pins.scoring))
    for placed in pins.engines:
        steps += engine_steps(placed, recipe, scoring)
    return steps
