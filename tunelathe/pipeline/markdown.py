"""A run's summary as Markdown for Prefect's UI. Whatever came from a user is escaped, so it stays text."""

import re
from typing import Any

from tunelathe.escapes import visible
from tunelathe.pipeline.table import result_rows, verdict


def escape(text: object) -> str:
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", visible(" ".join(str(text).split())))


def run_page(summary: dict[str, Any]) -> str:
    steps = [["stage", "step", "outcome", "seconds", "pool", "why it ran"]]
    for step in summary["steps"]:
        seconds = f"{step['seconds']:.1f}" if step["status"] != "cached" else ""
        steps.append([step["stage"], step["name"], step["status"], seconds, step["pool"] or "", step["why"] or ""])
    parts = [f"**{escape(summary['name'])}**: run {escape(summary['run'])} {summary['status']}"]
    rules = [rule["text"] for rule in summary["gate"]["rules"]] if summary["gate"] else []
    parts += [escape(text) for text in (verdict(summary), *rules, summary["error"], *summary["notices"]) if text]
    parts += [table(rows) for rows in (result_rows(summary), steps) if len(rows) > 1]
    return "\n\n".join(parts)


def table(rows: list[list[str]]) -> str:
    heading, *lines = ("| " + " | ".join(map(escape, row)) + " |" for row in rows)
    return "\n".join([heading, "|" + " --- |" * len(rows[0]), *lines])
