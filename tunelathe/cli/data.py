"""`tunelathe data`: the rows as a run would read them, and what it would leave out."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, get_args

import typer

from tunelathe.cli import options
from tunelathe.errors import InputError, suggestion

if TYPE_CHECKING:
    from tunelathe.models.tokenizer import ChatTokenizer
    from tunelathe.recipe.data import Data
    from tunelathe.recipe.model import Model
    from tunelathe.recipe.train import Train
    from tunelathe.work.base import Context


def data(
    target: Annotated[str, typer.Argument(metavar="RECIPE_OR_FILE", help="A recipe, or any source.")] = "recipe.yaml",
    tokens: Annotated[bool, typer.Option("--tokens", help="Tokenize too, with the model's own template.")] = False,
    objective: Annotated[str | None, typer.Option(metavar="O", help="pt, sft, rm, kto or dpo.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Tokenize for this model.")] = None,
    assignments: options.Set = None,
    site: options.Site = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show the training rows as they are read, and what is rejected."""
    from tunelathe.cli.data_report import download_bar, print_report
    from tunelathe.data.fetch import gather, pin_data
    from tunelathe.data.prepare import Prepared, prepare
    from tunelathe.data.report import row_json
    from tunelathe.files import temporary_folder
    from tunelathe.recipe.train import Objective
    from tunelathe.site.model import load_site
    from tunelathe.work.base import Context

    if objective and objective not in get_args(Objective):
        raise InputError(f"There is no objective '{objective}'. {suggestion(objective, get_args(Objective))}")
    settings, base, train = _load(target, assignments or [], model)
    if tokens and not base:
        raise InputError("--tokens needs a model. Give a recipe, or add --model.")
    # A recipe's report is a run's, so it needs tokens; its JSON lists them only when asked.
    wants_tokens = tokens or model is not None or not as_json
    with temporary_folder() as scratch, (scratch / "rows").open("w+b") as spool:
        places: list[tuple[int, bool]] = []

        def take(row: Prepared, _: object) -> None:
            if as_json and row.split == "train":
                places.append((spool.tell(), row.is_eval))
                spool.write(json.dumps(row_json(row.example, row.tokens) | {"held_out": row.is_eval}).encode() + b"\n")

        with download_bar() as progress, contextlib.redirect_stdout(sys.stderr):
            context = Context(scratch, progress, access=load_site(site).access())
            files = gather(pin_data(settings, context.access, context.notices, progress), context)
            tokenizer = _tokenizer(base, train, context, store, site) if base and wants_tokens else None
            report = prepare(files, settings, objective or (train and train.objective), tokenizer, take)  # type: ignore[arg-type]
        document = report.as_json()
        document["notices"] = context.notices + document["notices"]
        if as_json:
            if report.order is not None:
                training = [place for place in places if not place[1]]
                places = [training[number] for number in report.order] + [place for place in places if place[1]]
            _print_json(document, spool, [start for start, _ in places])
        else:
            print_report(document, tokenizer)
    if not report.training_rows + report.eval_rows:
        if as_json:
            print("Error:", *document["problems"], file=sys.stderr)
        raise typer.Exit(InputError.exit_code)


def _load(target: str, assignments: list[str], model: str | None) -> tuple["Data", "Model | None", "Train | None"]:
    from tunelathe.recipe.base import validate
    from tunelathe.recipe.data import Data, Source
    from tunelathe.recipe.load import apply_overrides, load_recipe, parse_assignments
    from tunelathe.recipe.model import Model

    overrides = parse_assignments(assignments)
    base = validate(Model, model, "--model", Path.cwd()) if model else None
    if target.endswith((".yaml", ".yml")) or ("://" not in target and Path(target, "recipe.yaml").exists()):
        recipe = load_recipe(Path(target), overrides)
        return recipe.data, base or recipe.model, recipe.train
    keys = {
        f"train.{key}" if key.partition(".")[0] in Source.model_fields else key.removeprefix("data."): value
        for key, value in overrides.items()
    }
    return validate(Data, apply_overrides({"train": target}, keys), "data", Path.cwd()), base, None


def _tokenizer(
    model: "Model", train: "Train | None", context: "Context", store: str | None, site: str | None
) -> "ChatTokenizer":
    from tunelathe.data.sources.tokenizer import fetch_tokenizer
    from tunelathe.models.fetch import pin_model
    from tunelathe.models.source import pinned_files
    from tunelathe.store.registry import is_reference

    opened = options.opened(store, site) if is_reference(model.source) else None
    files = pinned_files(pin_model(model, context.notices, opened), opened)
    return fetch_tokenizer(files, context.folder("tokenizer"), model.chat_template, train.added_tokens if train else ())


def _print_json(document: dict[str, Any], spool: IO[bytes], starts: list[int]) -> None:
    """The rows come from a file one at a time, since there may be millions."""
    sys.stdout.write('{\n  "rows": [')
    for index, start in enumerate(starts):
        spool.seek(start)
        sys.stdout.write(f"{',' if index else ''}\n    {spool.readline().decode().rstrip()}")
    print("\n  ]," + json.dumps(document, indent=2).removeprefix("{"))


COMMANDS: tuple[Callable[..., None], ...] = (data,)
