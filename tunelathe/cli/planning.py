"""The commands that need no weights: `plan` and `inspect`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json, print_lines, print_notices, print_table
from tunelathe.destinations import output_file, writing_output
from tunelathe.errors import InputError


def plan(
    recipe: options.Recipe = Path("recipe.yaml"),
    assignments: options.Set = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Check everything that needs no weights, and say what would run, why, where and in how much memory."""
    from tunelathe.recipe.load import load_recipe, parse_assignments
    from tunelathe.report.table import size_text
    from tunelathe.site.model import load_site

    try:
        loaded, settings = load_recipe(recipe.expanduser(), parse_assignments(assignments or [])), load_site(site)
        from tunelathe.planning.plan import make_plan

        with contextlib.redirect_stdout(sys.stderr):
            document = make_plan(loaded, settings, store)
    except InputError as error:
        if as_json:
            unknown = {"architecture": None, "parameters": None}
            print_json({"ok": False, "model": unknown, "steps": [], "problems": [str(error)], "notices": []})
        raise
    if as_json:
        print_json(document)
    else:
        if (model := document["model"])["parameters"]:
            print_lines(f"{document['name']}: {model['architecture']}, {model['parameters']:,} parameters", "")
        rows = [["stage", "step", "status", "pool", "memory", "size", "why"]]
        for step in document["steps"]:
            rows.append([step["stage"], step["name"], step["status"], step["pool"] or "here"])
            rows[-1] += [size_text(step["memory_bytes"]), size_text(step["artifact_bytes"]), step["why"]]
        print_table(rows)
        print_lines("")
        if search := document.get("search"):
            cost = "The search has {candidates} candidates, of which {stored} are stored. It trains on {cost:g} times"
            print_lines(f"{cost.format(**search)} as many rows as the recipe would without it.")
        print_notices(document["notices"])
        if document["ok"]:
            print_lines("No problem was found. Memory and sizes are estimates.")
    for problem in document["problems"]:
        console(stderr=True).print(plain("Problem: ", "bold red") + plain(problem), soft_wrap=True)
    if not document["ok"]:
        raise typer.Exit(InputError.exit_code)


def inspect(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A folder or file, here or on S3; a Hub id; OWNER/NAME/FILE; NAME@ALIAS."),
    ],
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the skeleton, which `plan` can use.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's format, architecture, parameters and quantization, from its headers alone."""
    from tunelathe.models.skeleton.read import read_skeleton
    from tunelathe.models.source import named_files
    from tunelathe.report.table import size_text

    target = output_file(save, "inspect") if save else None
    if save and (save.suffix != ".json" or save.name == "config.json"):
        raise InputError(f"A skeleton is saved under a name of its own that ends in .json, not as {save}.")
    notices: list[str] = []
    skeleton = read_skeleton(named_files(model, revision, lambda: options.opened(store, site), notices))
    if target:
        with writing_output(target, "inspect", holds_rows=False) as partial:
            partial.write_text(skeleton.to_json(), encoding="utf-8")
    facts = {name: getattr(skeleton, name) for name in ("format", "architecture", "parameters", "quantization")}
    if as_json:
        return print_json(facts | {"types": skeleton.types, "notices": notices} | skeleton.model_dump(mode="json"))
    facts |= {"parameters": f"{skeleton.parameters:,}", "quantization": skeleton.quantization or "none"}
    shares = (f"{name} ({count / (sum(skeleton.types.values()) or 1):.2%})" for name, count in skeleton.types.items())
    facts |= {"tensors": f"{len(skeleton.tensors):,}: {', '.join(shares)}", "size": size_text(skeleton.bytes)}
    print_notices(notices)
    return print_lines(*(f"{label:<13} {text}" for label, text in (facts | {"saved as": save}).items() if text))
