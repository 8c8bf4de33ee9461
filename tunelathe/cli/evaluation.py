"""The commands that use models with no training: `evaluate`, `compare` and `predict`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import tunelathe
from tunelathe.cli import options
from tunelathe.cli.output import console, print_json, print_lines, print_notices, print_table

_NAMES = "A run, RUN/ENGINE, RUN/base, NAME@ALIAS, a Hub id, a model's folder, or endpoint:NAME."
_SHOWN_ROWS, _SHOWN_CHARACTERS = 10, 80

Data = Annotated[
    str | None,
    typer.Option("--data", metavar="FILE", help="Rows with answers, in any format. Default: a run's held-out rows."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option("--metric", metavar="M", help="Repeat it for several. Default: the run's built-in metrics."),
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
    with _working(assignments, store, site) as keywords:
        result = tunelathe.compare(before, after, data, metrics=metrics, **keywords)
    (print_json if as_json else _print_comparison)(result)


def predict(
    reference: Annotated[str, typer.Argument(metavar="REF", help=_NAMES)],
    data: Annotated[str, typer.Argument(metavar="FILE", help="Rows in any format, with or without answers.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")
    ],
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


@contextlib.contextmanager
def _working(assignments: list[str] | None, store: str | None, site: str | None) -> Iterator[dict[str, Any]]:
    """Show progress during a call of the API, and give that call's keywords."""
    from tunelathe.cli.progress import TerminalProgress
    from tunelathe.recipe.load import parse_assignments

    overrides = parse_assignments(assignments or [])
    # Whatever a library or a user's metric prints must not end up in the JSON.
    with TerminalProgress() as progress, contextlib.redirect_stdout(sys.stderr):
        yield {"overrides": overrides, "store": store, "site": site, "observer": progress}


def _print_comparison(result: dict[str, Any]) -> None:
    from tunelathe.pipeline.figures import ScoreChange
    from tunelathe.report.table import difference_rows

    print_notices(result["notices"])
    print_lines("", f"Before: {result['before']}", f"After:  {result['after']}", "")
    if changes := result["changes"]:
        sides = ("before", "after")
        print_table([["changed", *sides], *([each["key"], *(_short(each[s]) for s in sides)] for each in changes)])
    else:
        print_lines("Their data and settings are the same.")
    console().print()
    print_table(difference_rows({metric: ScoreChange(**each) for metric, each in result["quality"].items()}))
    rows = result["rows"]
    rest = f" These are the first {_SHOWN_ROWS}, and --json has them all." if len(rows) > _SHOWN_ROWS else ""
    print_lines("", f"Rows whose scores changed: {len(rows):,}.{rest}")
    for row in rows[:_SHOWN_ROWS]:
        texts = {"question": row["question"], "answer": row["reference"]}
        texts |= {side: row[side]["reply"] for side in ("before", "after")}
        print_lines("", *(f"  {label + ':':<10}{_short(text)}" for label, text in texts.items()))


def _short(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[: _SHOWN_CHARACTERS - 1]}…"
