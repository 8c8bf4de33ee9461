"""The steps of `defer`: those that read its own rows, and those that certify a threshold for each model."""

from collections.abc import Iterator
from dataclasses import replace

from tunelathe.model_kinds import kind_of
from tunelathe.model_kinds.base import ModelToScore
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.teachers import taught_rows
from tunelathe.recipe.model import Recipe
from tunelathe.work.kinds import Certify, Generate, Split, Tokenize
from tunelathe.work.step import CALIBRATION, FETCH_BASE, FINETUNE, TOKENIZE, Output, Step, StepId

CALIBRATION_TOKENS = StepId(CALIBRATION, "tokens")


def calibration_steps(recipe: Recipe, pins: Pins) -> Iterator[Step]:
    """defer.data is read beside the training rows, which give it their system prompt and show what was trained on."""
    data, train = recipe.calibration_data, recipe.train
    if not (data and pins.calibration):
        return
    fetch, split = StepId(CALIBRATION, "files"), StepId(CALIBRATION, "split")
    taught = {name: rows for name, rows in taught_rows(pins.teachers).items() if name in data.teachers}
    yield Step(fetch, pins.calibration)
    yield Step(split, Split(data=data, objective=train.rows_objective), {"files": Output(fetch, "files")} | taught)
    tokenize = Tokenize(
        data=data, objective=train.objective, chat_template=recipe.model.chat_template, added_tokens=train.added_tokens
    )
    reads = {"rows": Output(split, "rows"), "tokenizer": Output(FETCH_BASE, "tokenizer")}
    yield Step(CALIBRATION_TOKENS, tokenize, reads)


def certifying_steps(model: ModelToScore, recipe: Recipe, pins: Pins) -> Iterator[Step]:
    """A threshold holds only for what wrote the replies, so each engine gets its own."""
    if recipe.defer is None:
        return
    kind = kind_of(recipe.train.objective)
    metric = kind.gate_metric(recipe)
    jobs = {"calibration": _rows_of(recipe, "calibration")}
    reads = {"held_out": Output(StepId(model.subject, "scores"), "predictions")} if recipe.holds_out else {}
    if kind.refits:
        reads["adapter"] = Output(FINETUNE, "adapter")
    else:
        jobs["validation"] = _rows_of(recipe, "validation")
    generate = Generate(engine=model.engine, toolchain=model.toolchain, max_new_tokens=recipe.benchmark.max_new_tokens)
    for job, (rows, about_rows) in jobs.items():
        replies = replace(model, reads=model.reads | {"eval": rows}).step("replies", generate)
        steps = pins.metrics.only(metric).steps(replace(replies, id=replace(replies.id, variant=job)), about_rows)
        yield from steps
        reads[job] = Output(steps[-1].id, "predictions")
    work = Certify(max_error=recipe.defer.max_error, metric=metric, are_split_off=not recipe.defer.data)
    yield Step(StepId(model.subject, "certify"), work, reads)


def _rows_of(recipe: Recipe, job: str) -> tuple[Output, dict[str, Output]]:
    """The rows that have a job, and what scoring reads beside the replies to them."""
    labels = {"labels": Output(TOKENIZE, "labels")}
    if job == "calibration" and recipe.calibration_data:
        about_rows = {name: Output(CALIBRATION_TOKENS, name) for name in ("columns", "origins")}
        return Output(CALIBRATION_TOKENS, "eval"), about_rows | labels
    return Output(TOKENIZE, job), {"columns": Output(TOKENIZE, f"{job}_columns")} | labels
