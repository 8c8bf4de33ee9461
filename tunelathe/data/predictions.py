"""The files that hold what a model made of each held-out row, in the rows' order."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

REPLIES = "replies.jsonl"
PREDICTIONS = "predictions.jsonl"
"""Each of its rows has `scores`, by metric."""


def write_rows(folder: Path, name: str, rows: Iterable[dict[str, Any]]) -> Path:
    (folder / name).write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())
    return folder


def parse_rows(content: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in content.splitlines()]
