"""The step that fits the obvious alternative where the answers are labels or tags: TF-IDF with a linear head."""

import statistics
from collections.abc import Sequence

import numpy as np

from tunelathe.data.predictions import REPLIES, write_rows
from tunelathe.data.replies import ParsedReply
from tunelathe.data.tags import are_lists, respelt, tags_answer, tags_in
from tunelathe.data.tokens import Case, read_cases
from tunelathe.data.trained_answers import LABELS_FILE, Labels, label_in
from tunelathe.evaluation.generate import reply_row
from tunelathe.evaluation.labelled_rows import LabelledRow, labelled_rows, numbered, reads_system, text_of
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
_ROWS_AT_ONCE = 1024


def score_baseline(work: Baseline, inputs: Inputs, context: Context) -> Result:
    """Score TF-IDF on the held-out rows, or the commonest training answer if that is right more often."""
    labels: Labels = read_json(inputs["labels"] / LABELS_FILE)
    cases = read_cases(inputs["eval"]) if labels else []
    answers = [respelt(label_in(case.reference)) for case in cases]
    are_tags = are_lists(answers)
    rows = labelled_rows(inputs["rows"], work.data, labels) if cases else []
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
    with_system = reads_system(rows)
    texts = [text_of(row.prompt, with_system=with_system) for row in rows]
    if len({row.label for row in rows}) == 1 or not any(text.strip() for text in texts):
        return [rows[0].label] * len(cases)
    are_tags = tags_in(rows[0].label) is not None
    names, targets = numbered(rows)
    features, features_of = fit_tf_idf(texts)
    head = fit_head(features, targets, len(names), are_tags=are_tags)
    always_has_one = all(targets)

    def reply(scores: np.ndarray) -> str:
        best = names[scores.argmax()]
        if not are_tags:
            return best
        tags = [names[number] for number in np.flatnonzero(scores > 0)]
        return tags_answer([best, *tags] if always_has_one else tags)

    replies: list[str] = []
    for start in range(0, len(cases), _ROWS_AT_ONCE):
        asked = [text_of(case.messages, with_system=with_system) for case in cases[start : start + _ROWS_AT_ONCE]]
        replies += map(reply, head(features_of(asked)))
    return replies


def _parsed(label: str) -> ParsedReply:
    reply = ParsedReply(label)
    reply.raw = reply.content = label
    return reply
