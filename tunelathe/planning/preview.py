"""Reads a recipe's or a source's rows as a run would, for the `data` command."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.predictions import line_of
from tunelathe.data.prepare import Preparation
from tunelathe.data.sample import fetch_tokenizer
from tunelathe.data.split import split_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.models.fetch import pin_model
from tunelathe.models.source import pinned_files
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.base import validate
from tunelathe.recipe.data import Data, Source
from tunelathe.recipe.load import apply_overrides, load_recipe
from tunelathe.recipe.model import Model
from tunelathe.recipe.train import Objective, Train
from tunelathe.store.registry import is_reference
from tunelathe.store.store import Store
from tunelathe.work.base import Context
from tunelathe.work.kinds import Split


class Target(NamedTuple):
    data: Data
    model: Model | None
    train: Train | None


class Preview(NamedTuple):
    report: dict[str, Any]
    is_empty: bool
    tokenizer: ChatTokenizer | None
    rows: Iterator[str]
    """The JSON of each row, in training's order. They wait in a file, since there may be millions."""


def preview(
    target: Target, objective: Objective | None, context: Context, store: Callable[[], Store], *, keep_rows: bool
) -> Preview:
    """Read every row, and tokenize it too if the target has a model."""
    data, model, train = target
    files = gather(pin_data(data, context.access, context.notices, context.progress), context)
    tokenizer = _tokenizer(model, train, context, store) if model else None
    work = Split(data=data, objective=objective or (train.objective if train else None))
    stored = StoredRows(split_rows(work, {"files": files}, context).outputs["rows"])
    prepared = Preparation(stored, data, tokenizer)
    report = prepared.report
    spool = context.scratch / "spool"
    starts: dict[bool, list[int]] = {False: [], True: []}  # by whether the row is held out
    with spool.open("wb") as file:
        for row in prepared:
            if keep_rows and row.source.split == "train":
                starts[row.is_held_out].append(file.tell())
                file.write(line_of(row.example.as_json(row.tokens.sequences) | {"held_out": row.is_held_out}))

    def rows() -> Iterator[str]:
        order = starts[False] if report.order is None else [starts[False][number] for number in report.order]
        with spool.open("rb") as file:
            for start in order + starts[True]:
                file.seek(start)
                yield file.readline().decode().rstrip()

    document = report.as_json()
    unasked = ["No teacher was asked, so a placeholder stands for each of its answers."] if data.teachers else []
    document["notices"] = context.notices + unasked + document["notices"]
    return Preview(document, not report.training_rows + report.eval_rows, tokenizer, rows())


def read_target(target: str, overrides: dict[str, Any], model: str | None) -> Target:
    """The settings of a recipe, or those that read a bare source."""
    base = validate(Model, model, "--model", Path.cwd()) if model else None
    if target.endswith((".yaml", ".yml")) or ("://" not in target and Path(target, "recipe.yaml").exists()):
        recipe = load_recipe(Path(target), overrides)
        return Target(recipe.data, base or recipe.model, recipe.train)
    keys = {
        f"train.{key}" if key.partition(".")[0] in Source.model_fields else key.removeprefix("data."): value
        for key, value in overrides.items()
    }
    return Target(validate(Data, apply_overrides({"train": target}, keys), "data", Path.cwd()), base, None)


def _tokenizer(model: Model, train: Train | None, context: Context, store: Callable[[], Store]) -> ChatTokenizer:
    opened = store() if is_reference(model.source) else None
    files = pinned_files(pin_model(model, context.notices, opened), opened)
    return fetch_tokenizer(files, context.folder("tokenizer"), model.chat_template, train.added_tokens if train else ())
