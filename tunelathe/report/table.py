"""Lays results out as rows of text, for the terminal and for Prefect's UI alike."""

from collections.abc import Mapping, Sequence
from typing import Literal

from tunelathe.evaluation.baseline import COMMONEST
from tunelathe.pipeline.figures import ClassFigures, LoadFigures, ModelResult, Percentiles, ScoreChange
from tunelathe.pipeline.result import MERGED, RunResult
from tunelathe.pipeline.verdict import Finding
from tunelathe.recipe.benchmark import JUDGE

_WEAKEST = 3

Table = list[list[str]]
"""A heading row, and then the others."""


def result_rows(result: RunResult) -> Table:
    """A row for each model and each of its loads. Empty columns are left out."""
    rows: list[dict[str, str]] = []
    for model in result.models:
        first, *others = [_speed_cells(load) for load in model.speed] or [{}]
        rows += [_model_cells(result, model) | first, *others]
    metrics = [metric_heading(name, is_agreement=result.measures_agreement) for name in run_metrics(result)]
    headings = list(dict.fromkeys(["model", *metrics, *(heading for row in rows for heading in row)]))
    return [headings, *([row.get(heading, "") for heading in headings] for row in rows)] if rows else []


def evaluation_rows(models: Sequence[ModelResult]) -> Table:
    """Each model's scores, with their 95% intervals."""
    metrics = metrics_of(models)

    def score(model: ModelResult, metric: str) -> str:
        interval = model.intervals.get(metric)
        spread = f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})" if interval else ""
        return percent(model.score(metric)) + spread

    rows = [[model.name, *(score(model, metric) for metric in metrics), f"{model.rows:,}"] for model in models]
    return [["model", *map(metric_heading, metrics), "rows"], *rows]


def difference_rows(changes: Mapping[str, ScoreChange]) -> Table:
    """Each metric of a comparison."""
    rows = [["metric", "before", "after", "points (95% interval)", "rows"]]
    for metric, each in changes.items():
        change = ""
        if each.interval and each.before is not None and each.after is not None:
            low, high = each.interval
            change = f"{100 * (each.after - each.before):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
        rows.append([metric_heading(metric), percent(each.before), percent(each.after), change, f"{each.rows:,}"])
    return rows


def candidate_rows(result: RunResult) -> Table:
    """Each candidate of a search. Nothing without one."""
    if not (result.candidates and result.search):
        return []
    metric = metric_heading(result.search.metric or "score")
    rows = [["candidate", f"validation {metric}", "validation loss", "outcome"]]
    for each in result.candidates:
        loss = "n/a" if each.loss is None else f"{each.loss:.3f}"
        outcome = "failed" if each.error else "chosen" if each.chosen else ""
        rows.append([each.name, percent(each.score), loss, outcome])
    return rows


def metrics_of(models: Sequence[ModelResult]) -> list[str]:
    return list(dict.fromkeys(metric for model in models for metric in model.quality or ()))


def run_metrics(result: RunResult) -> list[str]:
    """In the recipe's order. The baseline is listed before the other models, but may lack some of their metrics."""
    return metrics_of(sorted(result.models, key=lambda model: model is result.baseline))


def model_heading(result: RunResult, model: ModelResult) -> str:
    return f"baseline ({model.name})" if model is result.baseline else model.name


def baseline_note(result: RunResult) -> str | None:
    """What the baseline is, for someone who has not met it."""
    if result.baseline is None:
        return None
    if result.baseline.name == COMMONEST:
        return "The baseline gives the commonest training answer to every row."
    return "The baseline is a simple classifier that counts words and letters, fitted to the same training rows."


def metric_heading(metric: str, *, is_agreement: bool = False) -> str:
    heading = "judge (a model's)" if metric == JUDGE else metric if ":" in metric else metric.replace("_", " ")
    return f"agreement by {heading}" if is_agreement else heading


