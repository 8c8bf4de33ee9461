"""The step that fits the obvious alternative where the answers are labels or tags: TF-IDF with a linear head."""

import random
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tunelathe.data.example import Message
from tunelathe.data.predictions import REPLIES, write_rows
from tunelathe.data.prepare import Preparation
from tunelathe.data.replies import ParsedReply
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tags import are_lists, respelt, tags_answer, tags_in
from tunelathe.data.tokens import Case, read_cases
from tunelathe.data.trained_answers import LABELS_FILE, Labels, label_in
from tunelathe.evaluation.generate import reply_row
from tunelathe.evaluation.linear import fit_head, fit_tf_idf
from tunelathe.evaluation.quality import score_replies
from tunelathe.files import read_json
from tunelathe.metrics.built_in import Answer
from tunelathe.metrics.fields import nfc
from tunelathe.metrics.labels import MACRO_F1
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Baseline

TF_IDF = "tf-idf"
COMMONEST = "commonest answer"
_MOST_ROWS = 200_000
_MOST_CHARACTERS = 20_000_000
_LONGEST_TEXT = 20_000
_ROWS_AT_ONCE = 1024


class LabelledRow(NamedTuple):
    prompt: list[Message]
    label: str
    """Or its tags, as their JSON list."""


def score_baseline(work: Baseline, inputs: Inputs, context: Context) -> Result:
    """Score TF-IDF on the held-out rows, or the commonest training answer if that is right more often."""
    labels: Labels = read_json(inputs["labels"] / LABELS_FILE)
    cases = read_cases(inputs["eval"]) if labels else []
    answers = [respelt(label_in(case.reference)) for case in cases]
    are_tags = are_lists(answers)
    rows = _sampled(_labelled_rows(work, inputs, labels, are_tags=are_tags)) if cases else []
    if not rows:
        return Result({})
    commonest = statistics.mode(row.label for row in rows)
    replies = {TF_IDF: classify(rows, cases), COMMONEST: [commonest] * len(cases)}
    name = max(replies, key=lambda each: sum(map(str.__eq__, replies[each], answers)))
    if are_tags and MACRO_F1 in work.quality.metrics:
        name = TF_IDF  # giving no tags is often right, and has an F1 of 0
    written = (
        reply_row(case, _parsed(reply), Answer(nfc(reply)), Answer(nfc(answer)), stopped=True)
        for case, reply, answer in zip(cases, replies[name], answers, strict=True)
    )
    folder = write_rows(context.folder("replies"), REPLIES, written)
    scored = score_replies(work.quality, {**inputs, "replies": folder}, context)
    return Result(scored.outputs, scored.metrics | {"name": name})


def classify(rows: Sequence[LabelledRow], cases: Sequence[Case]) -> list[str]:
    """Fit TF-IDF with a linear head, and give each case a label, or its list of tags."""
    has_one_system = len({row.prompt[0]["content"] for row in rows if row.prompt[0]["role"] == "system"}) <= 1
    texts = [_text(row.prompt, with_system=not has_one_system) for row in rows]
    if len({row.label for row in rows}) == 1 or not any(text.strip() for text in texts):
        return [rows[0].label] * len(cases)
    are_tags = tags_in(rows[0].label) is not None
    answers = [_labels_in(row.label) for row in rows]
    names = sorted({name for answer in answers for name in answer})
    numbers = {name: number for number, name in enumerate(names)}
    features, features_of = fit_tf_idf(texts)
    head = fit_head(features, [[numbers[name] for name in each] for each in answers], len(names), are_tags=are_tags)
    always_has_one = all(answers)

    def reply(scores: np.ndarray) -> str:
        best = names[scores.argmax()]
        if not are_tags:
            return best
        tags = [names[number] for number in np.flatnonzero(scores > 0)]
        return tags_answer([best, *tags] if always_has_one else tags)

    replies: list[str] = []
    for start in range(0, len(cases), _ROWS_AT_ONCE):
        asked = [_text(case.messages, with_system=not has_one_system) for case in cases[start : start + _ROWS_AT_ONCE]]
        replies += map(reply, head(features_of(asked)))
    return replies


def _labels_in(answer: str) -> list[str]:
    tags = tags_in(answer)
    return [answer] if tags is None else tags


def _labelled_rows(work: Baseline, inputs: Inputs, labels: Labels, *, are_tags: bool) -> Iterable[LabelledRow]:
    """The training rows, without any stray answers."""
    for row in Preparation(StoredRows(inputs["rows"]), work.data, None):
        answer = row.example.answer
        label = respelt(label_in(answer["content"])) if answer else ""
        tags = tags_in(label)
        is_known = (tags is not None and labels.keys() >= set(tags)) if are_tags else label in labels
        if is_known and not row.is_held_out:
            turns = row.example.messages
            end = next((place for place, turn in enumerate(turns) if turn is answer), len(turns))
            yield LabelledRow([turn | {"content": turn["content"][:_LONGEST_TEXT]} for turn in turns[:end]], label)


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


def _text(prompt: Sequence[Message], *, with_system: bool) -> str:
    return "\n".join(turn["content"][:_LONGEST_TEXT] for turn in prompt if with_system or turn["role"] != "system")


def _parsed(label: str) -> ParsedReply:
    reply = ParsedReply(label)
    reply.raw = reply.content = label
    return reply
