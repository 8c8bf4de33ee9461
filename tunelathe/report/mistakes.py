"""What the report shows of one model's mistakes: the confusion matrix, and every wrong row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunelathe.metrics.labels import label_pair

_LARGEST_MATRIX = 40
_FULL_MARKS = 1 - 1e-9


@dataclass(frozen=True)
class Mistakes:
    rows: list[dict[str, Any]]
    """Each has `tags`: its label, or its wrong fields."""
    tags: dict[str, int]
    """How many rows have each, the commonest first."""
    matrix: dict[str, list[int]] | None
    """By answer, how often each label was the reply, and last how often none was."""


def mistakes_in(predictions: Sequence[dict[str, Any]], metric: str, labels: Sequence[str]) -> Mistakes:
    rows = [
        row | {"tags": [label_pair(row)[0]] if labels else row.get("wrong_fields", [])}
        for row in predictions
        if (score := row["scores"].get(metric)) is not None and score < _FULL_MARKS
    ]
    matrix = None
    if 0 < len(labels) <= _LARGEST_MATRIX:
        counts = Counter((answer, reply if reply in labels else None) for answer, reply in map(label_pair, predictions))
        matrix = {answer: [counts[answer, reply] for reply in (*labels, None)] for answer in labels}
    return Mistakes(rows, dict(Counter(tag for row in rows for tag in row["tags"]).most_common()), matrix)
