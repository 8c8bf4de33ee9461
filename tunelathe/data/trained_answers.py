"""What a version's answers are like: how long one can be, and which labels there are, if they are labels."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.tokens import TokenizedExamples

LABELS_FILE = "labels.json"
"""In the tokenize step's report, which stays in the store."""
MOST_LABELS = 10_000
LONGEST_LABEL = 80


def reply_cap(longest_answer: int) -> int:
    """Where to cut a reply off, in tokens. It is never less than what scoring allows for the same answers."""
    return 2 * longest_answer + 16


def stored_answers(folder: Path) -> Iterator[tuple[int, ...]]:
    """The token ids of each desirable answer in a folder of tokenized rows."""
    for sequence in TokenizedExamples(folder).sequences():
        for start, end in sequence.trained_spans if sequence.desirable else ():
            yield tuple(sequence.input_ids[start:end])


class LabelFinder:
    """Tells from the training answers, one at a time, whether they are labels.

    They are if all are short lines other than JSON, and if they come twice each on average.
    """

    def __init__(self) -> None:
        self.is_ruled_out = False
        self._counts: Counter[str] = Counter()

    def add(self, answer: str) -> None:
        if self.is_ruled_out:
            return
        label = answer.strip()
        self._counts[label] += 1
        self.is_ruled_out = not could_be_label(label) or len(self._counts) > MOST_LABELS

    @property
    def labels(self) -> list[str]:
        """In order, or empty if the answers are not labels."""
        if self.is_ruled_out or not 2 <= len(self._counts) <= self._counts.total() / 2:
            return []
        return sorted(self._counts)


def could_be_label(text: str) -> bool:
    is_json = text.startswith(("{", '["', "[{", "[]"))
    return 0 < len(text) <= LONGEST_LABEL and "\n" not in text and not is_json
