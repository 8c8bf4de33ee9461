"""The step that scores stored replies, and the step that selects the candidate with the best scores."""

import statistics
from collections.abc import Sequence
from typing import Any

from tunelathe.data.predictions import PREDICTIONS, REPLIES, parse_rows, write_rows
from tunelathe.errors import TunelatheError
from tunelathe.evaluate.fields import field_figures, leaves_of, wrong_fields
from tunelathe.evaluate.labels import are_labels, label_figures, label_pair
from tunelathe.evaluate.metrics import METRICS, Answer
from tunelathe.intervals import mean_interval
from tunelathe.recipe.benchmark import Metric
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Quality, Select

Row = dict[str, Any]


def score_replies(work: Quality, inputs: Inputs, context: Context) -> Result:
    rows = parse_rows((inputs["replies"] / REPLIES).read_bytes())
    if not rows:
        return Result({}, {"quality": None, "rows": 0})
    # Where no answer calls a tool, any model that cannot call one would be perfect.
    unfit = () if any(row["answers"][1]["calls"] for row in rows) else ("tool_call",)
    rows = [_scored(case, work.metrics, unfit) for case in _cases(rows)]
    figures, pairs = _figures(rows, work.metrics), list(map(label_pair, rows))
    if are_labels([answer for answer, _ in pairs]):
        figures |= label_figures(pairs)
    if "json_fields" in work.metrics:
        leaves = [(leaves_of(reply), leaves_of(answer)) for answer, reply in pairs]
        figures["fields"] = field_figures((reply, answer) for reply, answer in leaves if answer)
        for row, (reply, answer) in zip(rows, leaves, strict=True):
            row["wrong_fields"] = wrong_fields(reply, answer) if answer else []
    figures["sources"] = [
        {"source": source} | _figures([row for row in rows if row["source"] == source], work.metrics)
        for source in sorted({row["source"] for row in rows})
    ]
    return Result({"predictions": write_rows(context.folder("predictions"), PREDICTIONS, rows)}, figures)


def _cases(rows: list[Row]) -> list[list[Row]]:
    """The rows of each case: one, or one for each of the different answers that a prompt has."""
    answers: dict[str, dict[str, Row]] = {}
    for row in rows:
        answers.setdefault(row["prompt"], {}).setdefault(repr((row["reference"].strip(), row["tool_calls"])), row)
    cases = []
    for row in rows:
        if len(different := list(answers[row["prompt"]].values())) == 1:
            cases.append([row])
        elif row is different[0]:
            cases.append(different)
    return cases


def _scored(case: list[Row], metrics: Sequence[Metric], unfit: Sequence[str]) -> Row:
    """A case's prediction. Each metric takes its best answer, and the first one's is shown as `compared`."""
    # Rows with one prompt may have been in different batches, but the case has only one reply.
    reply = Answer(**case[0]["answers"][0])
    pairs = [(reply, Answer(**row["answers"][1])) for row in case]
    scores = {name: [None if name in unfit else METRICS[name](*pair) for pair in pairs] for name in metrics}
    best = max(range(len(case)), key=lambda at: [scores[name][at] or 0 for name in metrics])
    row = {key: value for key, value in case[0].items() if key != "answers"}
    row["compared"] = row["compared"] | {"answer": pairs[best][1].text}
    if len(case) > 1:
        row["references"] = [each["reference"] for each in case]
    return row | {
        "scores": {name: max((s for s in each if s is not None), default=None) for name, each in scores.items()}
    }


def select_best(work: Select, inputs: Inputs, context: Context) -> Result:
    """Choose by the mean of one metric. A candidate that failed is not among the inputs, and loses."""
    scores: dict[str, float | None] = dict.fromkeys(work.candidates)
    for name, folder in inputs.items():
        scores[name] = _figures(parse_rows((folder / PREDICTIONS).read_bytes()), [work.metric])["quality"][work.metric]
    if not (scored := {name: score for name, score in scores.items() if score is not None}):
        raise TunelatheError(f"No candidate has a {work.metric} score. `tunelathe show` lists the steps that failed.")
    return Result({}, {"chosen": max(scored, key=scored.__getitem__), "scores": scores})


def _figures(rows: Sequence[Row], metrics: Sequence[str]) -> dict[str, Any]:
    scores = {name: [row["scores"][name] for row in rows if row["scores"][name] is not None] for name in metrics}
    return {
        "quality": {name: statistics.fmean(values) if values else None for name, values in scores.items()},
        "intervals": {name: mean_interval(values) if values else None for name, values in scores.items()},
        "stopped": statistics.fmean(row["stopped"] for row in rows),
        "rows": len(rows),
    }
