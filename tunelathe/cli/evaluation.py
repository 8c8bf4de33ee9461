"""The commands that use models with no training: `evaluate`, `compare`, `predict` and `review`."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import tunelathe
from tunelathe.cli import options
from tunelathe.cli.output import console, print_json, print_lines, print_notices, print_table

_NAMES = "A run, RUN/ENGINE, RUN/base, NAME@ALIAS, an export, a Hub id, a model's folder, or endpoint:NAME."

Data = Annotated[
    str | None,
    typer.Option("--data", metavar="FILE", help="Rows with answers, in any format. Default: a run's held-out rows."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="M", help="Repeat it for several. Default: the run's built-in metrics."),
]
Output = Annotated[
    str, typer.Option("--output", "-o", metavar="OUT", help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A key of `data` or `benchmark`, as in data.columns.prompt=text."),
]


def evaluate(
    references: Annotated[list[str], typer.Argument(metavar="REF...", help=_NAMES)],
    data: Data = None,
    metrics: Metrics = None,
    assignments: Set = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Score models on the same rows, in one table. Stored replies are not generated again."""
    from tunelathe.pipeline.figures import ModelResult
    from tunelathe.report.table import evaluation_rows, weak_spots

    with _working(assignments, store, site) as keywords:
        result = tunelathe.evaluate(references, data, metrics=metrics, **keywords)
    if as_json:
        return print_json(result)
    print_notices(result["notices"])
    console().print()
    models = list(map(ModelResult.model_validate, result["results"]))
    print_table(evaluation_rows(models))
    if lines := [" ".join(spots) for spots in map(weak_spots, models) if spots]:
        print_lines("", *lines)
    return None


def compare(
    before: Annotated[str, typer.Argument(metavar="REF", help=_NAMES)],
    after: Annotated[str, typer.Argument(metavar="REF", help="The one whose held-out rows are the default.")],
    data: Data = None,
    metrics: Metrics = None,
    assignments: Set = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Show what differs between two models: in data and settings, in each score, and row by row."""
    from tunelathe.cli.comparison import print_comparison
    from tunelathe.runs.comparison import Comparison

    with _working(assignments, store, site) as keywords:
        result = tunelathe.compare(before, after, data, metrics=metrics, **keywords)
    if as_json:
        return print_json(result)
    return print_comparison(Comparison.model_validate(result), result["notices"])


def predict(
    reference: Annotated[str, typer.Argument(metavar="REF", help=_NAMES)],
    data: Annotated[str, typer.Argument(metavar="FILE", help="Rows in any format, with or without answers.")],
    output: Output,
    assignments: Set = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Write a file's rows in order, each with a `reply`. After a kill, the same command continues."""
    with _working(assignments, store, site) as keywords:
        result = tunelathe.predict(reference, data, output, **keywords)
    if as_json:
        return print_json(result)
    print_notices(result["notices"])
    return print_lines(f"Wrote {result['rows']:,} rows to {result['output']}")


def review(
    run: options.RunReference,
    output: Output,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Write the training rows that are likeliest to be mislabelled, worst first."""
    result = tunelathe.review(run, output, store=store, site=site)
    if as_json:
        return print_json(result)
    return print_lines(f"Wrote {result['rows']:,} of {result['reviewed_rows']:,} reviewed rows to {result['output']}")


@contextlib.contextmanager
def _working(assignments: list[str] | None, store: str | None, site: str | None) -> Iterator[dict[str, Any]]:
    """Show progress during a call of the API, and give that call's keywords."""
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.recipe.load import parse_assignments

    overrides = parse_assignments(assignments or [])
    # Whatever a library or a user's metric prints must not end up in the JSON.
    with TerminalProgress() as progress, contextlib.redirect_stdout(sys.stderr):
        yield {"overrides": overrides, "store": store, "site": site, "observer": progress}
