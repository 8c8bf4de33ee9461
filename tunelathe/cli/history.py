"""The commands that look at finished runs: `runs`, `show`, `report` and `export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import console, local_time, print_json, print_lines, print_table
from tunelathe.destinations import local_path, output_file, writing_output


def runs(
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest to list.")] = 20,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """List runs, newest first."""
    from tunelathe.pipeline.records import recent_runs
    from tunelathe.pipeline.result import RunResult
    from tunelathe.report.table import headline, step_count

    opened = options.opened(store, site)
    results = [RunResult.of(record, opened.url) for record in recent_runs(opened, limit)]
    if as_json:
        print_json({"runs": [result.to_json() for result in results]})
    elif not results:
        print_lines(f"There are no runs in {opened.url} yet.")
    else:
        rows = [["run", "recipe", "status", "steps run", "quality"]]
        for result in results:
            quality = (result.shipped() or result.tuned).quality or result.tuned.quality
            rows.append([result.run, result.name, result.status, step_count(result), headline(quality)])
        print_table(rows)


def show(
    run: options.RunReference,
    log_of: Annotated[
        str | None, typer.Option("--log", metavar="STEP", help="Print only that step's stored log.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Show a run or a version: what it was made from, its steps and its figures."""
    from tunelathe.cli.progress import step_line
    from tunelathe.cli.result import report_run
    from tunelathe.pipeline.records import find_run, step_log
    from tunelathe.registry.lineage import lineage_of
    from tunelathe.store.registry import find_in_history

    opened = options.opened(store, site)
    if log_of:
        lines = step_log(opened, find_run(opened, run), log_of)
        return print_json({"log": lines}) if as_json else print_lines(*lines or ["That step has no stored output."])
    extra: dict[str, Any] = {}
    facts: list[tuple[str, str]] = []
    if "@" in run:
        log, version = find_in_history(opened, run)
        extra["version"] = log.describe(version.number)
        facts.append(("version", f"{log.name}@{version.number}, {version.title} (sha256:{version.digest})"))
        changes = [change for change in log.changes if version.number in (change.version, change.replaced)]
        facts += [("history", f"{local_time(c.when)}, {c.who}: {c.summary}. {c.why}") for c in changes]
        if version.run is None:
            lines = [f"{label:<8} {text}" for label, text in [*facts, ("source", version.source)]]
            return print_json(extra) if as_json else print_lines(*lines)
    record = find_run(opened, run)
    lineage = lineage_of(opened, record)
    extra["lineage"] = lineage.model_dump()
    if not as_json:
        facts += [("started", local_time(record.started)), *lineage.facts()]
        facts += [("error", line) for line in (record.error or "").splitlines()]
        print_lines(*(f"{label:<8} {text}" for label, text in facts if text), "")
        console().print(*map(step_line, record.steps), sep="\n", soft_wrap=True)
    return report_run(opened, record, as_json=as_json, extra=extra)


def report(
    run: options.RunReference = "latest",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The default is report-RUN.html, here.")
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Write a run's report: one HTML file that needs nothing else."""
    from tunelathe.pipeline.records import find_run
    from tunelathe.runs.driver import store_report

    place = local_path(output or Path())
    opened = options.opened(store, site)
    record = find_run(opened, run)
    path = output_file(place / f"report-{record.run}.html" if place.is_dir() else place, "report")
    page, stored = store_report(opened, record)
    with writing_output(path, "report") as partial:
        partial.write_bytes(page)
    if as_json:
        print_json({"run": record.run, "path": str(path), "stored": stored})
    else:
        print_lines(f"Wrote {path}")


def export(
    run: options.RunReference,
    step: Annotated[
        str, typer.Argument(metavar="STEP", help="`model`, an engine's name, or any step that `show` lists.")
    ],
    place: Annotated[
        str | None,
        typer.Argument(
            metavar="PLACE", help="A new or empty folder, a .tar.gz or an s3:// address. STEP may be left out."
        ),
    ] = None,
    store: options.Store = None,
    site: options.Site = None,
    as_json: options.Json = False,
) -> None:
    """Copy a step's files out of the store. A model or an engine then runs without the store."""
    from tunelathe.runs.export import export_files, shipped_part
    from tunelathe.runs.export_places import export_target
    from tunelathe.site.model import load_site

    target = export_target(step if place is None else place)
    opened = options.opened(store, site)
    if place is None:
        run, step = shipped_part(opened, run, step)
    names = export_files(opened, run, step, target, load_site(site))
    if as_json:
        print_json({"path": str(target), "files": names})
    else:
        print_lines(f"Copied {len(names)} {'file' if len(names) == 1 else 'files'} to {target}")
