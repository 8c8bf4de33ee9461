"""The step that finds the training rows which are likeliest to be mislabelled, by out-of-fold predictions."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import BaseModel

from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.data.predictions import write_rows
from tunelathe.data.tags import tags_answer, tags_in
from tunelathe.data.trained_answers import LABELS_FILE
from tunelathe.evaluation.labelled_rows import LabelledRow, labelled_rows, numbered, reads_system, text_of
from tunelathe.evaluation.linear import Features, fit_head, fit_tf_idf
from tunelathe.files import read_json
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Review

SUSPECTS = "suspects.jsonl"
_FOLDS = 5
_ROWS_AT_ONCE = 1024


class Suspect(BaseModel):
    """A training row to which a model that never saw it gives another answer."""

    prompt: str
    answer: str
    suggested: str
    file: str
    line: int


def review_rows(work: Review, inputs: Inputs, context: Context) -> Result:
    """With the input `weights`, which is an encoder's, rows are told apart by its embeddings, and else by TF-IDF."""
    labels = read_json(inputs["labels"] / LABELS_FILE)
    rows = labelled_rows(inputs["rows"], work.data, labels) if labels else []
    with_system = reads_system(rows)
    texts = [text_of(row.prompt, with_system=with_system) for row in rows]
    if not any(text.strip() for text in texts):
        return Result({})
    features = _embeddings(rows, inputs, context) if "weights" in inputs else fit_tf_idf(texts)[0]
    doubts = sorted(_doubts(rows, features))
    suspects = (
        Suspect(prompt=texts[at], answer=rows[at].label, suggested=other, file=rows[at].file, line=rows[at].line)
        for _, at, other in doubts
    )
    folder = write_rows(context.folder("suspects"), SUSPECTS, (each.model_dump() for each in suspects))
    return Result({"suspects": folder}, {"rows": len(rows), "suspects": len(doubts)})


def _embeddings(rows: Sequence[LabelledRow], inputs: Inputs, context: Context) -> np.ndarray:
    from tunelathe.models.classifier import load_base_encoder

    tokenizer = LabelTokenizer(inputs["tokenizer"])
    encoder = load_base_encoder(inputs["weights"], tokenizer.prompt_tokens)
    parts = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        context.progress(Progress("embedding", start, len(rows), "row"))
        texts = [tokenizer.text_of(row.prompt) for row in rows[start : start + _ROWS_AT_ONCE]]
        parts.append(encoder.outputs(tokenizer.encode(texts)).numpy())
    return np.concatenate(parts)


def _doubts(rows: Sequence[LabelledRow], features: Features) -> Iterator[tuple[float, int, str]]:
    """For each row that gets another answer: how far its own is behind, as a negative, its place, and that answer."""
    names, targets = numbered(rows)
    are_tags = tags_in(rows[0].label) is not None
    for at, scores in _out_of_fold(rows, features, targets, len(names), are_tags=are_tags):
        if are_tags:
            margin = np.where(np.isin(range(len(names)), targets[at]), scores, -scores).min()
            other = tags_answer(names[number] for number in np.flatnonzero(scores > 0))
        else:
            margin = np.nan_to_num(scores[targets[at][0]] - scores.max())
            other = names[scores.argmax()]
        if margin < 0:
            yield float(margin), at, other


def _out_of_fold(
    rows: Sequence[LabelledRow], features: Features, targets: list[list[int]], labels: int, *, are_tags: bool
) -> Iterator[tuple[int, np.ndarray]]:
    """Each row's place, and its scores by a head that saw no row with its prompt."""
    folds = np.array([row.prompt_hash % _FOLDS for row in rows])
    for fold in range(_FOLDS):
        judged, taught = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if not (len(judged) and len(taught)):
            continue
        head = fit_head(features[taught], [targets[at] for at in taught], labels, are_tags=are_tags)
        for start in range(0, len(judged), _ROWS_AT_ONCE):
            places = judged[start : start + _ROWS_AT_ONCE]
            yield from zip(places.tolist(), head(features[places]), strict=True)
