"""Figures for each label, where the answers are a closed set of them."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from tunelathe.data.trained_answers import LONGEST_LABEL, LabelFinder
from tunelathe.metrics.fields import class_figures

MACRO_F1 = "macro_f1"
_MOST_CONFUSIONS = 20


def are_labels(answers: Sequence[str]) -> bool:
    """Whether answers would count as labels if they were trained on."""
    finder = LabelFinder()
    for answer in answers:
        finder.add(answer, 0)
    return bool(finder.labels)


def label_figures(pairs: Sequence[tuple[str, str]], trained: Collection[str] = ()) -> dict[str, Any]:
    """Each held-out label's figures and the commonest confusions, from each row's answer and reply."""
    counts = Counter(pairs)
    answered, replied = Counter(answer for answer, _ in pairs), Counter(reply for _, reply in pairs)
    labels = {
        label: class_figures(answered[label], counts[label, label], answered[label], replied[label])
        for label in sorted(answered)
    }
    wrong = [(answer, reply, rows) for (answer, reply), rows in counts.most_common() if answer != reply]
    return {
        "labels": labels,
        MACRO_F1: statistics.fmean(each["f1"] for each in labels.values()),
        "confusions": [
            {"answer": answer, "reply": reply[: LONGEST_LABEL + 1], "rows": rows}
            for answer, reply, rows in wrong[:_MOST_CONFUSIONS]
        ],
        "no_label_rows": sum(rows for _, reply, rows in wrong if reply not in labels and reply not in trained),
    }


def macro_f1_by_row(pairs: Sequence[tuple[str, str]]) -> list[float]:
    """A value for each row, whose mean is the macro F1, and whose spread is what chance gives that figure.

    Each is the figure plus the row's influence on it (the delta method). One of a rare label may lie outside 0 to 1.
    """
    figures = label_figures(pairs)
    labels = figures["labels"]
    uses = Counter(label for pair in pairs for label in pair)

    def influence(answer: str, reply: str) -> float:
        if reply == answer:
            return float(2 * (1 - labels[answer]["f1"]) / uses[answer])
        return -float(sum(labels[label]["f1"] / uses[label] for label in (answer, reply) if label in labels))

    return [figures[MACRO_F1] + influence(*pair) * len(pairs) / len(labels) for pair in pairs]
