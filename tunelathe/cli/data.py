"""`tunelathe data`: the rows as a run would read them, and what it would leave out."""

import contextlib
import json
import sys
from typing import Annotated, get_args

import typer

from tunelathe.cli import options
from tunelathe.errors import InputError, suggestion
from tunelathe.files import temporary_folder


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
    from tunelathe.planning.preview import preview, read_target
    from tunelathe.recipe.load import parse_assignments
    from tunelathe.recipe.train import Objective
    from tunelathe.site.model import load_site
    from tunelathe.work.base import Context

    if objective and objective not in get_args(Objective):
        raise InputError(f"There is no objective '{objective}'. {suggestion(objective, get_args(Objective))}")
    asked = read_target(target, parse_assignments(assignments or []), model)
    if tokens and not asked.model:
        raise InputError("--tokens needs a model. Give a recipe, or add --model.")
    # A recipe's report is a run's, but its JSON lists tokens only if asked.
    if as_json and not tokens and model is None:
        asked = asked._replace(model=None)
    with temporary_folder() as scratch:
        with download_bar() as progress, contextlib.redirect_stdout(sys.stderr):
            context = Context(scratch, progress, access=load_site(site).access())
            seen = preview(asked, objective, context, lambda: options.opened(store, site), keep_rows=as_json)  # type: ignore[arg-type]
        if as_json:
            sys.stdout.write('{\n  "rows": [')
            sys.stdout.writelines(f"{',' if index else ''}\n    {row}" for index, row in enumerate(seen.rows))
            print("\n  ]," + json.dumps(seen.report, indent=2).removeprefix("{"))
        else:
            print_report(seen.report, seen.tokenizer)
    if seen.is_empty:
        if as_json:
            print("Error:", *seen.report["problems"], file=sys.stderr)
        raise typer.Exit(InputError.exit_code)
