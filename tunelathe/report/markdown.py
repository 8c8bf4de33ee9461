"""A run's result as Markdown, for Prefect's UI and model cards. Whatever came from a user stays text."""

import re
import shlex

from tunelathe.escapes import visible
from tunelathe.pipeline.result import RunResult
from tunelathe.report.table import baseline_note, candidate_rows, finding_mark, result_rows, verdict

_WIDEST_PADDING = 40
# Whatever could start markup, a link or a list where it stands. The rest stays bare, so the text reads well as it is.
_MARKUP = re.compile(
    r"[\\`*\[\]<>|~$]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|^[-+#]|#$|:(?=//)|(?<=www)\.|@(?=[\w-]+\.)",
    re.IGNORECASE,
)


def escape(text: object) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", visible(" ".join(str(text).split())))
    return re.sub(r"^(\d+)([.)](?: |$))", r"\1\\\2", escaped)


def run_page(result: RunResult, report: str | None) -> str:
    gate = result.gate
    rules = [f"{finding_mark(rule)}: {rule.text}" for rule in gate.rules] if gate else []
    parts = [f"**{escape(result.name)}**: run {escape(result.run)} {result.status}"]
    parts += [escape(text) for text in (verdict(result), *rules, result.error, *result.notices) if text]
    if report:
        command = shlex.join(["tunelathe", "report", result.run, "--store", result.store])
        parts.append(f"**The report** is at {escape(report)}. To get a copy, run: {escape(command)}")
    if gate and gate.passed and gate.alias:
        command = shlex.join(["tunelathe", "serve", f"{result.name}@{gate.alias}", "--store", result.store])
        parts.append(f"To serve it, run: {escape(command)}")
    steps = [["stage", "step", "outcome", "seconds", "pool", "why it ran"]]
    for step in result.steps:
        seconds = "" if step.status == "cached" else f"{step.seconds:.1f}"
        steps.append([step.stage, step.name, step.status, seconds, step.pool or "", step.why or ""])
    parts += [table(rows) for rows in (candidate_rows(result), result_rows(result)) if len(rows) > 1]
    if note := baseline_note(result):
        parts.append(note)
    if result.steps:
        parts.append(table(steps))
    return "\n\n".join(parts)


def table(rows: list[list[str]]) -> str:
    """A table whose columns line up in plain text too."""
    cells = [list(map(escape, row)) for row in rows]
    widths = [min(max(3, *map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
