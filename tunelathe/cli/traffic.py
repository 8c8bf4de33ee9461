"""The command that says what a server with a fallback has saved: `traffic`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from tunelathe.cli import options
from tunelathe.cli.output import local_time, print_json, print_lines, print_table, print_warning


def traffic(
    log: Annotated[str, typer.Argument(metavar="LOG", help="The folder or s3:// prefix that `serve` had as --log.")],
    days: Annotated[float | None, typer.Option(min=0, max=36_500, help="Count only so many days back.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show the share of requests and tokens that was answered here, and how often the audit disagreed."""
    from tunelathe.serve.log_summary import summary_of

    summary = summary_of(log, "" if days is None else (datetime.now(UTC) - timedelta(days)).isoformat())
    if as_json:
        return print_json(summary)
    for notice in summary["notices"]:
        print_warning(notice)
    if not summary["answered_share"]:
        return print_lines("The log has no chat request in that time.")
    headings = ["version", "requests", "answered here", "of the tokens", "audited", "disagreed (95% interval)", "alarm"]
    print_table([headings, *map(_row, summary["versions"]), _row(summary | {"version": "all", "alarm": None})])
    tokens = summary["tokens"]
    print_lines(
        "", f"About {tokens['answered']:,} tokens were answered here, and {tokens['audited']:,} went to audits."
    )
    if summary["tasks"]:
        rows = [[each["task"], f"{each['requests']:,}", each["system"] or "(none)"] for each in summary["tasks"]]
        print_lines("")
        print_table([["task", "requests", "its system prompt begins"], *rows])
    if summary["other_tasks"]:
        print_lines(f"There are {summary['other_tasks']:,} rarer tasks.")
    return None


def _row(figures: dict[str, Any]) -> list[str]:
    shares = figures["answered_share"] or {"requests": 0, "tokens": 0}
    disagreement = figures["disagreement"]
    return [
        figures["version"],
        f"{figures['answered'] + figures['deferred']:,}",
        f"{shares['requests']:.1%}",
        f"{shares['tokens']:.1%}",
        f"{figures['audited']:,}",
        "{share:.1%} ({low:.1%} to {high:.1%})".format(**disagreement) if disagreement else "",
        local_time(figures["alarm"]) if figures["alarm"] else "",
    ]
