"""Prints a run's result, for people or as JSON."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from tunelathe.cli.output import console, plain, print_hint, print_json, print_notices
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.report.table import (
    baseline_note,
    candidate_rows,
    deferral_note,
    finding_mark,
    result_rows,
    verdict,
    weak_spots,
)
from tunelathe.runs.export import located_result
from tunelathe.store.store import Store
from tunelathe.work.step import MERGE

_VERDICT_STYLES = {"passed": "bold green", "undecided": "bold yellow", "refused": "bold red"}
_MARKS = {"Passed": Text("✓ ", "green"), "Undecided": Text("? ", "yellow"), "Failed": Text("✗ ", "red")}


def report_run(store: Store, record: RunRecord, *, as_json: bool, extra: dict[str, Any] | None = None) -> None:
    result = located_result(store, record)
    if as_json:
        print_json(result.to_json() | (extra or {}))
    else:
        print_result(result)


def print_result(result: RunResult) -> None:
    out = console()
    print_notices(result.notices)
    out.print()
    out.print(plain(f"{result.name}: run {result.run} {result.status}", "bold"))
    for rows in (*_fitted(candidate_rows(result), out.width), *_fitted(result_rows(result), out.width)):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        columns = list(zip(*rows, strict=True))
        wraps = sum(max(map(len, column)) + 2 for column in columns) - 2 > out.width
        for index, column in enumerate(columns):
            table.add_column(column[0], justify="right" if index else "left", width=_width(column) if wraps else None)
        for row in rows[1:]:
            table.add_row(*map(plain, row))
        out.print(table, crop=False)
        out.print()
    if note := baseline_note(result):
        out.print(plain(note, "dim"), end="\n\n", soft_wrap=True)
    shipped = result.shipped() or result.tuned
    if lines := weak_spots(shipped):
        out.print(plain(" ".join(lines)), end="\n\n", soft_wrap=True)
    if note := deferral_note(shipped):
        out.print(plain(note), end="\n\n", soft_wrap=True)
    if gate := result.gate:
        out.print(plain(verdict(result), _VERDICT_STYLES[gate.outcome]), soft_wrap=True)
        for rule in gate.rules:
            out.print(_MARKS[finding_mark(rule)] + plain(rule.text), soft_wrap=True)
        out.print()
    for engine in result.engines:
        if engine.path:
            out.print(plain(f"Engine {engine.name} is in {engine.path}"), soft_wrap=True)
    if any(step.id == MERGE and step.status != "failed" for step in result.steps):
        title = result.title_of(shipped)
        print_hint("Copy it out", ["export", result.run, title, "DIR"], result.store)
        if result.status == "completed" and not result.kind.refusal:
            served = f"{result.name}@{gate.alias}" if gate and gate.alias else f"{result.run}/{title}"
            print_hint("Serve it", ["serve", served], result.store)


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
