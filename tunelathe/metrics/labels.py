"""Figures for each label or tag, where the answers are a closed set of them."""

import math
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tunelathe.data.tags import tags_in
from tunelathe.data.trained_answers import LONGEST_LABEL
from tunelathe.metrics.fields import class_figures

MACRO_F1 = "macro_f1"
_MOST_CONFUSIONS = 20

LabelSets = tuple[set[str], set[str]]
"""The labels of a row's answer, and those of its reply: one each, or any number of tags."""


def label_figures(pairs: Sequence[tuple[str, str]], trained: Collection[str] = ()) -> dict[str, Any]:
    """Each held-out label's figures and the commonest confusions, from each row's answer and reply."""
    counts = Counter(pairs)
    labels = _each_label([({answer}, {reply}) for answer, reply in pairs])
    wrong = [(answer, reply, rows) for (answer, reply), rows in counts.most_common() if answer != reply]
    return {
        "labels": labels,
        MACRO_F1: _macro_f1(labels),
        "confusions": [
            {"answer": answer, "reply": reply[: LONGEST_LABEL + 1], "rows": rows}
            for answer, reply, rows in wrong[:_MOST_CONFUSIONS]
        ],
        "no_label_rows": sum(rows for _, reply, rows in wrong if reply not in labels and reply not in trained),
    }


def tag_figures(pairs: Sequence[tuple[str, str]], trained: Collection[str] = ()) -> dict[str, Any]:
    """Each held-out tag's figures, from each row's answer and reply. No tag stands for another, so none is confused."""
    labels = _each_label([(tag_set(answer), tag_set(reply)) for answer, reply in pairs])
    known = {*labels, *trained}
    replies = (tags_in(reply) for _, reply in pairs)
    return {
        "labels": labels,
        MACRO_F1: _macro_f1(labels) if labels else None,
        "no_label_rows": sum(tags is None or not known.issuperset(tags) for tags in replies),
    }


def tag_set(text: str) -> set[str]:
    """A text that is no JSON list has no tags."""
    return set(tags_in(text) or ())


def macro_f1_by_row(rows: Sequence[LabelSets]) -> list[float | None]:
    """A value for each row, whose mean is the macro F1, and whose spread is what chance gives that figure.

    Each is the figure plus the row's influence on it (the delta method). One of a rare label may lie outside 0 to 1.
    """
    labels = _each_label(rows)
    if not labels:
        return [None] * len(rows)
    uses = Counter(label for row in rows for side in row for label in side)

    def influence(answer: set[str], reply: set[str]) -> float:
        gains = (2 * (1 - labels[label]["f1"]) / uses[label] for label in answer & reply)
        losses = (labels[label]["f1"] / uses[label] for label in answer ^ reply if label in labels)
        return math.fsum(gains) - math.fsum(losses)

    figure = _macro_f1(labels)
    return [figure + influence(*row) * len(rows) / len(labels) for row in rows]


def _each_label(rows: Sequence[LabelSets]) -> dict[str, dict[str, Any]]:
    answered = Counter(label for answer, _ in rows for label in answer)
    replied = Counter(label for _, reply in rows for label in reply)
    right = Counter(label for answer, reply in rows for label in answer & reply)
    return {name: class_figures(count, right[name], count, replied[name]) for name, count in sorted(answered.items())}


def _macro_f1(labels: dict[str, dict[str, Any]]) -> float:
    return statistics.fmean(each["f1"] for each in labels.values())
