"""Guesses a prompt's label with naive Bayes, so that the pass over the prompt can check the whole label too."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from tunelathe.backends.onnx.shareable import Answer
from tunelathe.privacy import FEWEST_SHARING_ROWS

_BUCKETS = 1024
"""Dozens of tokens share each, so the counts spell no word."""
_SMOOTHING = 0.1
_TEMPERATURE = 2
"""Naive Bayes is too sure of itself."""

Label = tuple[int, ...]


class LabelGuess:
    def __init__(self, labels: list[Label], counts: np.ndarray, prefix_length: int) -> None:
        self._labels = labels
        self._counts = counts
        """For each label and bucket, how many rows have both."""
        self._prefix_length = prefix_length
        smoothed = counts + _SMOOTHING
        self._weights = np.log(smoothed / smoothed.sum(1, keepdims=True)) * counts.any(0)

    @classmethod
    def learn(cls, answers: Sequence[Answer], labels: set[Label], prefix_length: int) -> Self:
        numbers = {label: number for number, label in enumerate(sorted(labels))}
        counts = np.zeros((len(labels), _BUCKETS), np.int64)
        for answer in {answer.row: answer for answer in answers}.values():
            if tuple(answer.tokens) in numbers:
                counts[numbers[tuple(answer.tokens)], _buckets(answer.prompt[prefix_length:])] += 1
        counts[:, counts.sum(0) < FEWEST_SHARING_ROWS] = 0
        return cls(list(numbers), counts, prefix_length)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        counts = np.zeros((len(stored["labels"]), _BUCKETS), np.int64)
        for row, found in zip(counts, stored["counts"], strict=True):
            row[list(map(int, found))] = list(found.values())
        return cls(list(map(tuple, stored["labels"])), counts, stored["prefix_length"])

    def to_json(self) -> dict[str, Any]:
        counts = [{bucket: count for bucket, count in enumerate(row) if count} for row in self._counts.tolist()]
        return {"labels": self._labels, "counts": counts, "prefix_length": self._prefix_length}

    def chances(self, prompt: Sequence[int]) -> dict[Label, float]:
        """Each label's odds against the likeliest."""
        scores = self._weights[:, _buckets(prompt[self._prefix_length :])].sum(1)
        return dict(zip(self._labels, np.exp((scores - scores.max()) / _TEMPERATURE).tolist(), strict=True))


def next_token(chances: dict[Label, float], written: Label) -> tuple[int, float] | None:
    """The likeliest token after the start of a label, and its chance."""
    totals: dict[int, float] = {}
    place = len(written)
    for label, chance in chances.items():
        if label[:place] == written and len(label) > place:
            totals[label[place]] = totals.get(label[place], 0) + chance
    if not any(totals.values()):
        return None
    best = max(totals, key=totals.__getitem__)
    return best, totals[best] / sum(totals.values())


def _buckets(tokens: Sequence[int]) -> list[int]:
    return sorted({token % _BUCKETS for token in tokens})
