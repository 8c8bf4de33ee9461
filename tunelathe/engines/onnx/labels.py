"""Guesses a whole answer from a prompt's words, by naive Bayes, where short answers recur as labels do.

A draft from the answers alone seldom has a label's first token, so a request would take two passes and not one.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

_MOST_LABELS, _LONGEST_LABEL, _MOST_COUNTS = 256, 16, 50_000
_SMOOTHING = 0.1
_TESTED_SHARE = 0.2

Example = tuple[tuple[str, ...], tuple[int, ...]]
"""A prompt's words, and its answer's tokens."""


@dataclass
class LabelGuesser:
    labels: list[list[int]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """How many prompts have each label."""
    counts: dict[str, list[list[int]]] = field(default_factory=dict)
    """By word, pairs of a label's index and how many of its prompts hold the word."""
    chance: float = 0
    """How often it was right about prompts that it had not seen."""

    @classmethod
    def learn(cls, examples: Iterable[Example]) -> Self:
        """It holds nothing unless it is right more often than the commonest answer is."""
        different = sorted(set(examples))
        random.Random(0).shuffle(different)
        tested = different[: int(_TESTED_SHARE * len(different))]
        trial = cls._counted(different[len(tested) :])
        right = sum(trial.guess(words) == list(answer) for words, answer in tested)
        if right <= sum([list(answer)] == trial.labels[:1] for _, answer in tested):
            return cls()
        guesser = cls._counted(different)
        guesser.chance = round(right / (len(tested) + 1), 3)
        return guesser

    @classmethod
    def _counted(cls, examples: Sequence[Example]) -> Self:
        # What one row alone holds is neither evidence nor ours to ship.
        answers = Counter(answer for _, answer in examples if len(answer) <= _LONGEST_LABEL)
        usual = {answer: rows for answer, rows in answers.most_common(_MOST_LABELS) if rows > 1}
        index = {answer: number for number, answer in enumerate(usual)}
        pairs = Counter((word, index[each]) for words, each in examples if each in usual for word in sorted(set(words)))
        counts = defaultdict[str, list[list[int]]](list)
        for (word, label), count in pairs.most_common(_MOST_COUNTS):
            if count > 1:
                counts[word].append([label, count])
        return cls(list(map(list, usual)), list(usual.values()), dict(counts))

    def guess(self, words: Iterable[str]) -> list[int]:
        known = sorted(self.counts.keys() & set(words))
        scores = [math.log(rows) + len(known) * math.log(_SMOOTHING / (rows + 2 * _SMOOTHING)) for rows in self.rows]
        for word in known:
            for label, count in self.counts[word]:
                scores[label] += math.log(1 + count / _SMOOTHING)
        return self.labels[scores.index(max(scores))] if scores else []
