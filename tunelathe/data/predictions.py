"""The file in which a scoring step keeps what a model made of each held-out row, in the rows' order."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PREDICTIONS = "predictions.jsonl"


def write_predictions(folder: Path, rows: Iterable[dict[str, Any]]) -> Path:
    """Each row has `scores`, by metric."""
    (folder / PREDICTIONS).write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())
    return folder


def parse_predictions(content: bytes) -> list[dict[str, Any]]:
    return [json.loads(line) for line in content.splitlines()]
