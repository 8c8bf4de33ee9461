"""A run's summary as Markdown, for Prefect's UI and model cards. Whatever came from a user stays text."""

import re
import shlex
from typing import Any

from tunelathe.escapes import visible
from tunelathe.report.table import candidate_rows, result_rows, verdict

_WIDEST_PADDING = 40
# Whatever could start markup, a link or a list where it stands. The rest stays bare, so the text reads well as it is.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[-+#]|#$|:(?=//)|(?<=www)\.|@(?=[\w-]+\.)",
    re.IGNORECASE,
)


def escape(text: object) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", visible(" ".join(str(text).split())))
    return re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", escaped)


def run_page(summary: dict[str, Any], report: str | None) -> str:
    steps = [["stage", "step", "outcome", "seconds", "pool", "why it ran"]]
    for step in summary["steps"]:
        seconds = f"{step['seconds']:.1f}" if step["status"] != "cached" else ""
        steps.append([step["stage"], step["name"], step["status"], seconds, step["pool"] or "", step["why"] or ""])
    parts = [f"**{escape(summary['name'])}**: run {escape(summary['run'])} {summary['status']}"]
    rules = [rule["text"] for rule in summary["gate"]["rules"]] if summary["gate"] else []
    parts += [escape(text) for text in (verdict(summary), *rules, summary["error"], *summary["notices"]) if text]
    if report:
        command = shlex.join(["tunelathe", "report", summary["run"], "--store", summary["store"]])
        parts.append(f"**The report** is at {escape(report)}. To get a copy, run: {escape(command)}")
    if (gate := summary["gate"]) and gate["passed"] and gate["alias"]:
        command = shlex.join(["tunelathe", "serve", f"{summary['name']}@{gate['alias']}", "--store", summary["store"]])
        parts.append(f"To serve it, run: {escape(command)}")
    parts += [table(rows) for rows in (candidate_rows(summary), result_rows(summary), steps) if len(rows) > 1]
    return "\n\n".join(parts)


def table(rows: list[list[str]]) -> str:
    """A table whose columns line up in plain text too."""
    cells = [list(map(escape, row)) for row in rows]
    widths = [min(max(3, *map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
