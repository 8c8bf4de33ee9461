"""Prints a run's result for people, from the same document that `--json` prints."""

import shlex
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from tunelathe.cli.output import console, plain, print_notices
from tunelathe.environment import home
from tunelathe.pipeline.table import result_rows, verdict


def print_result(summary: dict[str, Any]) -> None:
    out = console()
    print_notices(summary["notices"])
    out.print()
    out.print(plain(f"{summary['name']}: run {summary['run']} {summary['status']}", "bold"))
    if rows := result_rows(summary):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, heading in enumerate(rows[0]):
            table.add_column(heading, justify="right" if index else "left", overflow="fold")
        for row in rows[1:]:
            table.add_row(*map(plain, row))
        out.print(table)
        out.print()
    if gate := summary["gate"]:
        out.print(plain(verdict(summary), "bold green" if gate["passed"] else "bold red"), soft_wrap=True)
        for rule in gate["rules"]:
            mark = Text("✓ ", "green") if rule["passed"] else Text("✗ ", "red")
            out.print(mark + plain(rule["text"]), soft_wrap=True)
        out.print()
    finished = {step["name"] for step in summary["steps"] if step["status"] != "failed"}
    for engine in summary["engines"]:
        out.print(plain(f"Engine {engine['name']} is in {engine.get('path') or summary['store']}"), soft_wrap=True)
    engines = [engine["name"] for engine in summary["engines"]]
    judged = [name for name in engines if gate and name == gate["engine"]]
    for name in (judged or engines)[:1] or finished & {"model"}:
        command = ["tunelathe", "export", summary["run"], name, "DIR"]
        if summary["store"] != str(home() / "store"):
            command += ["--store", summary["store"]]
        out.print(plain(f"Copy it out: {shlex.join(command)}", "dim"), soft_wrap=True)
