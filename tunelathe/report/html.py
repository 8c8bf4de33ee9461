"""A run's report: one HTML file with no scripts and nothing to fetch. Whatever came from a user is escaped."""

import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from tunelathe.data.predictions import SAMPLES, parse_rows
from tunelathe.errors import DamagedStoreError
from tunelathe.escapes import visible
from tunelathe.evaluation.review import SUSPECTS, Suspect
from tunelathe.metrics.prediction import Prediction
from tunelathe.pipeline.figures import Sample
from tunelathe.pipeline.records import RunRecord, made_by, predictions_of
from tunelathe.pipeline.result import MERGED, RunResult
from tunelathe.pipeline.verdict import FindingFigures
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.registry.learned import learned_rows, stored_cases
from tunelathe.registry.row_changes import row_changes
from tunelathe.report import charts, table
from tunelathe.report.data import DataReport
from tunelathe.report.differences import differing_parts, shortened
from tunelathe.report.explanation import Explanation, counted, data_sentence, where
from tunelathe.store.registry import read_log
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.step import BASE, DATA_REPORT, EVAL_ROWS, FINETUNE, REVIEW, TOKENIZE, TUNED, StepId

_MOST_VERSIONS = 20
_LARGEST_MATRIX = 40
_MOST_LABELS = 200
_MOST_WRONG_ROWS = 2000
_MOST_SUSPECTS = 20
_WIDEST_PART = 600
_WORD_PART = re.compile(r"(?<=[_/])(?=\w)|(?<=[a-z])(?=[A-Z])")


class Changes(NamedTuple):
    against: str
    """The version or the model that the run is compared with."""
    explanation: Explanation


class Mistakes(NamedTuple):
    total: int
    rows: list[tuple[Prediction, list[int]]]
    """The first ones. Each comes with the places of its tags, which are its label, or its wrong tags or fields."""
    tags: dict[str, int]
    """How many of those rows have each, for the commonest."""
    matrix: dict[str, list[int]] | None
    """By answer, how often each held-out label was the reply, and last how often something else was."""


def report_file(run_id: str) -> str:
    return f"reports/{run_id}.html"


def render_report(store: Store, record: RunRecord, facts: list[tuple[str, str]], asked: list[tuple[str, str]]) -> bytes:
    """Render the page. `facts` say what the run was made from, and `asked` how its model is to be asked."""
    result = RunResult.of(record, store.url)
    metrics = table.run_metrics(result)
    metric = result.gate.metric if result.gate else next(iter(metrics), "")
    shipped = result.shipped() or result.tuned
    data = changes = mistakes = history = None
    with contextlib.suppress(DamagedStoreError):
        if TOKENIZE in record.done:
            data = DataReport.model_validate_json(store.blobs.read_file(record.digest(DATA_REPORT), "report.json"))
        if predictions := predictions_of(store, record.done.get(StepId(result.subject_of(shipped), "scores"))):
            mistakes = mistakes_in(predictions, metric, list(shipped.labels or ()))
        history = _history(store, record)
    samples = []
    with contextlib.suppress(DamagedStoreError):
        samples = _samples(store, record)
    suspects = []
    with contextlib.suppress(DamagedStoreError):
        suspects = _first_suspects(store, record) if result.suspects else []
    with contextlib.suppress(DamagedStoreError):  # apart, since it reads another run's files too
        changes = _changes(store, record, result, metric)
    page = _template().render(
        run=result,
        metric_heading=functools.partial(table.metric_heading, is_agreement=result.measures_agreement),
        model_heading=functools.partial(table.model_heading, result),
        verdict=table.verdict(result),
        baseline_note=table.baseline_note(result),
        models=result.models,
        candidates=table.candidate_rows(result),
        metrics=metrics,
        metric=metric,
        scatters=charts.quality_against_speed(result.models, metric),
        curves=charts.training_curves(result.training),
        samples=samples,
        deferring=charts.deferral_curve(shipped.defer),
        deferral_note=table.deferral_note(shipped),
        training=result.training,
        data=data,
        changes=changes,
        shipped=shipped,
        scores_step=StepId(result.subject_of(shipped), "scores").name,
        most_labels=_MOST_LABELS,
        mistakes=mistakes,
        suspects=suspects,
        history=history,
        facts=facts + _started_by(record),
        asked=asked,
    )
    return visible(page).encode()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "percent": table.percent,
        "size": table.size_text,
        "mark": table.finding_mark,
        "where": where,
        "counted": counted,
        "breakable": _breakable,
        "as_in_tables": lambda title: TUNED.name if title == MERGED else title,
        "shortened": shortened,
        "data_sentence": data_sentence,
        "differing_parts": functools.partial(differing_parts, width=_WIDEST_PART),
    }
    return environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))


