"""What a version's answers are like: how long one can be, and which labels there are, if they are labels or tags."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tunelathe.data.tags import tags_in
from tunelathe.data.tokens import TokenizedExamples
from tunelathe.models.template import THINK_END
from tunelathe.privacy import FEWEST_SHARING_ROWS

Labels = dict[str, bool]
"""Each label or tag, and whether so many rows share it that it may leave the store."""

LABELS_FILE = "trained_labels.json"
"""In the tokenize step's output `labels`, which stays in the store."""
MOST_LABELS = 10_000
LONGEST_LABEL = 80
_MOST_STRAYS = 100
_STRAY_SHARE = 0.01


def reply_cap(longest_answer: int) -> int:
    """Where to cut a reply off, in tokens. It is never less than what scoring allows for the same answers."""
    return 2 * longest_answer + 16


def stored_answers(folder: Path) -> Iterator[tuple[list[int], list[int]]]:
    """The token ids of each desirable answer in a folder of tokenized rows, after those of its prompt."""
    for sequence in TokenizedExamples(folder).sequences():
        for start, end in sequence.trained_spans if sequence.desirable else ():
            yield sequence.input_ids[:start], sequence.input_ids[start:end]


def label_in(answer: str) -> str:
    """An answer without its reasoning, for code that has no model's parser at hand."""
    return answer.rpartition(THINK_END)[2].strip()


class LabelFinder:
    """Tells from the training answers, one at a time, whether they are labels, or JSON lists of them, which are tags.

    Labels are short lines other than JSON, and come twice each on average. A few answers may be strays, such as a
    label with a note under it, or else one such row would turn off every rule for labels.
    """

    def __init__(self) -> None:
        self._single = _Tally()
        self._listed = _Tally()

    def add(self, answer: str, prompt_hash: int) -> None:
        text = answer.strip()
        tags = tags_in(text)
        is_json = tags is not None or text.startswith(("{", '["', "[{", "[]"))
        self._single.add(None if is_json else [text], prompt_hash)
        self._listed.add(tags, prompt_hash)

    @property
    def is_ruled_out(self) -> bool:
        """Whether no further answers could make them labels or tags."""
        return self._single.is_ruled_out and self._listed.is_ruled_out

    @property
    def are_tags(self) -> bool:
        return bool(self._listed.labels)

    @property
    def labels(self) -> Labels:
        """The labels or the single tags, in order. It is empty if the answers are neither."""
        return self._listed.labels or self._single.labels


class _Tally:
    """Counts the labels that the answers have, by one way of reading them."""

    def __init__(self) -> None:
        self._answers = 0
        self._uses = 0
        self._strays = 0
        self._prompts: dict[str, set[int]] = defaultdict(set)
        """For each label, the hashes of its first few prompts."""

    def add(self, labels: list[str] | None, prompt_hash: int) -> None:
        """`labels` is None for an answer that cannot be read this way."""
        # A list that repeats an item is a sequence, such as a class for each word.
        if labels is None or len(set(labels)) < len(labels) or not all(map(_is_short_line, labels)):
            self._strays += 1
            return
        self._answers += 1
        self._uses += len(labels)
        for label in labels:
            if len(self._prompts[label]) < FEWEST_SHARING_ROWS:
                self._prompts[label].add(prompt_hash)

    @property
    def is_ruled_out(self) -> bool:
        return self._strays > _MOST_STRAYS or len(self._prompts) > MOST_LABELS

    @property
    def labels(self) -> Labels:
        has_many_strays = self._strays > max(1, _STRAY_SHARE * self._answers)
        fewest = 1 if self._uses < self._answers else 2  # a lone tag tells apart the rows that lack it
        if self.is_ruled_out or has_many_strays or not fewest <= len(self._prompts) <= self._uses / 2:
            return {}
        return {label: len(self._prompts[label]) == FEWEST_SHARING_ROWS for label in sorted(self._prompts)}


def finder_of(answers: Iterable[str]) -> LabelFinder:
    """What these answers would count as if they were trained on."""
    finder = LabelFinder()
    for answer in answers:
        finder.add(answer, 0)
    return finder


def _is_short_line(label: str) -> bool:
    return 0 < len(label) <= LONGEST_LABEL and "\n" not in label
