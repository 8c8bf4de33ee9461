"""A run's report: one HTML file with no scripts and nothing to fetch. Whatever came from a user is escaped."""

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from tunelathe.errors import DamagedStoreError
from tunelathe.escapes import visible
from tunelathe.metrics.prediction import Prediction
from tunelathe.pipeline.records import RunRecord, predictions_of
from tunelathe.pipeline.result import RunResult
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.report import charts
from tunelathe.report.data import DataReport
from tunelathe.report.table import candidate_rows, metric_heading, metrics_of, percent, size_text, verdict
from tunelathe.store.registry import Version, read_log
from tunelathe.store.store import Store
from tunelathe.work.step import BASE, DATA_REPORT, TOKENIZE, TUNED, StepId

_MOST_VERSIONS = 20
_LARGEST_MATRIX = 40
_FULL_MARKS = 1 - 1e-9


class ChangedRow(NamedTuple):
    number: int
    now: Prediction
    before: Prediction
    gain: float


class Changes(NamedTuple):
    baseline: str
    groups: dict[str, list[ChangedRow]]


class Mistakes(NamedTuple):
    rows: list[tuple[Prediction, list[str]]]
    """Each comes with its tags: its label, or its wrong fields."""
    tags: dict[str, int]
    """How many rows have each, the commonest first."""
    matrix: dict[str, list[int]] | None
    """By answer, how often each label was the reply, and last how often none was."""


def report_file(run_id: str) -> str:
    return f"reports/{run_id}.html"


def render_report(store: Store, record: RunRecord, facts: list[tuple[str, str]], asked: list[tuple[str, str]]) -> bytes:
    """Render the page. `facts` say what the run was made from, and `asked` how its model is to be asked."""
    result = RunResult.of(record, store.url)
    metrics = metrics_of(result.models)
    metric = result.gate.metric if result.gate else next(iter(metrics), "")
    shipped = result.shipped() or result.tuned
    data = changes = mistakes = history = None
    with contextlib.suppress(DamagedStoreError):
        if TOKENIZE in record.done:
            data = DataReport.model_validate_json(store.blobs.read_file(record.digest(DATA_REPORT), "report.json"))
        changes = _changes(store, result, metric)
        if predictions := predictions_of(store, record.done.get(StepId(result.subject_of(shipped), "scores"))):
            mistakes = mistakes_in(predictions, metric, list(shipped.labels or ()))
        history = _history(store, record)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    heading = functools.partial(metric_heading, is_agreement=result.measures_agreement)
    environment.filters |= {"percent": percent, "size": size_text, "label": heading}
    page = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8")).render(
        run=result,
        verdict=verdict(result),
        models=result.models,
        candidates=candidate_rows(result),
        metrics=metrics,
        metric=metric,
        scatters=charts.quality_against_speed(result.models, metric),
        curve=charts.loss_curve(result.training),
        training=result.training,
        data=data,
        changes=changes,
        shipped=shipped,
        mistakes=mistakes,
        history=history,
        facts=facts,
        asked=asked,
    )
    return visible(page).encode()


def _history(store: Store, record: RunRecord) -> list[Version]:
    """The last versions up to this run's, newest first. Later ones are left out, so that its report stays the same."""
    log = read_log(store, record.name)
    known = {change.version for change in log.changes if change.when <= (record.finished or change.when)}
    return [log.versions[number] for number in sorted(known, reverse=True)[:_MOST_VERSIONS]]


def _changes(store: Store, result: RunResult, metric: str) -> Changes | None:
    """The rows whose score changed against the version that it fell behind, else production, else the base model."""
    rules = result.gate.rules if result.gate else []
    compared = [rule for rule in rules if rule.figures.steps and all(rule.figures.steps)]
    if compared:
        figures = min(compared, key=lambda rule: (rule.passed, rule.figures.alias != PRODUCTION)).figures
        names = figures.steps
        baseline = f"{figures.alias} (version {figures.version})"
    else:
        names = [StepId(subject, "scores").name for subject in (TUNED, BASE)]
        baseline = "the base model"
    steps = {step.name: step for step in result.steps}
    ours, theirs = (predictions_of(store, steps.get(str(name))) for name in names)
    if not (ours and theirs):
        return None
    rows = []
    for number, (now, before) in enumerate(zip(ours, theirs, strict=True), 1):
        new, old = now.scores.get(metric), before.scores.get(metric)
        if new is not None and old is not None:
            rows.append(ChangedRow(number, now, before, new - old))
    rows.sort(key=lambda row: -abs(row.gain))
    worse = [row for row in rows if row.gain < 0]
    return Changes(baseline, {"worse": worse, "better": [row for row in rows if row.gain > 0]})


def mistakes_in(predictions: Sequence[Prediction], metric: str, labels: Sequence[str]) -> Mistakes:
    """What the page shows of one model's mistakes: the confusion matrix, and every wrong row."""
    wrong = [row for row in predictions if (score := row.scores.get(metric)) is not None and score < _FULL_MARKS]
    rows = [(row, [row.label_pair[0]] if labels else row.wrong_fields) for row in wrong]
    matrix = None
    if 0 < len(labels) <= _LARGEST_MATRIX:
        pairs = (row.label_pair for row in predictions)
        counts = Counter((answer, reply if reply in labels else None) for answer, reply in pairs)
        matrix = {answer: [counts[answer, reply] for reply in (*labels, None)] for answer in labels}
    return Mistakes(rows, dict(Counter(tag for _, tags in rows for tag in tags).most_common()), matrix)