def _breakable(name: str) -> Markup:
    """A name such as card_not_working, escaped, which a narrow column may break between its words."""
    return Markup("<wbr>").join(_WORD_PART.split(name))


def _started_by(record: RunRecord) -> list[tuple[str, str]]:
    """What tells this run from others of its recipe."""
    facts = [("overrides", "\n".join(record.overrides))] if record.overrides else []
    if record.flow_run_name:
        facts.append(("Prefect run", f"{record.flow_run_name} ({record.flow_run})"))
    return facts


def _first_suspects(store: Store, record: RunRecord) -> list[Prediction]:
    """Each has the suggested answer as its reply."""
    lines = store.blobs.read_file(record.done[REVIEW].outputs["suspects"], SUSPECTS).splitlines()
    return [
        Prediction(
            scores={}, question=row.prompt, reference=row.answer, reply=row.suggested, file=row.file, line=row.line
        )
        for row in (Suspect(**json.loads(line)) for line in lines[:_MOST_SUSPECTS])
    ]


def _samples(store: Store, record: RunRecord) -> list[Sample]:
    """Replies that a training on rewards sampled."""
    folder = record.done[FINETUNE].outputs.get("samples") if FINETUNE in record.done else None
    return [Sample(**row) for row in parse_rows(store.blobs.read_file(folder, SAMPLES))] if folder else []


def _history(store: Store, record: RunRecord) -> list[Version]:
    """The last versions up to this run's, newest first. Later ones are left out, so that its report stays the same."""
    log = read_log(store, record.name)
    known = {change.version for change in log.changes if change.when <= (record.finished or change.when)}
    return [log.versions[number] for number in sorted(known, reverse=True)[:_MOST_VERSIONS]]


def _changes(store: Store, record: RunRecord, result: RunResult, metric: str) -> Changes | None:
    """What changed against the version that the gate compared with, or else against the base model."""
    figures = _compared_version(result)
    names = figures.steps if figures else [StepId(subject, "scores").name for subject in (TUNED, BASE)]
    steps = {step.name: step for step in result.steps}
    ours, theirs = (predictions_of(store, steps.get(str(name))) for name in names)
    if not (ours and theirs):
        return None
    against = "the base model"
    earlier = None
    if figures and figures.version:
        against = f"{figures.alias} (version {figures.version})" if figures.alias else f"version {figures.version}"
        version = read_log(store, record.name).versions.get(figures.version)
        earlier = made_by(store, version) if version else None
    cases = stored_cases(store, record.digest(EVAL_ROWS))
    explanation = Explanation.of(
        ours,
        theirs,
        learned=learned_rows(store, record, cases) | learned_rows(store, earlier, cases),
        metric=metric,
        has_labels=any(model.labels for model in result.choices.values()),
        data=row_changes(store, earlier, record),
        width=_WIDEST_PART,
    )
    return Changes(against, explanation)


def _compared_version(result: RunResult) -> FindingFigures | None:
    """The figures of the comparison with the version that the run fell behind, or else with production."""
    findings = [each for each in result.gate.rules if each.rule == "no_regression"] if result.gate else []
    compared = [each for each in findings if each.figures.steps and all(each.figures.steps)]
    if not compared:
        return None
    return min(compared, key=lambda each: (each.passed, each.figures.alias != PRODUCTION)).figures


def mistakes_in(predictions: Sequence[Prediction], metric: str, labels: Sequence[str]) -> Mistakes:
    """What the page shows of one model's mistakes: the confusion matrix, and the wrong rows."""
    wrong = [row for row in predictions if row.is_wrong(metric)]
    tagged = [(row, _wrong_in(row, has_labels=bool(labels))) for row in wrong[:_MOST_WRONG_ROWS]]
    tags = dict(Counter(tag for _, own in tagged for tag in own).most_common(_MOST_LABELS))
    places = {tag: place for place, tag in enumerate(tags)}
    rows = [(row, [places[tag] for tag in own if tag in places]) for row, own in tagged]
    matrix = None
    if 0 < len(labels) <= _LARGEST_MATRIX and not predictions[0].has_tags:
        pairs = (row.label_pair for row in predictions)
        counts = Counter((answer, reply if reply in labels else None) for answer, reply in pairs)
        matrix = {answer: [counts[answer, reply] for reply in (*labels, None)] for answer in labels}
    return Mistakes(len(wrong), rows, tags, matrix)


def _wrong_in(row: Prediction, *, has_labels: bool) -> list[str]:
    answer, reply = row.label_sets
    if row.has_tags:
        return sorted(answer ^ reply)
    return list(answer) if has_labels else row.wrong_fields
