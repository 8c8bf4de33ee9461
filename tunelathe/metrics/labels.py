"""Figures for each label, where the held-out answers are a closed set of them."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tunelathe.metrics.fields import class_figures, leaves_of

_MOST_LABELS, _LONGEST_LABEL = 200, 80
_MOST_CONFUSIONS = 20


def are_labels(answers: Sequence[str]) -> bool:
    """Whether answers are a few short lines, other than JSON, that come twice each on average."""
    distinct = set(answers)
    return 2 <= len(distinct) <= min(_MOST_LABELS, len(answers) / 2) and all(
        0 < len(label) <= _LONGEST_LABEL and "\n" not in label and not leaves_of(label) for label in distinct
    )


def label_figures(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """Each label's figures and the commonest confusions, from each row's answer and reply."""
    counts = Counter(pairs)
    answered, replied = Counter(answer for answer, _ in pairs), Counter(reply for _, reply in pairs)
    labels = {
        label: class_figures(answered[label], counts[label, label], answered[label], replied[label])
        for label in sorted(answered)
    }
    wrong = [(answer, reply, rows) for (answer, reply), rows in counts.most_common() if answer != reply]
    return {
        "labels": labels,
        "macro_f1": statistics.fmean(each["f1"] for each in labels.values()),
        "confusions": [
            {"answer": answer, "reply": reply[: _LONGEST_LABEL + 1], "rows": rows}
            for answer, reply, rows in wrong[:_MOST_CONFUSIONS]
        ],
        "no_label_rows": sum(rows for _, reply, rows in wrong if reply not in labels),
    }
