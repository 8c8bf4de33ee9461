"""The commands that look at finished runs: `runs`, `show` and `export`."""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, plain, print_json

if TYPE_CHECKING:
    from tunelathe.pipeline.records import RunRecord
    from tunelathe.store.store import Store


def runs(
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest to list.")] = 20,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """List runs, newest first."""
    from rich.table import Table

    from tunelathe.pipeline.records import recent_runs
    from tunelathe.pipeline.summary import summarize
    from tunelathe.site.model import load_site
    from tunelathe.store.store import open_store

    opened = open_store(store, load_site(site))
    summaries = [summarize(record, opened.url) for record in recent_runs(opened, limit)]
    if as_json:
        print_json({"runs": summaries})
    elif not summaries:
        console().print(plain(f"There are no runs in {opened.url} yet."), soft_wrap=True)
    else:
        table = Table("run", "recipe", "status", "steps run", "quality", box=None, pad_edge=False)
        table.columns[0].no_wrap = True
        for summary in summaries:
            ran = sum(step["status"] == "ran" for step in summary["steps"])
            cells = [summary["run"], summary["name"], summary["status"], f"{ran} of {len(summary['steps'])}"]
            table.add_row(*map(plain, [*cells, _headline(summary)]))
        console().print(table)


def show(
    run: options.RunReference, store: options.Store = None, site: options.Site = None, as_json: options.Json = False
) -> None:
    """Show one run: what it was made from, its steps and its figures."""
    from tunelathe.cli.progress import step_line
    from tunelathe.pipeline.lineage import lineage
    from tunelathe.pipeline.records import find_run
    from tunelathe.site.model import load_site
    from tunelathe.store.store import open_store

    opened = open_store(store, load_site(site))
    record = find_run(opened, run)
    origins = lineage(opened, record)
    if not as_json:
        facts = [("started", f"{datetime.fromisoformat(record.started).astimezone():%Y-%m-%d %H:%M:%S %Z}")]
        facts.append(("model", " at ".join(filter(None, origins["model"].values()))))
        facts += [(file["split"], f"{file['location']} ({file['version'][:19]})") for file in origins["data"]]
        facts.append(("tools", ", ".join(f"{name} {version}" for name, version in origins["tools"].items())))
        facts.append(("error", record.error or ""))
        lines = [plain(f"{label:<8} {text}") for label, text in facts if text]
        console().print(*lines, "", *map(step_line, record.steps), sep="\n", soft_wrap=True)
    report_run(opened, record, as_json=as_json, extra={"lineage": origins})


def export(
    run: options.RunReference,
    step: Annotated[
        str, typer.Argument(metavar="STEP", help="`model`, an engine's name, or any step that `show` lists.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Copy a step's files out of the store."""
    from tunelathe import api
    from tunelathe.files import files_under

    target = api.export(run, step, folder, store=store, site=site)
    names = list(files_under(target))
    if as_json:
        print_json({"path": str(target), "files": names})
    else:
        console().print(plain(f"Copied {len(names)} files to {target}"), soft_wrap=True)


def report_run(store: "Store", record: "RunRecord", *, as_json: bool, extra: dict[str, Any] | None = None) -> None:
    from tunelathe.cli.result import print_result
    from tunelathe.pipeline.export import located_summary

    summary = located_summary(store, record) | (extra or {})
    if as_json:
        print_json(summary)
    else:
        print_result(summary)


def _headline(summary: dict[str, Any]) -> str:
    """The first metric of what would ship: the first engine, or else the tuned model."""
    quality: dict[str, float] = next(
        (model["quality"] for model in [*summary["engines"], summary["tuned"]] if model["quality"]), {}
    )
    return next((f"{value:.1%} {metric}" for metric, value in quality.items()), "")


COMMANDS: tuple[Callable[..., None], ...] = (runs, show, export)
