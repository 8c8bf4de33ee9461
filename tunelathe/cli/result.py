"""Prints a run's result for people, from the same document that `--json` prints."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from tunelathe.cli.output import console, plain, print_hint, print_notices
from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.result import shipped_model
from tunelathe.report.table import candidate_rows, result_rows, verdict, weak_spots
from tunelathe.work.step import MERGE


def print_result(summary: dict[str, Any]) -> None:
    out = console()
    print_notices(summary["notices"])
    out.print()
    out.print(plain(f"{summary['name']}: run {summary['run']} {summary['status']}", "bold"))
    for rows in (*_fitted(candidate_rows(summary), out.width), *_fitted(result_rows(summary), out.width)):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        columns = list(zip(*rows, strict=True))
        wraps = sum(max(map(len, column)) + 2 for column in columns) - 2 > out.width
        for index, column in enumerate(columns):
            table.add_column(column[0], justify="right" if index else "left", width=_width(column) if wraps else None)
        for row in rows[1:]:
            table.add_row(*map(plain, row))
        out.print(table, crop=False)
        out.print()
    if lines := weak_spots(shipped_model(summary)):
        out.print(plain(" ".join(lines)), end="\n\n", soft_wrap=True)
    if gate := summary["gate"]:
        out.print(plain(verdict(summary), "bold green" if gate["passed"] else "bold red"), soft_wrap=True)
        for rule in gate["rules"]:
            mark = Text("✓ ", "green") if rule["passed"] else Text("✗ ", "red")
            out.print(mark + plain(rule["text"]), soft_wrap=True)
        out.print()
    done = [step for step in map(StepRecord.model_validate, summary["steps"]) if step.status != "failed"]
    for engine in summary["engines"]:
        out.print(plain(f"Engine {engine['name']} is in {engine.get('path') or summary['store']}"), soft_wrap=True)
    engines = [engine["name"] for engine in summary["engines"]]
    judged = [name for name in engines if gate and name == gate["engine"]]
    for name in (judged or engines)[:1] or [step.name for step in done if step.id == MERGE]:
        print_hint("Copy it out", ["export", summary["run"], name, "DIR"], summary["store"])
        if summary["status"] == "completed" and "pair_accuracy" not in (summary["tuned"]["quality"] or {}):
            is_released = gate and gate["alias"] and gate["passed"]
            served = f"{summary['name']}@{gate['alias']}" if is_released else f"{summary['run']}/{name}"
            print_hint("Serve it", ["serve", served], summary["store"])


def _width(column: Sequence[str]) -> int:
    """The width of a column in which only the heading wraps, and only between words."""
    return max(map(len, [*column[0].split(), *column[1:]]))


def _fitted(rows: list[list[str]], width: int) -> list[list[list[str]]]:
    """Split a table into as many as it takes to fit the terminal. Each repeats the first column."""
    columns, tables = list(zip(*rows, strict=True)), list[list[tuple[str, ...]]]()
    for column in columns[1:]:
        if not tables or sum(_width(each) + 2 for each in [*tables[-1], column]) - 2 > width:
            tables.append(columns[:1])
        tables[-1].append(column)
    return [[list(row) for row in zip(*table, strict=True) if any(row)] for table in tables]
