"""What the report shows of one model's mistakes: the confusion matrix, and every wrong row."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tunelathe.metrics.prediction import Prediction

_LARGEST_MATRIX = 40
_FULL_MARKS = 1 - 1e-9


@dataclass(frozen=True)
class Mistakes:
    rows: list[tuple[Prediction, list[str]]]
    """Each comes with its tags: its label, or its wrong fields."""
    tags: dict[str, int]
    """How many rows have each, the commonest first."""
    matrix: dict[str, list[int]] | None
    """By answer, how often each label was the reply, and last how often none was."""


def mistakes_in(predictions: Sequence[Prediction], metric: str, labels: Sequence[str]) -> Mistakes:
    wrong = [row for row in predictions if (score := row.scores.get(metric)) is not None and score < _FULL_MARKS]
    rows = [(row, [row.label_pair[0]] if labels else row.wrong_fields) for row in wrong]
    matrix = None
    if 0 < len(labels) <= _LARGEST_MATRIX:
        pairs = (row.label_pair for row in predictions)
        counts = Counter((answer, reply if reply in labels else None) for answer, reply in pairs)
        matrix = {answer: [counts[answer, reply] for reply in (*labels, None)] for answer in labels}
    return Mistakes(rows, dict(Counter(tag for _, tags in rows for tag in tags).most_common()), matrix)
