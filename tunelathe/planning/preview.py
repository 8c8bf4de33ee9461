"""Reads rows as a run would, without one: all for the `data` command, or the first of each source for a check."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.label_tokenizer import base_tokenizer
from tunelathe.data.predictions import line_of
from tunelathe.data.prepare import Preparation, ScoredRows
from tunelathe.data.report import Report
from tunelathe.data.split import split_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.widening import EARLIER_WIDENING, WIDENING
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import temporary_folder
from tunelathe.models.encoder_folder import is_encoder
from tunelathe.models.fetch import pin_model
from tunelathe.models.folder import CONFIG, TOKENIZER, TOKENIZER_SOURCES
from tunelathe.models.skeleton.read import read_config
from tunelathe.models.source import ModelFiles, pinned_files
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.widenings import latest_widening
from tunelathe.planning.held_out import held_out_problems, wait_for_traffic
from tunelathe.recipe.base import validate
from tunelathe.recipe.data import Data, Source
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.load import apply_overrides, load_recipe
from tunelathe.recipe.model import Model, Recipe
from tunelathe.recipe.train import Objective, Train
from tunelathe.store.registry import is_reference
from tunelathe.store.store import Store
from tunelathe.work.base import Context, Inputs
from tunelathe.work.kinds import Split

SAMPLE_ROWS = 2000


class Target(NamedTuple):
    data: Data
    model: Model | None
    train: Train | None
    name: str | None = None


class Preview(NamedTuple):
    report: dict[str, Any]
    is_empty: bool
    tokenizer: ChatTokenizer | None
    rows: Iterator[str]
    """The JSON of each row, in training's order. They wait in a file, since there may be millions."""


class Sample(NamedTuple):
    report: Report
    held_out: ScoredRows
    is_whole: bool
    has_all_held_out: bool


def preview(
    target: Target, objective: Objective | None, context: Context, store: Callable[[], Store], *, keep_rows: bool
) -> Preview:
    """Read every row, and tokenize it too if the target has a model."""
    data, model, train, _ = target
    train = (train or Train()).with_objective(objective) if objective else train
    files = gather(pin_data(data, context.access, context.notices, context.progress), context)
    tokenizer = None
    if model:
        opened = store() if is_reference(model.source) else None
        model_files = pinned_files(pin_model(model, context.notices, opened), opened)
        if CONFIG in model_files and is_encoder(read_config(model_files), model_files):
            train = (train or Train()).for_an_encoder()
        tokenizer = fetch_tokenizer(model_files, model, train)
    work = Split(data=data, objective=train.rows_objective if train else None)
    stored = StoredRows(split_rows(work, {"files": files} | _earlier(target, store, context), context).outputs["rows"])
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


def _earlier(target: Target, store: Callable[[], Store], context: Context) -> dict[str, Path]:
    """What the split of a recipe's next run would start from."""
    if not (target.name and target.data.widens):
        return {}
    try:
        opened = store()
        return widening_input(opened, latest_widening(opened, target.name), context.scratch)
    except TunelatheError as error:
        context.notices.append(f"A run may hold out more rows, since earlier runs could not be looked up. {error}")
        return {}


def widening_input(store: Store | None, digest: str | None, scratch: Path) -> dict[str, Path]:
    return {WIDENING: store.blobs.get_folder(digest, scratch / EARLIER_WIDENING)} if store and digest else {}


def take_sample(
    inputs: Inputs, recipe: Recipe, tokenizer: ChatTokenizer | None, limit: int | None = SAMPLE_ROWS
) -> Sample:
    """Find what the split and tokenize steps would refuse. `inputs` are the split's, without any teacher's answers."""
    held_out = ScoredRows(tokenizer)
    with temporary_folder() as scratch:
        work = Split(data=recipe.data, objective=recipe.train.rows_objective)
        stored = StoredRows(split_rows(work, inputs, Context(scratch), limit).outputs["rows"])
        rows = Preparation(stored, recipe.data, tokenizer)
        for row in rows:
            if row.is_held_out and not row.example.is_taught:  # whose answer is only a placeholder yet
                held_out.add(row)
        is_whole = all(source.rows != limit for source in stored.sources)
        has_problems = rows.report.problems() or held_out_problems(recipe, rows.report.as_json())
        if has_problems and is_whole:
            wait_for_traffic(recipe, stored)  # which would be their cause
    if has_problems and not is_whole:  # the first rows may be the only bad ones, or unlike the others
        return take_sample(inputs, recipe, tokenizer, None)
    is_eval_whole = all(source.rows != limit for source in stored.sources if source.split == "eval")
    return Sample(rows.report, held_out, is_whole, is_whole or (bool(recipe.data.eval) and is_eval_whole))


def fetch_tokenizer(files: ModelFiles, model: Model, train: Train | None) -> ChatTokenizer:
    if TOKENIZER not in files:
        raise InputError(f"The model has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    with temporary_folder() as folder:
        for name in {CONFIG, *TOKENIZER_SOURCES}.intersection(files):
            files[name].copy_to(folder / name)
        settings = train or Train()
        return base_tokenizer(folder, settings.objective, model.chat_template, settings.added_tokens)


def read_target(target: str, overrides: dict[str, Any], model: str | None) -> Target:
    """The settings of a recipe, or those that read a bare source."""
    base = validate(Model, model, "--model", Path.cwd()) if model else None
    if target.endswith((".yaml", ".yml")) or ("://" not in target and Path(target, "recipe.yaml").exists()):
        recipe = load_recipe(Path(target), overrides)
        named = None if recipe.model.source == AUTO else recipe.model
        return Target(recipe.data, base or named, recipe.train, recipe.name)
    keys = {
        f"train.{key}" if key.partition(".")[0] in Source.model_fields else key.removeprefix("data."): value
        for key, value in overrides.items()
    }
    return Target(validate(Data, apply_overrides({"train": target}, keys), "data", Path.cwd()), base, None)
