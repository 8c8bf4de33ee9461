"""Standard output carries results and standard error everything else. Users' text is never read as markup."""

import json
import logging
import os
import shlex
import sys
from datetime import datetime

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from tunelathe.environment import home
from tunelathe.escapes import one_line, visible

_WIDTH_WHEN_PIPED = 200
_json_printed = False


def console(*, stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _WIDTH_WHEN_PIPED
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def plain(value: object, style: str = "") -> Text:
    """Text in which a terminal's escape codes are shown, not obeyed."""
    return Text(visible(value), style)


def print_lines(*lines: str) -> None:
    console().print(*(Text(one_line(line)) for line in lines), sep="\n", soft_wrap=True)


def print_table(rows: list[list[str]]) -> None:
    """Print rows as a table.

    The first row is the headings. The first column is what people copy, so it is never broken.
    """
    columns = (Column(heading, no_wrap=not index, overflow="fold") for index, heading in enumerate(rows[0]))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    console().print(table)


def print_notices(notices: list[str]) -> None:
    for notice in notices:
        console().print(Text("Note: ", "yellow") + one_line(notice), soft_wrap=True)


def print_warning(notice: str) -> None:
    """Print a notice on standard error, where it cannot end up in JSON."""
    console(stderr=True).print(plain(f"Note: {notice}", "yellow"), soft_wrap=True)


def print_hint(purpose: str, arguments: list[str], store: str) -> None:
    """Print a command to try next."""
    command = ["tunelathe", *arguments, *([] if store == str(home() / "store") else ["--store", store])]
    console().print(plain(f"{purpose}: {shlex.join(command)}", "dim"), soft_wrap=True)


class _LogLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        return visible(level + super().format(record))


def print_log_of(package: str) -> None:
    """Send a package's log to standard error. With TUNELATHE_DEBUG, outside programs' output is among it."""
    logger, handler = logging.getLogger(package), logging.StreamHandler()
    handler.setFormatter(_LogLines())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if os.environ.get("TUNELATHE_DEBUG") else logging.INFO)


def local_time(moment: str) -> str:
    return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"


def print_json(value: object) -> None:
    global _json_printed
    _json_printed = True
    print(json.dumps(value, indent=2))


def print_error(message: str, exit_code: int) -> None:
    console(stderr=True).print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)
    if "--json" in sys.argv and not _json_printed:
        print_json({"status": "failed", "error": message, "exit_code": exit_code})


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
