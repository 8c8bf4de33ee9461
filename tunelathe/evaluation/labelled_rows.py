"""The training rows as the baseline and the review take them: texts with their labels, within bounds of size."""

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tunelathe.data.example import Message
from tunelathe.data.prepare import training_examples
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tags import are_lists, labels_in, respelt, tags_in
from tunelathe.data.trained_answers import Labels, label_in
from tunelathe.recipe.data import Data

_MOST_ROWS = 200_000
_MOST_CHARACTERS = 20_000_000
_LONGEST_TEXT = 20_000


class LabelledRow(NamedTuple):
    prompt: list[Message]
    label: str
    """Or its tags, as their JSON list."""
    file: str = ""
    line: int = 0
    prompt_hash: int = 0

    @property
    def labels(self) -> list[str]:
        return labels_in(self.label)


def labelled_rows(folder: Path, data: Data, labels: Labels) -> list[LabelledRow]:
    """The training rows among the split's, or a sample of them, without any stray answers."""
    rows = _sampled(_known_rows(folder, data, labels))
    are_tags = are_lists([row.label for row in rows])
    return [row for row in rows if (tags_in(row.label) is not None) == are_tags]


def _known_rows(folder: Path, data: Data, labels: Labels) -> Iterator[LabelledRow]:
    for example in training_examples(StoredRows(folder), data):
        answer = example.answer
        prompt = [turn | {"content": turn["content"][:_LONGEST_TEXT]} for turn in example.before_answer]
        label = respelt(label_in(answer["content"])) if answer else ""
        row = LabelledRow(prompt, label, example.source, example.line, example.prompt_hash)
        if labels.keys() >= set(row.labels):
            yield row


def _sampled(rows: Iterable[LabelledRow]) -> list[LabelledRow]:
    """All the rows, or a seeded sample of them that keeps time and memory within bounds."""
    generator = random.Random(0)
    kept: list[tuple[float, LabelledRow]] = []
    share = 1.0
    characters = 0
    for row in rows:
        draw = generator.random()
        if draw < share:
            kept.append((draw, row))
            characters += _length(row)
        if len(kept) > _MOST_ROWS or characters > _MOST_CHARACTERS:
            share *= 0.8
            kept = [(draw, row) for draw, row in kept if draw < share]
            characters = sum(_length(row) for _, row in kept)
    return [row for _, row in kept]


def _length(row: LabelledRow) -> int:
    return sum(len(turn["content"]) for turn in row.prompt)


def text_of(prompt: Sequence[Message], *, with_system: bool) -> str:
    return "\n".join(turn["content"][:_LONGEST_TEXT] for turn in prompt if with_system or turn["role"] != "system")


def reads_system(rows: Sequence[LabelledRow]) -> bool:
    """Whether the rows have several system prompts, so that one may say something of its label."""
    return len({row.prompt[0]["content"] for row in rows if row.prompt[0]["role"] == "system"}) > 1


def numbered(rows: Sequence[LabelledRow]) -> tuple[list[str], list[list[int]]]:
    """The labels in order, and each row's by their places."""
    answers = [row.labels for row in rows]
    names = sorted({name for answer in answers for name in answer})
    numbers = {name: number for number, name in enumerate(names)}
    return names, [[numbers[name] for name in answer] for answer in answers]
