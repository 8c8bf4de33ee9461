"""The step that fits the obvious alternative where the answers are labels: TF-IDF with a linear head."""

import math
import random
import statistics
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tunelathe.data.example import Message
from tunelathe.data.predictions import REPLIES, write_rows
from tunelathe.data.prepare import Preparation
from tunelathe.data.replies import ParsedReply
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tokens import Case, read_cases
from tunelathe.data.trained_answers import LABELS_FILE, Labels, label_in
from tunelathe.evaluation.generate import reply_row
from tunelathe.evaluation.quality import score_replies
from tunelathe.files import read_json
from tunelathe.metrics.built_in import Answer
from tunelathe.metrics.fields import nfc
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Baseline

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

TF_IDF = "tf-idf"
COMMONEST = "commonest answer"
_MOST_ROWS = 200_000
_MOST_CHARACTERS = 20_000_000
_LONGEST_TEXT = 20_000
_MOST_FEATURES = 50_000
"""Of words, and as many of characters."""
_MOST_SVM_LABELS = 500
_MOST_SVM_WORK = 500_000_000
"""Characters times labels, since a machine is fitted for each label."""
_PASSES_FOR_ONE_ROW = 600
_ROWS_AT_ONCE = 1024


class LabelledRow(NamedTuple):
    prompt: list[Message]
    label: str


def score_baseline(work: Baseline, inputs: Inputs, context: Context) -> Result:
    """Score TF-IDF on the held-out rows, or the commonest training answer if that is right more often."""
    labels: Labels = read_json(inputs["labels"] / LABELS_FILE)
    cases = read_cases(inputs["eval"]) if labels else []
    rows = _sampled(_labelled_rows(work, inputs, labels)) if cases else []
    if not rows:
        return Result({})
    answers = [label_in(case.reference) for case in cases]
    commonest = statistics.mode(row.label for row in rows)
    replies = {TF_IDF: classify(rows, cases), COMMONEST: [commonest] * len(cases)}
    name = max(replies, key=lambda each: sum(map(str.__eq__, replies[each], answers)))
    written = (
        reply_row(case, _parsed(reply), Answer(nfc(reply)), Answer(nfc(answer)), stopped=True)
        for case, reply, answer in zip(cases, replies[name], answers, strict=True)
    )
    folder = write_rows(context.folder("replies"), REPLIES, written)
    scored = score_replies(work.quality, {**inputs, "replies": folder}, context)
    return Result(scored.outputs, scored.metrics | {"name": name})


def classify(rows: Sequence[LabelledRow], cases: Sequence[Case]) -> list[str]:
    """Fit TF-IDF on words and characters, and give each case a label.

    The head is a linear SVM. With too many labels or too much text for that, it is each label's mean.
    """
    import numpy as np
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    has_one_system = len({row.prompt[0]["content"] for row in rows if row.prompt[0]["role"] == "system"}) <= 1
    texts = [_text(row.prompt, with_system=not has_one_system) for row in rows]
    names, numbers = np.unique([row.label for row in rows], return_inverse=True)
    if len(names) == 1 or not any(text.strip() for text in texts):
        return [rows[0].label] * len(cases)
    shared = {"sublinear_tf": True, "max_features": _MOST_FEATURES, "dtype": np.float32}
    vectorizer = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared),
    )
    features = vectorizer.fit_transform(texts)
    asked = vectorizer.transform([_text(case.messages, with_system=not has_one_system) for case in cases])
    if len(names) <= _MOST_SVM_LABELS and len(names) * sum(map(len, texts)) <= _MOST_SVM_WORK:
        chosen = _best_machine(features, numbers.tolist(), asked)
    else:
        chosen = _nearest_mean(features, numbers.tolist(), asked)
    return [str(names[number]) for number in chosen]


def _best_machine(features: "csr_matrix", numbers: list[int], asked: "csr_matrix") -> list[int]:
    """The label by a linear SVM. More rows need fewer passes, which keeps its time in step with their number."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.svm import LinearSVC

    passes = max(2, round(_PASSES_FOR_ONE_ROW / math.sqrt(len(numbers))))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        machine = LinearSVC(dual=True, tol=0.1, max_iter=passes, random_state=0).fit(features, numbers)
    return list(machine.predict(asked))


def _nearest_mean(features: "csr_matrix", numbers: list[int], asked: "csr_matrix") -> list[int]:
    """The label whose mean is nearest by cosine. The means stay sparse, which scikit-learn's own do not."""
    from scipy.sparse import csr_matrix
    from sklearn.preprocessing import normalize

    members = csr_matrix(([1.0] * len(numbers), (numbers, range(len(numbers)))), dtype=features.dtype)
    means = normalize(members @ features).T.tocsr()
    chosen: list[int] = []
    for start in range(0, asked.shape[0], _ROWS_AT_ONCE):
        chosen += (asked[start : start + _ROWS_AT_ONCE] @ means).toarray().argmax(axis=1).tolist()
    return chosen


def _labelled_rows(work: Baseline, inputs: Inputs, labels: Labels) -> Iterable[LabelledRow]:
    for row in Preparation(StoredRows(inputs["rows"]), work.data, None):
        answer = row.example.answer
        label = label_in(answer["content"]) if answer else ""
        if label in labels and not row.is_held_out:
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
