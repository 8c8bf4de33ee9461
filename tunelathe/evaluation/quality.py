"""The step that scores stored replies."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from tunelathe.data.origins import ORIGINS
from tunelathe.data.predictions import COLUMNS, GRADES, PREDICTIONS, REPLIES, parse_rows, stream_rows, write_rows
from tunelathe.data.tags import are_lists, respelt
from tunelathe.data.trained_answers import LABELS_FILE, finder_of
from tunelathe.files import read_json
from tunelathe.intervals import mean_interval
from tunelathe.metrics.built_in import Answer, built_in_score
from tunelathe.metrics.fields import field_figures, leaves_of, reply_leaves, wrong_fields
from tunelathe.metrics.labels import MACRO_F1, label_figures, tag_figures
from tunelathe.metrics.own import load_own_metrics, own_score
from tunelathe.metrics.prediction import Prediction, row_values
from tunelathe.recipe.benchmark import JUDGE
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Quality

Row = dict[str, Any]
Scorer = Callable[[Answer, Answer, int], float | None]
"""Scores a reply against an answer, which is that of the row at the given place."""


def score_replies(work: Quality, inputs: Inputs, context: Context) -> Result:
    rows = parse_rows((inputs["replies"] / REPLIES).read_bytes())
    if not rows:
        return Result({}, {"quality": None, "rows": 0})
    trained = read_json(inputs["labels"] / LABELS_FILE) if "labels" in inputs else {}
    answers = [row["answers"][1]["text"] for row in rows]
    has_tags = are_lists(answers) if trained else finder_of(answers).are_tags
    # Few rows have all their tags right, so the mean F1 is given beside any other metric.
    metrics = list(dict.fromkeys([*work.metrics, MACRO_F1])) if has_tags else work.metrics
    scorers = _scorers(work, rows, inputs, context)
    if has_tags:
        scorers |= {name: _same_tags for name in metrics if name in ("exact_match", MACRO_F1)}
    if "origins" in inputs:
        rows = [row | origin for row, origin in zip(rows, stream_rows(inputs["origins"] / ORIGINS), strict=True)]
    rows = [_scored(case, rows, scorers) for case in _cases(rows)]
    if has_tags:
        rows = list(map(_as_tags, rows))
    pairs = [Prediction.model_validate(row).label_pair for row in rows]
    has_labels = has_tags or bool(trained or finder_of(answer for answer, _ in pairs).labels)
    if MACRO_F1 in metrics and not has_labels:
        rows = [row | {"scores": row["scores"] | {MACRO_F1: None}} for row in rows]
    figures = _figures(rows, metrics)
    if has_labels:
        figures |= tag_figures(pairs, trained) if has_tags else label_figures(pairs, trained)
    if "json_fields" in work.metrics:
        leaves = [(reply_leaves(reply), leaves_of(answer)) for answer, reply in pairs]
        figures["fields"] = field_figures((reply, answer) for reply, answer in leaves if answer)
        for row, (reply, answer) in zip(rows, leaves, strict=True):
            row["wrong_fields"] = wrong_fields(reply, answer) if answer else []
    figures["sources"] = [
        {"source": source} | _figures([row for row in rows if row["source"] == source], metrics)
        for source in sorted({row["source"] for row in rows})
    ]
    return Result({"predictions": write_rows(context.folder("predictions"), PREDICTIONS, rows)}, figures)


def _same_tags(reply: Answer, answer: Answer, _: int) -> float:
    return float(respelt(reply.text.strip()) == respelt(answer.text.strip()))


def _as_tags(row: Row) -> Row:
    """A prediction whose compared texts are equal if their sets are, so that the gate can score them again."""
    return row | {"has_tags": True, "compared": {side: respelt(text) for side, text in row["compared"].items()}}


def _scorers(work: Quality, rows: list[Row], inputs: Inputs, context: Context) -> dict[str, Scorer]:
    for file in work.files.values():
        context.access.check_code(file.location)
    own, has_calls = load_own_metrics(work), any(row["answers"][1]["calls"] for row in rows)
    columns = list(stream_rows(inputs["columns"] / COLUMNS)) if "columns" in inputs else [{}] * len(rows)
    grades = list(stream_rows(inputs["grades"] / GRADES)) if "grades" in inputs else []

    def score(name: str, reply: Answer, answer: Answer, at: int) -> float | None:
        if name in own:
            row = {"question": rows[at]["question"]} | columns[at]
            return own_score(name, own[name], reply.text, answer.text, row, f"held-out row {at + 1}")
        if name == JUDGE:
            return grades[at]["score"]  # type: ignore[no-any-return]
        # Where no answer calls a tool, any model that cannot call one would be perfect.
        if name == "tool_call" and not has_calls:
            return None
        return built_in_score(name, reply, answer, is_answered=bool(rows[at]["reference"] or rows[at]["tool_calls"]))

    return {name: functools.partial(score, name) for name in work.metrics}


def _cases(rows: list[Row]) -> list[list[int]]:
    """The places of each case's rows: one, or one for each of the different answers that a prompt has."""
    answers: dict[str, dict[str, int]] = {}
    for at, row in enumerate(rows):
        answers.setdefault(row["prompt"], {}).setdefault(repr((row["reference"].strip(), row["tool_calls"])), at)
    cases = []
    for at, row in enumerate(rows):
        if len(different := list(answers[row["prompt"]].values())) == 1:
            cases.append([at])
        elif at == different[0]:
            cases.append(different)
    return cases


def _scored(case: list[int], rows: list[Row], scorers: dict[str, Scorer]) -> Row:
    """A case's prediction. Each metric takes its best answer, and the first one's is shown as `compared`."""
    # Rows with one prompt may have been in different batches, but the case has only one reply.
    reply, answers = Answer(**rows[case[0]]["answers"][0]), {at: Answer(**rows[at]["answers"][1]) for at in case}
    scores = {name: {at: score(reply, answers[at], at) for at in case} for name, score in scorers.items()}
    best = max(case, key=lambda at: [each[at] or 0 for each in scores.values()])
    row = {key: value for key, value in rows[case[0]].items() if key != "answers"}
    row["compared"] = row["compared"] | {"answer": answers[best].text}
    if len(case) > 1:
        row["references"] = [rows[at]["reference"] for at in case]
    highest = {name: max((s for s in each.values() if s is not None), default=None) for name, each in scores.items()}
    return row | {"scores": highest}


def _figures(rows: Sequence[Row], metrics: Sequence[str]) -> dict[str, Any]:
    predictions = [Prediction.model_validate(row) for row in rows]
    scores = {name: [value for value in row_values(predictions, name) if value is not None] for name in metrics}
    return {
        "quality": {name: statistics.fmean(values) if values else None for name, values in scores.items()},
        "intervals": {name: mean_interval(values) if values else None for name, values in scores.items()},
        "stopped": statistics.fmean(row["stopped"] for row in rows),
        "rows": len(rows),
    }