def weak_spots(model: ModelResult) -> list[str]:
    """A sentence each on the labels, confusions and fields that an average would hide."""
    lines = []
    noun, measure = ("tags", "F1") if model.has_tags else ("labels", "recall")
    if labels := _weakest(model.labels or {}, measure.lower()):
        lines.append(f"The weakest {noun} of {model.name}, by {measure} (and rows): {labels}.")
    if fields := _weakest(model.fields or {}, "f1"):
        lines.append(f"The weakest fields of {model.name}, by F1 (and rows): {fields}.")
    if model.confusions:
        worst = model.confusions[0]
        lines.append(f"Its commonest mistake is {worst.reply!r} for {worst.answer}, on {worst.rows} of the rows.")
    return lines


def deferral_note(model: ModelResult) -> str | None:
    """What a model's threshold does to the held-out rows."""
    deferral = model.defer
    if not (deferral and deferral.threshold is not None and deferral.coverage is not None):
        return None
    return (
        f"From a confidence of {deferral.threshold:.3f} up, {model.name} answers {deferral.coverage:.1%} of the "
        f"held-out rows. It is wrong on {percent(deferral.error_if_answered)} of those, which is "
        f"{percent(deferral.error)} of all, against a budget of {deferral.max_error:.1%}."
    )


def size_text(size: float | None) -> str:
    if size is None:
        return ""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:,.0f} MB" if size >= 1e6 else f"{size / 1e3:,.0f} kB"


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.1%}"


def headline(quality: dict[str, float | None] | None) -> str:
    return next((f"{percent(value)} {metric}" for metric, value in (quality or {}).items()), "")


def step_count(result: RunResult) -> str:
    """How many steps ran, of all that the run has a record of."""
    return f"{sum(step.status == 'ran' for step in result.steps)} of {len(result.steps)}"


def verdict(result: RunResult) -> str | None:
    """The gate's decision in one sentence. Its `rules` give the figures."""
    gate, name = result.gate, result.name
    if gate is None:
        return None
    judged = "the tuned model" if gate.engine == MERGED else gate.engine
    if gate.outcome == "undecided":
        return f"Undecided: the rows are too few to tell whether {judged} is good enough, so nothing was promoted."
    if not gate.passed:
        return f"Refused: {judged} was not promoted, and the registry is unchanged."
    if gate.promoted:
        return f"Promoted: {judged} is version {gate.version} of {name}, and now {name}@{gate.alias}."
    if gate.alias:
        return f"Passed: {judged} is already {name}@{gate.alias}, as version {gate.version}."
    return f"Passed: {judged} meets every rule. The recipe promotes nothing."


def finding_mark(finding: Finding) -> Literal["Passed", "Undecided", "Failed"]:
    if finding.passed:
        return "Passed"
    return "Undecided" if finding.undecided else "Failed"


def _weakest(figures: Mapping[str, ClassFigures], measure: str) -> str:
    ranked = sorted((getattr(each, measure), -each.rows, name) for name, each in figures.items())
    return ", ".join(f"{name} {share:.0%} ({-rows})" for share, rows, name in ranked[:_WEAKEST] if share < 1)


def _model_cells(result: RunResult, model: ModelResult) -> dict[str, str]:
    cells = {"model": model_heading(result, model)}
    for metric, score in (model.quality or {}).items():
        cells[metric_heading(metric, is_agreement=result.measures_agreement)] = percent(score)
    if model.defer and model.defer.coverage is not None:
        cells["answered"] = percent(model.defer.coverage)
    lost = result.model_labelled.eval_rows_lost if result.model_labelled else 0
    if lost and model.rows:
        cells["rows the teacher lost"] = f"{lost:,} of {lost + model.rows:,}"
    if model.loss is not None:
        cells["loss"] = f"{model.loss:.3f}"
    if model.bytes:
        cells["size"] = size_text(model.bytes)
    if model.request_ms:
        cells["request"] = f"{model.request_ms:,.1f} ms"
    return cells


def _speed_cells(load: LoadFigures) -> dict[str, str]:
    def median(times: Percentiles) -> str:
        return "" if times.p50 is None else f"{times.p50:,.1f} ms"

    return {
        "at once": str(load.concurrency),
        "tokens/s": f"{load.output_tokens_per_s:,.0f}",
        "first token": median(load.ttft_ms),
        "per token": median(load.tpot_ms),
    } | ({"speed-up": f"{load.speedup:.1f}x"} if load.speedup else {})
