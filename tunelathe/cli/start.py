"""The commands that start something: `init` and `run`."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json
from tunelathe.destinations import local_path
from tunelathe.errors import REFUSED_EXIT_CODE


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    as_json: options.Json = False,
) -> None:
    """Write a runnable recipe.yaml with its data."""
    from tunelathe.starter import write_starter

    written = write_starter(local_path(folder))
    if as_json:
        print_json({"recipe": str(written)})
    else:
        recipe = folder.expanduser() / written.name
        command = shlex.join(["tunelathe", "run", str(recipe)])
        console().print(plain(f"{recipe} and its data are ready. Run it with: {command}"), soft_wrap=True)


def run(
    recipe: options.Recipe = Path("recipe.yaml"),
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")] = None,
    rerun: Annotated[
        str | None, typer.Option(metavar="STAGE", help="Ignore what is stored from this stage on.")
    ] = None,
    assignments: options.Set = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Fetch, tokenize, finetune, convert, build, benchmark and gate. Finished steps are not done again."""
    from tunelathe import api
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.cli.result import report_run
    from tunelathe.pipeline.run import Run
    from tunelathe.recipe.load import parse_assignments

    overrides = parse_assignments(assignments or [])
    begun: list[Run] = []
    try:
        # Whatever a library prints must not end up in the JSON.
        with TerminalProgress() as progress, contextlib.redirect_stdout(sys.stderr):
            progress.activity("Checking the recipe")
            ended = api._run(recipe, overrides, store, site, until, rerun, progress, on_begun=begun.append)
    finally:
        for each in begun:
            record = each.record
            if as_json or record.status == "completed" or any(step.stage == "benchmark" for step in record.steps):
                report_run(each.store, record, as_json=as_json)
    if ended.record.status == "refused":
        raise typer.Exit(REFUSED_EXIT_CODE)
