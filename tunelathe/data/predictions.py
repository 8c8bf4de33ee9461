"""The files that have a line for each held-out row, in the rows' order."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

COLUMNS = "columns.jsonl"
"""Each row as its file has it. It is apart from the cases, so that a change to an unused column generates nothing."""
REPLIES = "replies.jsonl"
GRADES = "grades.jsonl"
SAMPLES = "samples.jsonl"
PREDICTIONS = "predictions.jsonl"
"""Each of its rows has `scores`, by metric."""


def write_rows(folder: Path, name: str, rows: Iterable[dict[str, Any]]) -> Path:
    with (folder / name).open("wb") as file:
        file.writelines(map(line_of, rows))
    return folder


def line_of(row: object) -> bytes:
    return json.dumps(row).encode() + b"\n"


def stream_rows(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def parse_rows(content: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in content.splitlines()]
